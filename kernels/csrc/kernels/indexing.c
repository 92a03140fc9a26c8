/* Gather and scatter. In general each index tensor is first read once, checked and added into a
 * table of offsets; only then are elements moved, so a bad index stops a call before any write.
 * Ids along one axis serve as the offsets themselves. */
#include "nest.h"
#include "polling.h"

/* The nest's operands are the index and the offsets. `wraps` lets an index count from the end, and
 * `adds` adds to the offsets in place of setting them. A bad index fails the kernel. */
PLAN(offsets_plan, const void *index; int64_t *offsets;
     int64_t extent, stride, wraps, adds, chunk; nest loops;);

/* The nest's operands are the offsets, the indexed `table`, and `picked`, which has an element for
 * each selected one. It has two loops or more, and a task is `chunk` turns of the one numbered `cut`.
 * An offset counts `stride`s. One above `last`, taken as unsigned, fails the kernel.
 * If there are several `owners`, each task takes every turn, and moves only the runs that it owns. */
PLAN(move_plan, const int64_t *offsets; void *table, *picked; int64_t stride, last, cut, chunk, owners;
     nest loops;);

/* The offset of a run that a scatter skips, and for which a gather gives zeros. */
#define ABSENT INT64_MIN

/* Offsets for `count` slots of a cache with blocks of `size`. One from `capacity` on fails the kernel. */
PLAN(slots_plan, const int64_t *slots; int64_t *offsets;
     int64_t count, step, capacity, size, block_stride, slot_stride, chunk;);

KERNEL(slot_offsets, slots_plan) {
    FOR_SHARE(i, p->chunk, p->count) {
        const int64_t slot = ((const volatile int64_t *)p->slots)[i * p->step];
        if (slot >= p->capacity) return pool_fail();
        p->offsets[i] = slot < 0 ? ABSENT : slot / p->size * p->block_stride + slot % p->size * p->slot_stride;
    }
}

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

/* Fails if an id is negative or above `last`. The nest is over the ids. */
PLAN(ids_plan, const int64_t *ids; int64_t last, chunk; nest loops;);

KERNEL(check_ids, ids_plan) {
    const int64_t step = p->loops.strides[0][0], last = p->last;
    int64_t signs = 0;
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, INT64_MAX)
        for (int64_t i = 0; i < s.length; i++) {
            const uint64_t id = p->ids[s.at[0] + i * step];
            signs |= id | (last - id);
        }
    if (signs < 0) pool_fail();
}

/* Where `rows` runs of `length` elements start in each operand. */
typedef struct {
    int64_t rows, length, task, at[3];
} runs;

static void move_runs(const move_plan *p, int64_t task, int (*move)(const move_plan *, runs)) {
    nest loops = p->loops, outer = {.rank = loops.rank - 1, .size = 1};
    const int64_t skipped = p->owners > 1 ? 0 : task * p->chunk;
    loops.extents[p->cut] = least(p->chunk, loops.extents[p->cut] - skipped);
    for (int loop = 0; loop < outer.rank; loop++) outer.size *= outer.extents[loop] = loops.extents[loop + 1];
    memcpy(outer.strides, loops.strides + 1, outer.rank * sizeof *outer.strides);
    const int64_t length = loops.extents[0], longest = ceil_div(POLL_PERIOD, length);
    int64_t unpolled = 0;
    FOR_SPANS(s, &outer, 0, outer.size, longest)
        for (int64_t first = 0; first < length; first += POLL_PERIOD) {
            runs next = {s.length, least(POLL_PERIOD, length - first), task};
            for (int k = 0; k < 3; k++)
                next.at[k] = s.at[k] + skipped * loops.strides[p->cut][k] + first * loops.strides[0][k];
            if (!move(p, next)) return pool_fail();
            if ((unpolled += next.rows * next.length) >= POLL_PERIOD && (unpolled = 0, pool_cancelled())) return;
        }
}

/* How many runs ahead their first lines are prefetched, and how many bytes of each. */
#define RUNS_AHEAD 12
#define BYTES_AHEAD 512
/* Runs from this length on are moved in vectors. */
#define LONG_RUN 8

/* What is checked is then what is used, whatever another thread writes. */
#define READ_ONCE(x) (*(const volatile int64_t *)&(x))

/* A task owns 16 KiB pieces of the table, by a hash. Runs with one offset so keep their order. */
INLINE int owns(const move_plan *p, int64_t task, uint64_t offset, size_t width) {
    if (p->owners < 2) return 1;
    const uint32_t hash = (uint32_t)(offset * p->stride * width >> 14) * 2654435769u;
    return (int64_t)((uint64_t)hash * p->owners >> 32) == task;
}

#define MOVE_EACH(type, statement, by_offset, by_cell, by_value)                                \
    for (int64_t i = 0; i < r.length; i++) {                                                    \
        const int64_t offset = READ_ONCE(offsets[i * by_offset]);                               \
        if ((uint64_t)offset > last) return 0;                                                  \
        type *cell = cells + offset * stride + i * by_cell, *value = values + i * by_value;     \
        statement;                                                                              \
    }

/* Runs `statement` on each `cell` of the table and its `value` in `picked`, in row-major order.
 * `if_absent` runs on each `value` of a run that has no cells. */
#define MOVE(name, type, statement) MOVE_OR(name, type, statement, break)
#define MOVE_OR(name, type, statement, if_absent)                                               \
    static int name##_runs(const move_plan *p, runs r) {                                        \
        const int64_t *inner = p->loops.strides[0], *outer = p->loops.strides[1], stride = p->stride; \
        const int64_t by_offset = inner[0], by_cell = inner[1], by_value = inner[2];            \
        const int64_t next_offset = outer[0], next_cell = outer[1], next_value = outer[2];      \
        const uint64_t last = p->last;                                                          \
        const int64_t *offsets = p->offsets + r.at[0];                                          \
        type *cells = (type *)p->table + r.at[1], *values = (type *)p->picked + r.at[2];        \
        for (; r.rows--; offsets += next_offset, cells += next_cell, values += next_value) {    \
            if (by_offset) {                                                                    \
                if (by_offset == 1 && by_value == 1 && !by_cell) MOVE_EACH(type, statement, 1, 0, 1) \
                else if (by_offset == 1 && by_value == 1 && by_cell == 1) MOVE_EACH(type, statement, 1, 1, 1) \
                else MOVE_EACH(type, statement, by_offset, by_cell, by_value)                   \
                continue;                                                                       \
            }                                                                                   \
            const int64_t offset = READ_ONCE(*offsets), ahead = least(RUNS_AHEAD, r.rows);      \
            const uint64_t coming = offsets[ahead * next_offset], later = coming * stride + ahead * next_cell; \
            if ((uint64_t)offset > last) return 0;                                              \
            if (owns(p, r.task, coming, sizeof(type)))                                          \
                for (int64_t at = 0; at < least(r.length * sizeof(type), BYTES_AHEAD); at += 64) \
                    prefetch(cells, later * sizeof(type) + at);                                 \
            if (!owns(p, r.task, offset, sizeof(type))) continue;                               \
            if (offset == ABSENT) {                                                             \
                type *value = values;                                                           \
                for (int64_t i = 0; i < r.length; i++, value += by_value) if_absent;            \
                continue;                                                                       \
            }                                                                                   \
            type *restrict cell = cells + offset * stride;                                      \
            if (r.length >= LONG_RUN && by_cell == 1 && by_value == 1) {                        \
                type *restrict value = values;                                                  \
                for (int64_t i = 0; i < r.length; i++, cell++, value++) statement;              \
            } else if (r.length >= LONG_RUN && by_cell == 1 && !by_value) {                     \
                type each = *values, *value = &each;                                            \
                for (int64_t i = 0; i < r.length; i++, cell++) statement;                       \
            } else {                                                                            \
                type *value = values;                                                           \
                for (int64_t i = 0; i < r.length; i++, cell += by_cell, value += by_value) statement; \
            }                                                                                   \
        }                                                                                       \
        return 1;                                                                               \
    }                                                                                           \
    KERNEL(name, move_plan) { move_runs(p, task, name##_runs); }

/* Elements need not be aligned. */
#define COPIES(bytes, type)                                         \
    typedef type item_##bytes __attribute__((aligned(1), may_alias)); \
    MOVE_OR(gather_##bytes, item_##bytes, *value = *cell, *value = 0) \
    MOVE(scatter_set_##bytes, item_##bytes, *cell = *value)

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
