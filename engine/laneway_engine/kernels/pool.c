/* The pool shares out the tasks of each call to pool_run among the caller and helper threads.
 *
 * Each thread starts on a contiguous share of the tasks, so that its reads stream, and then takes
 * from the other shares. The caller waits for the tasks and never for a thread, so a helper that is
 * asleep or has lost its core to the daemon delays nobody. */
#define _GNU_SOURCE
#include "pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

enum { SPIN_NS = 50000 };

/* Threads wait for this counter to change: they spin briefly, then sleep. */
typedef struct {
    _Alignas(64) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
} waitable_counter;

/* Each thread has its own share of the tasks, and a counter that wakes it. The first is the
 * caller. */
typedef struct {
    _Alignas(64) _Atomic uint64_t share; /* the end in the high half, the next task in the low */
    waitable_counter wakeups;
    pool *pool;
    pthread_t thread;
} pool_thread;

struct pool {
    task_function *function;
    const void *context;
    _Atomic int active;
    _Atomic bool closing;
    int size;
    int64_t sparing_until_ns;
    waitable_counter pending;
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

/* Returns once the counter differs from `seen`. It spins for SPIN_NS, and then sleeps. */
static void await_change(waitable_counter *c, uint32_t seen) {
    int64_t deadline = 0;
    for (unsigned spins = 1; atomic_load(&c->value) == seen; spins++) {
        pause_cpu();
        if (spins % 64)
            continue;
        if (!deadline) {
            deadline = now_ns() + SPIN_NS;
        } else if (now_ns() > deadline) {
            atomic_fetch_add(&c->sleepers, 1);
            syscall(SYS_futex, &c->value, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            atomic_fetch_sub(&c->sleepers, 1);
        }
    }
}

/* Adds to the counter, and wakes any thread that sleeps on it. */
static void add_and_wake(waitable_counter *c, int amount) {
    atomic_fetch_add(&c->value, (uint32_t)amount);
    if (atomic_load(&c->sleepers))
        syscall(SYS_futex, &c->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* Takes the next task from a thread's share. Returns its number, or -1 if none is left. */
static int claim_task(pool_thread *from) {
    uint64_t share = atomic_load(&from->share);
    while ((uint32_t)share < share >> 32)
        if (atomic_compare_exchange_weak(&from->share, &share, share + 1))
            return (int)(uint32_t)share;
    return -1;
}

/* Claims and runs tasks until none is left, starting with the share of thread `self`. The pool's
 * `function` and `context` are read only after a claim, and do not change until that task is
 * reported done. */
static void run_tasks(pool *p, int self) {
    const int active = atomic_load(&p->active);
    int done = 0;
    for (int i = 0; i < active; i++)
        for (int task; (task = claim_task(&p->members[(self + i) % active])) >= 0; done++)
            p->function(p->context, task);
    if (done)
        add_and_wake(&p->pending, -done);
}

/* Runs a helper thread, which takes tasks whenever it is woken, until the pool closes. */
static void *helper_main(void *argument) {
    pool_thread *self = argument;
    for (uint32_t seen = 0;;) {
        await_change(&self->wakeups, seen);
        seen = atomic_load(&self->wakeups.value);
        if (atomic_load(&self->pool->closing))
            return NULL;
        run_tasks(self->pool, (int)(self - self->pool->members));
    }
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
    atomic_store_explicit(&p->pending.value, (uint32_t)tasks, memory_order_relaxed);
    for (int i = 0; i < threads; i++) {
        const uint64_t first = (uint64_t)tasks * i / threads,
                       end = (uint64_t)tasks * (i + 1) / threads;
        atomic_store_explicit(&p->members[i].share, end << 32 | first, memory_order_release);
    }
    for (int i = 1; i < threads; i++)
        add_and_wake(&p->members[i].wakeups, 1);
    run_tasks(p, 0);
    for (uint32_t left; (left = atomic_load(&p->pending.value));)
        await_change(&p->pending, left);
}

pool *pool_create(int threads) {
    const size_t bytes = sizeof(pool) + threads * sizeof(pool_thread);
    pool *p = aligned_alloc(_Alignof(pool), bytes);
    if (!p)
        return NULL;
    memset(p, 0, bytes);
    for (p->size = 1; p->size < threads; p->size++) {
        pool_thread *helper = &p->members[p->size];
        helper->pool = p;
        if (pthread_create(&helper->thread, NULL, helper_main, helper)) {
            pool_destroy(p);
            return NULL;
        }
    }
    return p;
}

void pool_destroy(pool *p) {
    atomic_store(&p->closing, true);
    for (int i = 1; i < p->size; i++) {
        add_and_wake(&p->members[i].wakeups, 1);
        pthread_join(p->members[i].thread, NULL);
    }
    free(p);
}
