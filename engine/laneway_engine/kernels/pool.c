/* The pool shares out the tasks of each call to pool_run among the caller and helper threads.
 *
 * Each thread starts on a contiguous share of the tasks, so that its reads stream, and then takes
 * from the other shares. The caller waits for the tasks and never for a thread, so a helper that is
 * asleep or has lost its core to the daemon delays nobody.
 *
 * Neighbouring threads form a team, which is woken at once and counts its own tasks. A thread looks
 * at another team's shares only while that team has tasks left. So no cache line is contended by
 * more threads than a team has, or than there are teams. */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

enum { SPIN_NS = 50000, TEAM = 8, MAX_TEAMS = 64, CLAIM_DIVISOR = 6, STACK_BYTES = 1 << 20 };
enum { UNUSED_CALLS = 4 }; /* a helper stays awake through this many, as some have few tasks */

/* Threads wait for this counter to change: they spin briefly, then sleep. Each has its own bit in
 * `sleepers`, so that some of them can be woken without the others. */
typedef struct {
    _Alignas(64) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} waitable_counter;

/* Each thread has its own share of the tasks. The first is the caller. */
typedef struct {
    _Alignas(64) _Atomic uint64_t share; /* the end in the high half, the next task in the low */
    pool *pool;
    pthread_t thread;
} pool_thread;

typedef struct {
    waitable_counter wakeups;
    _Alignas(64) _Atomic int unfinished_tasks;
} team;

struct pool {
    task_function *function;
    const void *context;
    _Atomic int active;
    _Atomic bool closing;
    int size;
    int64_t sparing_until_ns;
    _Alignas(64) _Atomic uint64_t open_teams; /* a bit for each that may have unclaimed tasks */
    waitable_counter unfinished_teams;
    team teams[MAX_TEAMS];
    pool_thread members[];
};

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Tells the CPU that this thread is spinning. */
static void pause_cpu(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("isb");
#endif
}

/* Returns once the counter differs from `seen`. It spins for `spin_ns`, and then sleeps as the
 * counter's sleeper `bit`. */
static void await_change(waitable_counter *c, uint32_t seen, uint32_t bit, int64_t spin_ns) {
    int64_t deadline = 0;
    for (unsigned spins = 1; atomic_load(&c->value) == seen; spins++) {
        pause_cpu();
        if (spin_ns && spins % 64)
            continue;
        if (spin_ns && !deadline) {
            deadline = now_ns() + spin_ns;
        } else if (now_ns() > deadline) {
            atomic_fetch_or(&c->sleepers, bit);
            syscall(SYS_futex, &c->value, FUTEX_WAIT_BITSET_PRIVATE, seen, NULL, NULL, bit);
            atomic_fetch_and(&c->sleepers, ~bit);
        }
    }
}

/* Adds to the counter, and wakes those of its sleepers whose `bits` are given. */
static void add_and_wake(waitable_counter *c, int amount, uint32_t bits) {
    atomic_fetch_add(&c->value, (uint32_t)amount);
    if (atomic_load(&c->sleepers) & bits)
        syscall(SYS_futex, &c->value, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

/* Takes the next tasks from a thread's share, from `*first` on, and returns how many. A claim
 * stalls the core's stream of reads, so it takes a part of what is left, and single tasks only at
 * the end. */
static int claim_tasks(pool_thread *from, int *first) {
    uint64_t share = atomic_load(&from->share);
    while ((uint32_t)share < share >> 32) {
        const uint32_t count = CEIL_DIV((uint32_t)(share >> 32) - (uint32_t)share, CLAIM_DIVISOR);
        *first = (int)(uint32_t)share;
        if (atomic_compare_exchange_weak(&from->share, &share, share + count))
            return (int)count;
    }
    return 0;
}

/* Claims and runs the tasks of a team's shares until none is left. Thread `self` starts with the
 * share at its own place in the team.
 *
 * The pool's `function` and `context` are read only after a claim, and do not change until that
 * task is reported done. A late thread may close a team whose shares the next call is still
 * writing. Nothing is lost by that, since the team's own threads are then woken. */
static void run_team_tasks(pool *p, int number, int self) {
    int done = 0;
    for (int i = 0; i < TEAM; i++) {
        const int index = number * TEAM + (self + i) % TEAM;
        if (index >= atomic_load_explicit(&p->active, memory_order_relaxed))
            continue;
        for (int first, count; (count = claim_tasks(&p->members[index], &first)); done += count)
            for (int task = first; task < first + count; task++)
                p->function(p->context, task);
    }
    if (!done)
        return;
    if (atomic_load(&p->open_teams) >> number & 1)
        atomic_fetch_and(&p->open_teams, ~(UINT64_C(1) << number));
    if (atomic_fetch_sub(&p->teams[number].unfinished_tasks, done) == done)
        add_and_wake(&p->unfinished_teams, -1, 1);
}

/* Runs tasks on thread `self`: those of its own team, and then those of the teams after it. */
static void run_tasks(pool *p, int self) {
    uint64_t unvisited = UINT64_MAX;
    for (int number = self / TEAM;;) {
        run_team_tasks(p, number, self);
        unvisited &= ~(UINT64_C(1) << number);
        const uint64_t open = atomic_load(&p->open_teams) & unvisited,
                       later = open >> number << number;
        if (!open)
            return;
        number = __builtin_ctzll(later ? later : open);
    }
}

/* Runs a helper thread, which takes tasks whenever it is woken, until the pool closes. One that the
 * latest calls did not use stops spinning, although its team goes on being woken. */
static void *helper_main(void *argument) {
    pool *p = ((pool_thread *)argument)->pool;
    const int self = (int)((pool_thread *)argument - p->members);
    waitable_counter *wakeups = &p->teams[self / TEAM].wakeups;
    for (int patience = 0;;) {
        const uint32_t seen = atomic_load(&wakeups->value);
        if (atomic_load(&p->closing))
            return NULL;
        const bool used = self < atomic_load(&p->active);
        patience = used ? UNUSED_CALLS : MAX(patience - 1, 0);
        if (used)
            run_tasks(p, self);
        await_change(wakeups, seen, 1u << self % TEAM, patience ? SPIN_NS : 0);
    }
}

/* Wakes the first `threads` threads. */
static void wake_threads(pool *p, int threads) {
    for (int first = 0; first < threads; first += TEAM)
        add_and_wake(&p->teams[first / TEAM].wakeups, 1, (1u << MIN(threads - first, TEAM)) - 1);
}

/* Returns the first task of thread `index`, if `threads` threads share `tasks` tasks. */
static int first_task(int index, int threads, int tasks) {
    return (int)((int64_t)tasks * MIN(index, threads) / threads);
}

void pool_spare_core(pool *p, int64_t ns) { p->sparing_until_ns = ns ? now_ns() + ns : 0; }

void pool_run(pool *p, int threads, int tasks, task_function *function, const void *context) {
    threads -= p->sparing_until_ns && now_ns() < p->sparing_until_ns;
    threads = MIN(MIN(threads, p->size), tasks);
    if (threads <= 1) {
        for (int task = 0; task < tasks; task++)
            function(context, task);
        return;
    }
    p->function = function;
    p->context = context;
    atomic_store_explicit(&p->active, threads, memory_order_relaxed);
    const int teams = CEIL_DIV(threads, TEAM);
    atomic_store_explicit(&p->unfinished_teams.value, teams, memory_order_relaxed);
    atomic_store_explicit(&p->open_teams, UINT64_MAX >> (MAX_TEAMS - teams), memory_order_relaxed);
    for (int i = 0; i < teams; i++) {
        const int count =
            first_task((i + 1) * TEAM, threads, tasks) - first_task(i * TEAM, threads, tasks);
        atomic_store_explicit(&p->teams[i].unfinished_tasks, count, memory_order_relaxed);
    }
    for (int i = 0; i < threads; i++) {
        const uint64_t first = first_task(i, threads, tasks),
                       end = first_task(i + 1, threads, tasks);
        atomic_store_explicit(&p->members[i].share, end << 32 | first, memory_order_release);
    }
    wake_threads(p, threads);
    run_tasks(p, 0);
    for (uint32_t left; (left = atomic_load(&p->unfinished_teams.value));)
        await_change(&p->unfinished_teams, left, 1, SPIN_NS);
}

void pool_place(pool *p, int thread, const void *cpu_mask, size_t mask_bytes) {
    if (thread > 0 && thread < p->size)
        pthread_setaffinity_np(p->members[thread].thread, mask_bytes, cpu_mask);
}

pool *pool_create(int threads) {
    threads = MIN(threads, TEAM * MAX_TEAMS);
    const size_t bytes = sizeof(pool) + threads * sizeof(pool_thread);
    pool *p = aligned_alloc(_Alignof(pool), bytes);
    if (!p)
        return NULL;
    memset(p, 0, bytes);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (p->size = 1; p->size < threads; p->size++) {
        pool_thread *helper = &p->members[p->size];
        helper->pool = p;
        if (pthread_create(&helper->thread, &attributes, helper_main, helper))
            break;
    }
    pthread_attr_destroy(&attributes);
    if (p->size >= threads)
        return p;
    pool_destroy(p);
    return NULL;
}

void pool_destroy(pool *p) {
    atomic_store(&p->closing, true);
    wake_threads(p, p->size);
    for (int i = 1; i < p->size; i++)
        pthread_join(p->members[i].thread, NULL);
    free(p);
}
