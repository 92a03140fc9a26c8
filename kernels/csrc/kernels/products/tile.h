/* The product that matmul, convolution and the recurrent cells share: a tile of sums in registers.
 *
 * One operand is read a vector at a time, usually from a panel: up to PANEL columns of it, term
 * after term. The other is read a scalar at a time where it lies. Terms are summed in order from
 * zero, so a sum does not depend on its neighbours or on where its operands lie. */
#pragma once
#include "nest.h"

#define TILE_ROWS 6
#define PANEL_VECTORS (REGISTERS / 8)
#define PANEL (PANEL_VECTORS * LANES)
/* The most terms in one product. */
#define MOST_TERMS 512

/* What the operands' 32-bit words hold. */
enum arithmetic {
    FLOATS,
    LANEWISE, /* Floats, with a scalar for each column: a row's are read as vectors too. */
    BYTES,    /* Floats that hold int8s, so that MOST_TERMS sum exactly. The results are int32s. */
    LONGS,    /* Two words are one 64-bit integer, and sums wrap. */
    SPLIT,    /* Two bfloat16s in the panel, for two adjacent floats. It is half as much to read. */
    SHORTS,   /* Two int16s that hold int8s, summed as int32s. */
    PAIRS,    /* Two bfloat16s, summed as floats. */
    QUADS,    /* Four int8s, summed as int32s. Those of a panel are raised by 128. */
};

typedef struct {
    int64_t scalar, vector;
} term_place;

/* For adjacent scalars and a panel of full width. */
extern term_place terms_in_order[MOST_TERMS];
extern const float zero_row[PANEL];

/* out[r][c] = addend[r][c] + the sum over k of scalars[r][k] · vectors[k][c]. */
typedef struct {
    /* Row r starts at row_at[r], or without that table at r · row_pitch. */
    const float *scalars;
    const int64_t *row_at;
    int64_t row_pitch;
    /* These are read up to the end of the last column's vector. */
    const float *vectors;
    const term_place *places;
    int64_t terms, columns, arithmetic;
    const float *addend;
    float *out;
    int64_t addend_pitch, out_pitch;
    /* Memory that is wanted next, and how many bytes of it to fetch with each term. */
    const char *ahead;
    int64_t ahead_step;
} product;

/* Computes up to TILE_ROWS rows, and moves `t` on to those that follow. */
void multiply_tile(product *t, int64_t rows);

/* Tiles are of even height, since a low one leaves the multipliers idle. */
#define FOR_TILES(height, rows)                                                     \
    for (uint32_t left_ = (rows), tiles_ = ceil_div(left_, TILE_ROWS), height;      \
         tiles_ && (height = left_ / tiles_); left_ -= height, tiles_--)

/* Has the tiles of `rows` rows fetch the panel that follows theirs, `width` floats to a term.
 * Fewer than four wait on memory whatever is fetched, and only keep it busy a little way ahead. */
INLINE void fetch_next_panel(product *t, int64_t width, int64_t rows) {
    t->ahead = (const char *)(t->vectors + (rows < 4 ? 2048 : t->terms * width));
    t->ahead_step = rows < 4 ? 4 * width : least(64, ceil_div(4 * width, ceil_div(rows, TILE_ROWS)));
}

/* Any number of rows and terms, by a panel of full width. `t` needs no `places` or `ahead`.
 * `followed` says that the panel which lies next is wanted next. */
void multiply_by_panel(product t, int64_t rows, int followed);

/* An operand to be packed. A word of it is one element, or from SPLIT on, elements `gap` apart. */
typedef struct {
    const void *base;
    int64_t type, arithmetic, gap, column_step;
} unpacked;

/* Fills `terms` rows of a panel, each `width` floats of which the first `columns` count.
 * FusedOp k starts at element first + term_at[k]. */
void pack_terms(float *panel, int64_t width, const unpacked *from, int64_t first,
                const int64_t *term_at, int64_t terms, int64_t columns);

/* A panel of full width, from a float32 matrix. */
void pack_panel(float *panel, const float *matrix, int64_t terms, int64_t columns, int64_t term_step,
                int64_t column_step);
