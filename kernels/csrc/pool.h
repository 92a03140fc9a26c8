/* The one pool of compute threads. */
#pragma once
#include "kernel.h"

/* A byte that another thread sets to stop a kernel. */
typedef const volatile char *cancel_flag;

/* `threads` counts the caller. Call it before the first `pool_run`. */
void pool_configure(int threads);

/* Run every task and return when all are done. Any thread may call this at any time: a caller
 * that finds the pool busy works alone until it is free. Once the kernel is cancelled, no further
 * task starts. Returns whether a task called `pool_fail`. */
int pool_run(task_function run, const void *plan, int64_t tasks);

/* A task has met a value that it cannot take, such as an index out of range. The other tasks still
 * run. The kernel must have changed no input, since its plan may be run again to explain. */
void pool_fail(void);

/* Nanoseconds on a clock that never goes back. */
int64_t pool_clock(void);

/* Have this thread's kernels watch `flag` from now on, or none if it is NULL. */
void pool_watch(cancel_flag flag);

/* Whether the running kernel is cancelled. A task that may be long asks now and then, and returns. */
int pool_cancelled(void);

/* If the pool is held up by a kernel that watches `flag`, leave its threads to that kernel at the
 * lowest priority, and give later kernels new ones. */
void pool_abandon(cancel_flag flag);
