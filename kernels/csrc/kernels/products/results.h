/* How a product's float32 sums reach a result of any float type, through its epilogue. */
#pragma once
#include "fused_ops.h"

/* `count` runs of `length` adjacent elements of a result: `pitch` apart, from element `at` on. */
typedef struct {
    void *base;
    int64_t type, at, pitch, count, length;
} result_runs;

/* Stores `sums`, whose runs are `sums_pitch` apart, after any epilogue has replaced them. */
void store_results(const fused_ops *epilogue, result_runs to, float *sums, int64_t sums_pitch);

/* For sums that have been stored already. */
void apply_to_results(const fused_ops *epilogue, result_runs to);

/* Puts that off while results continue the runs that are `waiting`, since ops are slow on short runs.
 * `waiting` starts empty, and the task ends by giving it to `apply_to_results`. */
void apply_later(const fused_ops *epilogue, result_runs *waiting, result_runs to);
