/* The tiles of a 3 × 3 convolution of stride 1, for Winograd's method.
 *
 * Tiles are numbered along rows, then down, then by sample, and are taken `tile_block` at a time.
 * `x` and `y` have any strides and float type; a result has its channels or its columns adjacent.
 *
 * The method spreads each input's rounding error, or its being infinite, over the tile. So a tile is
 * judged by energies, which are sums of squares: one with over `contrast` times that of a window in it
 * is spoilt, and is done directly. A window of zeros does not count, since it is simply left out. */
#pragma once
#include "fused_ops.h"
#include "kernels/products/tile.h"
#include "winograd.h"

/* Its element type, extents and strides, and the zeros above it and to its left. */
typedef struct {
    int64_t type, height, width, sample_step, channel_step, row_step, column_step, top, left;
} image;

/* A point's inputs are `tile_pitch` floats to a tile. Its sums, or gradients, are PANEL to a tile. */
PLAN(winograd_plan, const void *x, *weights; const float *bias; void *out; float *scratch;
     const image *inputs, *outputs; const term_place *places;
     int64_t side, channels, filters, tiles, has_bias, run, tile_pitch, input_pitch, sum_pitch;
     int64_t tile_block, panel_block, channel_block, part, shared_scratch, thread_scratch;
     double contrast; fused_ops epilogue;);

enum { MOST_TILES = 96, GRADIENT_CHANNELS = 64, FLAG_FLOATS = 16 };

/* Scratch starts with a flag, in a cache line of its own, which tells the caller that work is left. */
INLINE void set_flag(const winograd_plan *p) { __atomic_store_n((uint8_t *)p->scratch, 1, __ATOMIC_RELAXED); }

INLINE float *own_scratch(const winograd_plan *p, int thread) {
    return p->scratch + p->shared_scratch + thread * p->thread_scratch;
}

/* Tiles along one row of one sample, few enough for their pixels to stay in the first-level cache. */
typedef struct {
    int64_t done, sample, row, column, tiles;
} segment;

#define SEGMENT_COLUMNS 64
#define PATCH_PITCH (SEGMENT_COLUMNS + 2)

/* The segment that follows the `done` of `count` tiles from `first` on. */
INLINE segment segment_at(const winograd_plan *p, int64_t first, int64_t count, int64_t done) {
    const int64_t tile = first + done;
    const int64_t across = ceil_div(p->outputs->width, p->side);
    const int64_t down = ceil_div(p->outputs->height, p->side);
    return (segment){done, tile / across / down, tile / across % down * p->side, tile % across * p->side,
                     least(least(count - done, across - tile % across), SEGMENT_COLUMNS / p->side)};
}

#define FOR_SEGMENTS(s, first, count)                         \
    for (segment s = segment_at(p, first, count, 0); s.tiles; \
         s = segment_at(p, first, count, s.done + s.tiles))

INLINE floats plus_energy(floats sum, const floats *x, int64_t step, const int count) {
    UNROLL for (int i = 0; i < count; i++) sum = multiply_add(x[i * step], x[i * step], sum);
    return sum;
}

/* SPOILT, or else bit `side` · row + column for each of a tile's windows that holds only zeros. */
typedef int32_t verdict;
enum { SPOILT = -1 };

/* Transforms `channels` of the inputs of `count` tiles, and judges those. With `weighted`, a channel's
 * energy counts by that of its weights. */
void transform_inputs(const winograd_plan *p, float *points, verdict *verdicts, int64_t first, int64_t count,
                      int64_t channel, int64_t channels, int weighted);

/* Likewise the outputs' gradients, which lie at `weights`. Those that `verdicts` name count as zeros. */
void transform_gradients(const winograd_plan *p, float *points, const verdict *verdicts, int64_t first,
                         int64_t count, int64_t filter, int64_t filters);

/* One tile as it is, `size` pixels a side and `pitch` floats to a pixel. */
void copy_tile(const winograd_plan *p, float *to, int64_t pitch, const void *base, const image *x,
               int64_t tile, int64_t size, int64_t channel, int64_t channels);
