/* A pool keeps threads alive between steps, and runs numbered tasks on them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct pool pool;
typedef void task_function(const void *context, int task);

/* Returns a pool of `threads` threads, the caller among them, or NULL if they cannot start. */
pool *pool_create(int threads);
void pool_destroy(pool *);

/* Keeps a helper thread on the CPUs of a mask, if Linux allows it. The caller is thread 0. */
void pool_place(pool *, int thread, const void *cpu_mask, size_t mask_bytes);

/* Makes the pool use one thread fewer for the next `ns` nanoseconds. A thread that loses its core
 * in the middle of a task holds up all the others, so it is better to leave a core to work that is
 * known to be coming. */
void pool_spare_core(pool *, int64_t ns);

/* Runs tasks 0 to `tasks` - 1 on up to `threads` threads, the caller among them, and waits. */
void pool_run(pool *, int threads, int tasks, task_function *, const void *context);

/* Returns the time on the monotonic clock. */
int64_t now_ns(void);
