/* A persistent thread pool that runs numbered tasks. */
#pragma once

typedef struct pool pool;
typedef void task_function(const void *context, int task);

pool *pool_create(int threads);
void pool_destroy(pool *);

/* Runs tasks 0 to `tasks` - 1 on up to `threads` threads, the caller among them, and waits. */
void pool_run(pool *, int threads, int tasks, task_function *, const void *context);
