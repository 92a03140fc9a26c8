/* A fused kernel: a chain of elementwise ops, worked out a cache-sized block at a time.
 * cpu/fused/fused_ops.py compiles one. An unfused elementwise call is a fused kernel of one op.
 * All its ops have one precision, which is that of the kernel that runs it.
 *
 * To give a product an epilogue:
 *   - put `fused_ops epilogue;` in its plan, anywhere after the leading pointers;
 *   - call `apply_ops(&p->epilogue, ...)` once on each finished element, a tile at a time;
 *   - register `@with_epilogue(primitive)`, a planner that is called as the tuned one is, with
 *     `epilogue=` too, and gives it to `launch` as that field. `NO_OPS` does nothing;
 *   - its plan's `run`, and its packing's, get `operands=`, a tuple of arrays. Pass that to the
 *     launch last of all: arrays beyond a plan's leading pointers go to its fused kernel.
 * The sums must have the same bits with an epilogue as without. `epilogue.cost` is the work that
 * it adds for each element. */
#pragma once
#include "nest.h"

#define FUSED_ARRAYS 32

/* Loops over the result in its memory order, the innermost first. */
typedef struct {
    int64_t rank, size, extents[NEST_RANK];
    /* A block has up to `block` reals, in rows of up to `width`. */
    int64_t block, width;
    /* How many reals ahead to prefetch operands, and whether the result bypasses the cache. */
    int64_t prefetch, past_cache;
    int64_t operand_count, step_count, operands_then_steps[];
} fused_table;

typedef struct {
    void *arrays[FUSED_ARRAYS];
    const fused_table *table;
} fused_ops;

INLINE int has_ops(const fused_ops *f) { return f->table->step_count != 0; }

#define apply_ops BY_PRECISION(apply_ops, apply_double_ops)
#define store_ops BY_PRECISION(store_ops, store_double_ops)

/* Replaces `rows` runs of `length` reals, the product's sums, by the fused kernel's values.
 *
 * Run r lies at tile + r·tile_pitch, in the result or in scratch, and stands for the result's
 * elements from first + r·row_pitch on, counted in its memory order. For a 16-bit product, pass the
 * float32 sums: they are rounded to its type first, and so are the values. Any shape of tile is
 * right; one of a thousand floats or more hides the cost of the call. It takes 50 KiB of stack.
 * A fused kernel that has no product only writes the runs. */
void apply_ops(const fused_ops *f, real *tile, int64_t tile_pitch, int64_t first, int64_t rows,
                   int64_t row_pitch, int64_t length);

/* Writes `count` values, from `first` on, to the fused kernel's last array. */
void store_ops(const fused_ops *f, int64_t first, int64_t count);
