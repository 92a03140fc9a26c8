/* The plan of a kernel that runs along one axis, of `length` elements `x_step` apart.
 *
 * `lanes` steps through the input and the output on all the other axes, and a task is `chunk` of its
 * positions. */
#pragma once
#include "nest.h"
#include "polling.h"

PLAN(along_plan, const void *x; void *out; int64_t chunk, length, x_step, out_step; nest lanes;);

/* Several lanes at once hide the latency of each one's chain. */
#define ABREAST 8
/* Where lanes are adjacent, this many of them fill whole cache lines. */
#define WIDE 512
