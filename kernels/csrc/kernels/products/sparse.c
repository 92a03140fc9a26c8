/* Sparse matrices times dense ones. Every operand is contiguous.
 *
 * Pointers and indices are read once and bounded there, so whatever they hold, nothing outside the
 * operands is touched. `csr_matmul` leaves reporting bad ones to the caller.
 * A task is `chunk` rows. */
#include "kernels/polling.h"
#include "nest.h"

PLAN(csr_plan, const float *values; const int32_t *indices, *pointers; const float *b; float *out;
     int64_t chunk, rows, columns, depth, entries;);

/* How many entries ahead a row of `b` is asked for, since it may lie anywhere. */
#define AHEAD 16

/* Sums `vectors` vectors of one row in registers. Each has `count` lanes. */
INLINE void sum_strip(const csr_plan *p, int64_t first, int64_t last, const float *b, float *out,
                      const int vectors, int64_t count) {
    if (cancelled_before(last - first)) return;
    floats sums[8] = {0};
    for (int64_t entry = first; entry < last; entry++) {
        uint32_t index = ((const volatile int32_t *)p->indices)[entry];
        if (index >= p->depth) continue;
        if (vectors < 4) __builtin_prefetch(b + p->indices[least(entry + AHEAD, p->entries - 1)] * p->columns);
        const float *row = b + index * p->columns;
        floats value = splat(p->values[entry]);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(value, load_first(row + v * LANES, count), sums[v]);
    }
    UNROLL for (int v = 0; v < vectors; v++) store_first(out + v * LANES, sums[v], count);
}

KERNEL(csr_matmul, csr_plan) {
    const volatile int32_t *pointers = p->pointers;
    FOR_SHARE(row, p->chunk, p->rows) {
        int64_t first = most(pointers[row], 0), last = least(pointers[row + 1], p->entries), at = 0;
        float *out = p->out + row * p->columns;
        for (; at + 8 * LANES <= p->columns; at += 8 * LANES)
            sum_strip(p, first, last, p->b + at, out + at, 8, LANES);
        for (; at + 2 * LANES <= p->columns; at += 2 * LANES)
            sum_strip(p, first, last, p->b + at, out + at, 2, LANES);
        FOR_VECTORS(i, n, p->columns - at, sum_strip(p, first, last, p->b + at + i, out + at + i, 1, n));
    }
}

/* Each row has `choices` ids. A negative one is skipped, and one from `depth` on fails the kernel. */
PLAN(bag_plan, const void *table; const float *weights; const int64_t *ids; float *out;
     int64_t chunk, rows, columns, depth, choices, type;);

/* Sums `vectors` vectors of one row in registers, from column `at` on. Each has `count` lanes. */
INLINE void sum_bag_strip(const int type, const bag_plan *p, int64_t row, int64_t at, const int vectors,
                          int64_t count) {
    if (cancelled_before(p->choices)) return;
    floats sums[8] = {0};
    for (int64_t entry = row * p->choices; entry < (row + 1) * p->choices; entry++) {
        const int64_t id = ((const volatile int64_t *)p->ids)[entry];
        if (id >= p->depth) return pool_fail();
        if (id < 0) continue;
        const floats weight = splat(p->weights[entry]);
        UNROLL for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(weight, load_data(type, p->table, id * p->columns + at + v * LANES, count), sums[v]);
    }
    UNROLL for (int v = 0; v < vectors; v++) store_first(p->out + row * p->columns + at + v * LANES, sums[v], count);
}

INLINE void sum_bags(const int type, const bag_plan *p, int64_t task) {
    FOR_SHARE(row, p->chunk, p->rows) {
        int64_t at = 0;
        for (; at + 8 * LANES <= p->columns; at += 8 * LANES) sum_bag_strip(type, p, row, at, 8, LANES);
        FOR_VECTORS(i, n, p->columns - at, sum_bag_strip(type, p, row, at + i, 1, n));
    }
}

KERNEL(embedding_bag, bag_plan) {
    if (p->type == BFLOAT16) sum_bags(BFLOAT16, p, task);
    else if (p->type == FLOAT16) sum_bags(FLOAT16, p, task);
    else sum_bags(FLOAT32, p, task);
}
