/* Gather and scatter, in two steps. Each index tensor is first read once, checked and added into
 * a table of offsets; only then are elements moved, so a bad index stops a call before any write. */
#include "nest.h"
#include "polling.h"

/* The nest's operands are the index and the offsets. `wraps` lets an index count from the end, and
 * `adds` adds to the offsets in place of setting them. A bad index fails the kernel. */
PLAN(offsets_plan, const void *index; int64_t *offsets;
     int64_t extent, stride, wraps, adds, chunk; nest loops;);

/* The nest's operands are the offsets, the indexed `table`, and `picked`, which has an element for
 * each selected one. A task is `chunk` of those. */
PLAN(move_plan, const int64_t *offsets; void *table, *picked; int64_t chunk; nest loops;);

#define OFFSETS(name, type)                                                      \
    KERNEL(offsets_##name, offsets_plan) {                                       \
        const int64_t step = p->loops.strides[0][0], stride = p->stride;         \
        const int64_t wrap = p->wraps ? p->extent : 0, adds = p->adds;           \
        uint64_t highest = 0;                                                    \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, INT64_MAX) {          \
            const type *restrict from = (const type *)p->index + s.at[0];        \
            uint64_t *restrict to = (uint64_t *)p->offsets + s.at[1];            \
            for (int64_t i = 0; i < s.length; i++) {                             \
                type value = from[i * step];                                     \
                uint64_t place = (uint64_t)value + (value < 0 ? wrap : 0);       \
                highest = place > highest ? place : highest;                     \
                to[i] = (adds ? to[i] : 0) + place * stride;                     \
            }                                                                    \
        }                                                                        \
        if (highest >= (uint64_t)p->extent) pool_fail();                         \
    }

/* Runs `statement` on each `cell` of the table and its `value` in `picked`, in row-major order. */
#define MOVE(name, type, statement)                                              \
    KERNEL(name, move_plan) {                                                    \
        const int64_t *steps = p->loops.strides[0];                              \
        const int64_t by_offset = steps[0], by_cell = steps[1], by_value = steps[2]; \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, POLL_PERIOD) {        \
            if (cancelled_among(s.left, s.length)) return;                       \
            const int64_t *offsets = p->offsets + s.at[0];                       \
            type *cells = (type *)p->table + s.at[1];                            \
            type *values = (type *)p->picked + s.at[2];                          \
            if (!by_offset && by_cell == 1 && by_value == 1) {                   \
                type *restrict cell = cells + *offsets, *restrict value = values; \
                for (int64_t i = 0; i < s.length; i++, cell++, value++) statement; \
                continue;                                                        \
            }                                                                    \
            if (!by_offset && by_cell == 1 && !by_value) {                       \
                type *restrict cell = cells + *offsets, each = *values, *value = &each; \
                for (int64_t i = 0; i < s.length; i++, cell++) statement;        \
                continue;                                                        \
            }                                                                    \
            for (int64_t i = 0; i < s.length; i++) {                             \
                type *cell = cells + offsets[i * by_offset] + i * by_cell;       \
                type *value = values + i * by_value;                             \
                statement;                                                       \
            }                                                                    \
        }                                                                        \
    }

/* Elements need not be aligned. */
#define COPIES(bytes, type)                                         \
    typedef type item_##bytes __attribute__((aligned(1), may_alias)); \
    MOVE(gather_##bytes, item_##bytes, *value = *cell)              \
    MOVE(scatter_set_##bytes, item_##bytes, *cell = *value)

/* A gather whose every offset picks a run of `bytes`. The nest is over the runs. */
PLAN(runs_plan, const int64_t *offsets; const char *table; char *picked;
     int64_t chunk, itemsize, bytes; nest loops;);

/* How many runs ahead their first lines are prefetched, and how many bytes of each. */
#define RUNS_AHEAD 8
#define BYTES_AHEAD 512

KERNEL(gather_runs, runs_plan) {
    const int64_t *steps = p->loops.strides[0], itemsize = p->itemsize, bytes = p->bytes;
    const int64_t by_offset = steps[0], by_cell = steps[1], by_value = steps[2];
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, INT64_MAX) {
        const int64_t *offsets = p->offsets + s.at[0];
        for (int64_t i = 0; i < s.length; i++) {
            const int64_t later = least(i + RUNS_AHEAD, s.length - 1);
            const int64_t next = (s.at[1] + offsets[later * by_offset] + later * by_cell) * itemsize;
            for (int64_t at = 0; at < least(bytes, BYTES_AHEAD); at += 64) prefetch(p->table, next + at);
            memcpy(p->picked + (s.at[2] + i * by_value) * itemsize,
                   p->table + (s.at[1] + offsets[i * by_offset] + i * by_cell) * itemsize, bytes);
        }
    }
}

/* Sums and products are taken in `work`, so that integers wrap. The extremes pass NaN on. */
#define ARITHMETIC(name, type, work)                                                        \
    MOVE(scatter_add_##name, type, *cell = (type)((work)*cell + (work)*value))              \
    MOVE(scatter_mul_##name, type, *cell = (type)((work)*cell * (work)*value))              \
    MOVE(scatter_min_##name, type, *cell = *cell < *value || *cell != *cell ? *cell : *value) \
    MOVE(scatter_max_##name, type, *cell = *cell > *value || *cell != *cell ? *cell : *value)

#define INTEGER(name) OFFSETS(name, name##_t) ARITHMETIC(name, name##_t, uint64_t)

COPIES(1, uint8_t) COPIES(2, uint16_t) COPIES(4, uint32_t) COPIES(8, uint64_t) COPIES(16, __uint128_t)
INTEGER(int8) INTEGER(int16) INTEGER(int32) INTEGER(int64)
INTEGER(uint8) INTEGER(uint16) INTEGER(uint32) INTEGER(uint64)
ARITHMETIC(float32, float, float)
ARITHMETIC(float64, double, double)
