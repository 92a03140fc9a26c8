/* Products of a few rows with a matrix that is packed once and used many times.
 *
 * A panel is PANEL columns of the matrix, row after row, with zeros for columns past its edge.
 * Terms are summed in order, so a result does not depend on the rows beside it. */
#pragma once
#include "vector.h"

#define PANEL_VECTORS (REGISTERS / 8)
#define PANEL (PANEL_VECTORS * LANES)
#define PANEL_ROWS 6

/* How many of the `count` floats lie in the vector that starts at `first`. */
INLINE int64_t lanes_from(int64_t first, int64_t count) { return most(0, least(count - first, LANES)); }

static void pack_panel(float *panel, const float *matrix, int64_t depth, int64_t columns,
                       int64_t row_step, int64_t column_step) {
    if (row_step != 1) {
        for (int64_t k = 0; k < depth; k++)
            UNROLL for (int at = 0; at < PANEL; at += LANES) {
                const float *from = matrix + k * row_step + at * column_step;
                int64_t n = lanes_from(at, columns);
                store(panel + k * PANEL + at, n ? load_every(from, column_step, n) : splat(0));
            }
        return;
    }
    for (int at = 0; at < PANEL; at += LANES)
        FOR_VECTORS(k, n, depth, {
            floats square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = at + i < columns ? load_first(matrix + (at + i) * column_step + k, n) : splat(0);
            transpose_square(square);
            UNROLL for (int i = 0; i < LANES; i++)
                if (i < n) store(panel + (k + i) * PANEL + at, square[i]);
        });
}

INLINE void panel_tile(float *out, int64_t out_step, const float *x, int64_t x_step, const float *panel,
                       const float *ahead, int64_t depth, int64_t columns, const int rows) {
    floats sums[PANEL_ROWS][PANEL_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = splat(0);
    for (int64_t k = 0; k < depth; k++) {
        floats weights[PANEL_VECTORS];
        if (rows > 3) __builtin_prefetch(ahead + k * LANES, 0, 2);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) weights[v] = load(panel + k * PANEL + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            floats factor = splat(x[r * x_step + k]);
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                sums[r][v] = multiply_add(factor, weights[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            float *to = out + r * out_step + v * LANES;
            int64_t n = lanes_from(v * LANES, columns);
            store_first(to, load_first(to, n) + sums[r][v], n);
        }
}

/* out += x · panel. Meanwhile each tile of rows fetches a share of the panel that lies next. */
static void add_panel_product(float *out, int64_t out_step, const float *x, int64_t x_step,
                              const float *panel, int64_t rows, int64_t depth, int64_t columns) {
    for (int64_t tile = 0, tiles = ceil_div(rows, PANEL_ROWS), row = 0; tile < tiles; tile++) {
        int64_t height = ceil_div(rows - row, tiles - tile);
        const float *ahead = panel + depth * (PANEL + tile % PANEL_VECTORS * LANES);
        UNROLL for (int r = 1; r <= PANEL_ROWS; r++)
            if (r == height)
                panel_tile(out + row * out_step, out_step, x + row * x_step, x_step, panel, ahead,
                           depth, columns, r);
        row += height;
    }
}
