/* An operand's way through several short loops, which a kernel then runs as one long row.
 * cpu/patterns.py makes these. */
#pragma once
#include "nest.h"

/* Element i of the row lies at (i / period)·leap + offsets[i % period]. A period of 0 means that
 * the operand needs no pattern. `highest` is the offset of the operand's last element in memory.
 *
 * The offsets run on for BLOCK more. As many entries follow them: for each place, the least offset
 * of the vector that starts there, or SCATTERED if two adjacent vectors do not hold all of it. */
typedef struct {
    int64_t period, leap, itemsize, highest;
    int32_t offsets[];
} pattern;

#define SCATTERED INT32_MAX

/* Copies up to BLOCK elements, from `first` on, of the row that starts at element `at` of `base`. */
void gather_pattern(void *to, const void *base, int64_t at, const pattern *p, int64_t first, int64_t count);
