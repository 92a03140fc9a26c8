/* For work on many small cells that follow each other in memory, such as short rows.
 *
 * A block of them is transposed, so that each lane has a `run` of elements to itself, which is a
 * whole number of cells. The work is then on whole vectors, and no lane meets another. */
#pragma once
#include "nest.h"

#define MOST_RUN 128

typedef struct {
    floats vectors[MOST_RUN];
    /* The same as they lie in memory, where they have to be converted or filled out. */
    real flat[MOST_RUN * LANES];
} cell_block;

/* The CPU does not foresee where a transposition leads. So the square at `i` fetches its share of the next block. */
INLINE void prefetch_next_block(const real *block, int64_t run, int64_t i) {
    UNROLL for (size_t byte = 0; byte < LANES * sizeof(floats); byte += 64)
        prefetch(block, (run + i) * sizeof(floats) + byte);
}

/* Takes `count` reals, which may be the block's own flat ones. Any that are missing are zero. */
static inline void spread_cells(cell_block *b, const real *from, int64_t run, int64_t count) {
    if (count < run * LANES) {
        memmove(b->flat, from, count * sizeof(real));
        fill_floats(b->flat + count, 0, run * LANES - count);
        from = b->flat;
    }
    FOR_VECTORS(i, n, run, {
        prefetch_next_block(from, run, i);
        transpose_block((real *)(b->vectors + i), LANES, LANES, from + i, run, LANES, n);
    });
}

static inline void load_cells(cell_block *b, const void *x, int64_t type, int64_t at, int64_t run,
                              int64_t count) {
    if (type != REAL) gather_floats(b->flat, x, type, at, 1, count);
    spread_cells(b, type == REAL ? (const real *)x + at : b->flat, run, count);
}

static inline void store_cells(cell_block *b, void *out, int64_t type, int64_t at, int64_t run, int64_t count) {
    real *to = type == REAL && count == run * LANES ? (real *)out + at : b->flat;
    FOR_VECTORS(i, n, run, {
        prefetch_next_block(to, run, i);
        transpose_block(to + i, run, n, (const real *)(b->vectors + i), LANES, n, LANES);
    });
    if (to == b->flat) scatter_floats(to, out, type, at, 1, count);
}

/* Over this task's `chunk` blocks of an array of `size` elements: `count` of them, from `at` on. */
#define FOR_CELL_BLOCKS(at, count, p)                                                        \
    for (int64_t block_ = (p)->run * LANES, at = task * (p)->chunk * block_, count,          \
                 end_ = least(at + (p)->chunk * block_, (p)->size);                          \
         (count = least(block_, end_ - at)) > 0; at += block_)
