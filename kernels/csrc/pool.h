/* The one pool of compute threads. */
#pragma once
#include "kernel.h"

/* `threads` counts the caller. Call it before the first `pool_run`. */
void pool_configure(int threads);

/* Run every task and return when all are done. Any thread may call this at any time: a caller
 * that finds the pool busy works alone until it is free. */
void pool_run(task_function run, const void *plan, int64_t tasks);
