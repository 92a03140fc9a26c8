/* What attention and its gradient share: blocks of rows and of keys, and their products. */
#pragma once
#include "kernels/polling.h"
#include "vector_math.h"

PLAN(attention_plan, const void *query, *key, *value; const int64_t *first, *end;
     const void *mask; void *out; float *largest, *total, *scratch; const int64_t *strides;
     int64_t format, mask_format, groups, sharing, queries, keys, depth, width, blocks;
     int64_t thread_scratch; double scale; int64_t pairs;);

enum { NO_MASK = -1, FLOAT32, FLOAT16, BFLOAT16, BOOLEAN };
/* Where each operand's strides start. */
enum { QUERY = 0, KEY = 4, VALUE = 8, MASK = 12, FIRST = 16, END = 20 };

#define ROWS 64
#define KEYS 96
#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)

typedef struct {
    int64_t count, mask_at[ROWS], out_at[ROWS];
    int32_t first[ROWS], end[ROWS];
    /* `largest` is -inf until a row has seen a key. */
    float largest[ROWS], total[ROWS];
    /* Keys that some row sees, and keys that all do. */
    int64_t any_first, any_end, all_first, all_end;
} row_block;

/* Element (i, j) lies at at[i * pitch + j * step]. */
typedef struct {
    const float *at;
    int64_t pitch, step;
} matrix;

INLINE int64_t whole_vectors(int64_t count) { return ceil_div(count, LANES) * LANES; }

/* `count` elements of an input, `step` apart from element `at`, as floats; then zeros. */
INLINE floats read_vector(const void *x, int64_t format, int64_t at, int64_t step, int64_t count) {
    if (format == FLOAT32) return padded(load_every((const float *)x + at, step, count), count, 0);
    const uint16_t *from = (const uint16_t *)x + at;
    halves bits = {0};
    if (step == 1 && count == LANES) memcpy(&bits, from, sizeof bits);
    else for (int lane = 0; lane < count; lane++) bits[lane] = from[lane * step];
    return format == FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

INLINE void stage_rows_as(const void *x, const int format, int64_t at, int64_t between, int64_t step,
                          int64_t count, int64_t length, float *staged) {
    for (int64_t j = 0; j < count; j++, at += between, staged += whole_vectors(length))
        FOR_VECTORS(i, n, length, store(staged + i, read_vector(x, format, at + i * step, step, n)));
}

/* Copies `count` keys or values to rows of whole vectors. */
static void stage_rows(const void *x, int64_t format, int64_t at, const int64_t *strides, int64_t count,
                       int64_t length, float *staged) {
    const int64_t between = strides[2], step = strides[3];
    if (step != 1) stage_rows_as(x, format, at, between, step, count, length, staged);
    else if (format == BFLOAT16) stage_rows_as(x, BFLOAT16, at, between, 1, count, length, staged);
    else if (format == FLOAT16) stage_rows_as(x, FLOAT16, at, between, 1, count, length, staged);
    else stage_rows_as(x, FLOAT32, at, between, 1, count, length, staged);
}

/* Keys or values as rows of whole vectors: where they lie if they can be, or else in `staged`.
 * Rows that are read many times are packed, since far-apart ones share a set of the cache. */
static matrix read_rows(const void *x, int64_t format, int64_t at, const int64_t *strides,
                        int64_t count, int64_t length, int reread, float *staged) {
    const int64_t pitch = whole_vectors(length), between = strides[2], step = strides[3];
    if (format == FLOAT32 && step == 1 && pitch == length && (between == length || !reread))
        return (matrix){(const float *)x + at, between, 1};
    stage_rows(x, format, at, strides, count, length, staged);
    return (matrix){staged, pitch, 1};
}

/* From `rows` rows of `length` floats to `length` rows, both in whole vectors. */
static void transpose(float *to, const float *from, int64_t rows, int64_t length) {
    const int64_t from_pitch = whole_vectors(length), to_pitch = whole_vectors(rows);
    for (int64_t r = 0; r < rows; r += LANES)
        for (int64_t i = 0; i < length; i += LANES)
            transpose_block(to + i * to_pitch + r, to_pitch, LANES, from + r * from_pitch + i, from_pitch,
                            least(LANES, rows - r), LANES);
}

/* With `pairs`, each float of the operands is two bfloat16s, and what is not added is times `scale`. */
typedef struct {
    int adds, pairs;
    float scale;
} summing;

INLINE floats add_product(const float *scalar, floats vector, floats sum, const int pairs) {
#if defined(__AVX512F__)
    uint32_t word;
    memcpy(&word, scalar, sizeof word);
    if (pairs) return add_pair_products((floats)(word + (words){0}), vector, sum);
#endif
    return multiply_add(splat(*scalar), vector, sum);
}

INLINE void tile(float *c, int64_t pitch, matrix a, matrix b, int64_t terms, const summing how,
                 const int rows, const int vectors) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    for (int64_t j = 0; j < terms; j++, a.at += a.step, b.at += b.pitch) {
        floats right[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) right[v] = load(b.at + v * LANES);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = add_product(a.at + r * a.pitch, right[v], sums[r][v], how.pairs);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            float *to = c + r * pitch + v * LANES;
            if (how.adds) store(to, load(to) + sums[r][v]);
            else store(to, how.pairs ? sums[r][v] * how.scale : sums[r][v]);
        }
}

INLINE void strip(float *c, int64_t pitch, matrix a, matrix b, int64_t rows, int64_t terms,
                  const summing how, const int vectors) {
#define TILES_OF(n)                                                \
    for (; rows >= n; rows -= n, c += n * pitch, a.at += n * a.pitch) \
        tile(c, pitch, a, b, terms, how, n, vectors)
    TILES_OF(TILE_ROWS);
    TILES_OF(4);
    TILES_OF(2);
    TILES_OF(1);
}

INLINE void strips(float *c, int64_t pitch, matrix a, matrix b, int64_t rows, int64_t terms,
                   const summing how) {
    int64_t left = pitch;
#define STRIPS_OF(n)                                                             \
    for (; left >= n * LANES; left -= n * LANES, c += n * LANES, b.at += n * LANES) \
        strip(c, pitch, a, b, rows, terms, how, n)
    STRIPS_OF(TILE_VECTORS);
    STRIPS_OF(2);
    STRIPS_OF(1);
}

/* c = a·b, or c += a·b. The rows of b and c are `pitch` floats long, in whole vectors. */
static void product(float *c, int64_t pitch, matrix a, matrix b, int64_t rows, int64_t terms,
                    int adds) {
    strips(c, pitch, a, b, rows, terms, (summing){adds});
}

/* Masks the scores of `count` keys from `start`. They are (rows, keys), `pitch` and `step` apart. */
static void apply_mask(const attention_plan *p, const row_block *rows, int64_t start, int64_t count,
                       float *scores, int64_t pitch, int64_t step) {
    const int64_t along = p->strides[MASK + 3];
    for (int64_t r = 0; r < rows->count; r++, scores += pitch) {
        const int64_t at = rows->mask_at[r] + start * along;
        if (p->mask_format == BOOLEAN) {
            const uint8_t *seen = (const uint8_t *)p->mask + at;
            for (int64_t j = 0; j < count; j++) {
                /* A table, since a branch on an irregular mask is mispredicted. */
                const float choices[] = {-INFINITY, scores[j * step]};
                scores[j * step] = choices[seen[j * along] != 0];
            }
        } else {
            const float *added = (const float *)p->mask + at;
            for (int64_t j = 0; j < count; j++) scores[j * step] += added[j * along];
        }
    }
}

/* Row `r` sees the keys from `first` up to `end`. */
INLINE void set_limits(row_block *rows, int64_t r, int64_t first, int64_t end) {
    rows->first[r] = first, rows->end[r] = end;
    rows->all_first = most(rows->all_first, first), rows->all_end = least(rows->all_end, end);
    if (first < end)
        rows->any_first = least(rows->any_first, first), rows->any_end = most(rows->any_end, end);
}

/* `end`, less the hidden keys that come last, as the empty part of a static cache does. */
INLINE int64_t end_of_seen(const uint8_t *seen, int64_t first, int64_t end) {
    for (uint64_t eight; end - 8 >= first && (memcpy(&eight, seen + end - 8, 8), !eight);) end -= 8;
    while (end > first && !seen[end - 1]) end--;
    return end;
}

/* Sets the limits of the rows from `start` on. It follows `read_queries`. */
INLINE void read_limits(const attention_plan *p, int64_t sample, int64_t start, row_block *rows) {
    const int64_t *s = p->strides;
    for (int64_t r = 0; r < rows->count; r++) {
        const int64_t query = (start + r) / p->sharing;
        int64_t first = least(most(p->first[sample * s[FIRST] + query * s[FIRST + 1]], 0), p->keys);
        int64_t end = least(most(p->end[sample * s[END] + query * s[END + 1]], 0), p->keys);
        if (p->mask_format == BOOLEAN && s[MASK + 3] == 1)
            end = end_of_seen((const uint8_t *)p->mask + rows->mask_at[r], first, end);
        set_limits(rows, r, first, end);
    }
}

/* Finds the rows from `start` on, and stages their scaled queries as rows of whole vectors. */
static void read_queries(const attention_plan *p, int64_t sample, int64_t group, int64_t start,
                         row_block *rows, float *staged, float scale) {
    const int64_t *s = p->strides;
    for (int64_t r = 0; r < ROWS; r++) rows->largest[r] = -INFINITY;
    for (int64_t r = 0; r < rows->count; r++) {
        const int64_t query = (start + r) / p->sharing;
        const int64_t head = group * p->sharing + (start + r) % p->sharing;
        rows->mask_at[r] = sample * s[MASK] + head * s[MASK + 1] + query * s[MASK + 2];
        rows->out_at[r] = (sample * p->groups * p->sharing + head) * p->queries + query;
        const int64_t at = sample * s[QUERY] + head * s[QUERY + 1] + query * s[QUERY + 2];
        FOR_VECTORS(i, n, p->depth, {
            floats v = read_vector(p->query, p->format, at + i * s[QUERY + 3], s[QUERY + 3], n);
            store(staged + r * whole_vectors(p->depth) + i, padded(v * scale, n, 0));
        });
    }
}
