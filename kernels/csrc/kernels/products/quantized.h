/* Products with 8-bit and 4-bit weights: the plan, and what its kernels share.
 *
 * The terms of a sum are cut into *pieces*, whose weights share a scale and whose activations do
 * too. A piece's products with the unscaled integers are summed, and then scaled once. So a weight
 * is never rounded. A *chunk* is a few pieces, whose weights fit the first-level cache.
 *
 * Packed weights are panels of PANEL columns. A 32-bit word holds 4 or 8 terms of one column, as
 * unsigned codes: each number is raised by half the range, and lowered again as it is used. */
#pragma once
#include "tile.h"

/* The most terms in a chunk. */
#define CHUNK 256
/* Pieces are multiples of this many terms, which fill whole words. */
#define WHOLE_TERMS 8

enum { NO_SHIFT, ZERO_POINTS, OFFSETS };
/* The rows of the table `operands`. */
enum { X, WEIGHT, SCALES, SHIFTS, BIAS };

/* `across` steps to the next row of x or column of the result, and `along` to the next term or group. */
typedef struct {
    int64_t type, across, along;
} strided_operand;

/* What a row of x has for each piece. */
typedef struct {
    /* The worth of a rounded activation, and the sum of the activations. */
    float step, sum;
    /* With QUADS, sums start from this, which undoes the raising of the codes. */
    int32_t start;
} piece_summary;

/* `terms` is `depth` in whole pieces. `staged` holds x as (chunks, rows, a chunk's terms), and from
 * byte `summaries_at` its summaries as (chunks, rows, a chunk's pieces). Each thread's
 * workspace follows. `group_pieces` share a weight's scale,
 * and `rounded_pieces` an activation's, which is not rounded if that is 0.
 * `paired_across` says that a byte of the 4-bit weight holds two columns, not two terms. */
PLAN(quantized_plan, const void *x, *weight, *scales, *shifts, *bias; void *out; char *staged;
     const strided_operand *operands; int64_t rows, columns, depth, terms, bits, paired_across;
     int64_t shift, has_bias, arithmetic, is_packed, piece, chunk_pieces, group_pieces;
     int64_t rounded_pieces, summaries_at, workspaces_at, row_block, panel_block;);

/* How many terms a word holds as it is multiplied. */
INLINE int64_t terms_in_factor(int64_t arithmetic) {
    return arithmetic == QUADS ? 4 : arithmetic == PAIRS ? 2 : 1;
}

INLINE int has_offsets(const quantized_plan *p) {
    return p->shift != NO_SHIFT || p->operands[WEIGHT].type == UINT8;
}

/* Fills `count` rows of a panel of words, from word `first` of each column on. */
void pack_codes(const quantized_plan *p, float *panel, int64_t column, int64_t first, int64_t count);
