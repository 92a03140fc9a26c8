/* out = staged x · the weight + bias, as quantized.h describes. `out` is contiguous, of x's type.
 *
 * Few rows wait on memory, so their codes are unpacked in registers as they arrive. Many rows wait
 * on the multipliers, so each chunk of a panel is unpacked once, into the cache, for all of them. */
#include "quantized.h"

/* The most rows that unpack codes for themselves, and the most in a task. */
#define FEW_ROWS 4
#define MOST_ROWS 192
/* How many bytes ahead few rows fetch the codes. */
#define FETCH_AHEAD 4096
#define ROW_BYTES (4 * PANEL)
#define MOST_PIECES (CHUNK / WHOLE_TERMS)
/* For `bits`: the words are ready to be multiplied. */
#define UNPACKED 0

/* AVX2 multiplies bytes into 16-bit sums, which only codes of 4 bits cannot overflow. */
#if defined(__AVX2__) && !defined(__AVX512F__)
enum { HAS_SMALL_QUADS = 1 };
#else
enum { HAS_SMALL_QUADS = 0 };
#endif

typedef struct {
    float totals[MOST_ROWS * PANEL], scales[MOST_PIECES * PANEL], offsets[MOST_PIECES * PANEL];
    float codes[CHUNK / 4 * PANEL], unpacked[CHUNK * PANEL];
} workspace;

enum { SUMMARY_BYTES = sizeof(piece_summary), WORKSPACE_BYTES = sizeof(workspace) };
EXPORT(quantized, CHUNK, SUMMARY_BYTES, WORKSPACE_BYTES, WHOLE_TERMS, FEW_ROWS, MOST_ROWS,
       NO_SHIFT, ZERO_POINTS, OFFSETS, HAS_SMALL_QUADS)

/* The number that code `k` of each word stands for. */
INLINE floats number_at(words codes, const int k, const int bits) {
#if defined(__AVX512F__)
    const floats numbers = __builtin_convertvector(lane_numbers() - 8, floats);
    if (bits == 4) return _mm512_permutexvar_ps((__m512i)(codes >> 4 * k), numbers);
#endif
    codes ^= bits == 4 ? 0x88888888 : 0x80808080;
    return __builtin_convertvector((ints)(codes << (32 - bits - k * bits)) >> (32 - bits), floats);
}

/* Factor `k` of those that a vector of codes holds. */
INLINE floats factor_at(words codes, const int k, const int bits, const int arithmetic) {
    if (bits == UNPACKED) return (floats)codes;
    if (arithmetic == QUADS) return (floats)(codes >> 4 * k & 0x0f0f0f0f);
#if defined(__AVX512F__)
    if (arithmetic == PAIRS && bits == 4) {
        /* The lookup reads five bits, so the table holds each bfloat16 twice. */
        const words pair = (words)__builtin_convertvector((lane_numbers() * 2 & 15) - 8, floats) >> 16 |
                           (words)__builtin_convertvector((lane_numbers() * 2 & 15) - 7, floats);
        return (floats)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * k), (__m512i)pair);
    }
#endif
    if (arithmetic == FLOATS) return number_at(codes, k, bits);
    return (floats)((words)number_at(codes, 2 * k, bits) >> 16 | (words)number_at(codes, 2 * k + 1, bits));
}

INLINE floats add_products(floats scalar, floats factor, floats sum, const int arithmetic) {
#if defined(__AVX512F__)
    if (arithmetic == PAIRS) return add_pair_products(scalar, factor, sum);
    if (arithmetic == QUADS) return add_quad_products(factor, scalar, sum);
#elif defined(__AVX2__)
    if (arithmetic == QUADS) {
        const __m256i pairs = _mm256_maddubs_epi16((__m256i)factor, (__m256i)scalar);
        /* Else the compiler makes all the products first, and runs out of registers. */
        __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
        return sum;
    }
#endif
    return multiply_add(scalar, factor, sum);
}

INLINE floats spread_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (floats)(word + (words){0});
}

/* One chunk of one panel, for the rows from some one on. */
typedef struct {
    const float *scalars, *weights, *scales, *offsets;
    const piece_summary *summaries;
    float *totals;
    /* The words of a row of x in a piece, and in a whole chunk. */
    int64_t piece_words, row_words, pieces, row_pieces;
    /* With UNPACKED weights: the codes that are wanted next, and how many bytes to fetch each turn. */
    const char *ahead;
    int64_t ahead_step;
} chunk_product;

#define EACH_SUM(r, v) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < PANEL_VECTORS; v++)

INLINE void add_offsets(const chunk_product *t, const int rows) {
    floats sums[TILE_ROWS][PANEL_VECTORS];
    EACH_SUM(r, v) sums[r][v] = load(t->totals + r * PANEL + v * LANES);
    for (int64_t piece = 0; piece < t->pieces; piece++)
        EACH_SUM(r, v) sums[r][v] = multiply_add(splat(t->summaries[r * t->row_pieces + piece].sum),
                                                 load(t->offsets + piece * PANEL + v * LANES), sums[r][v]);
    EACH_SUM(r, v) store(t->totals + r * PANEL + v * LANES, sums[r][v]);
}

INLINE void tile(const chunk_product *given, const int rows, const int bits, const int arithmetic) {
    const chunk_product t = *given;
    const int factors = bits == UNPACKED ? 1 : 32 / bits / terms_in_factor(arithmetic);
    /* Separate sums, where there are too few to cover a multiplier's latency. */
    const int chains = least(factors, most(8 / (rows * PANEL_VECTORS), 1));
    const float *scalars = t.scalars, *weights = t.weights;
    const char *ahead = t.ahead;
    for (int64_t piece = 0; piece < t.pieces; piece++) {
        const piece_summary *summary = t.summaries + piece;
        floats sums[4][TILE_ROWS][PANEL_VECTORS];
        UNROLL for (int c = 0; c < chains; c++) EACH_SUM(r, v)
            sums[c][r][v] = arithmetic == QUADS && !c ? spread_word(&summary[r * t.row_pieces].start) : splat(0);
        const float *end = scalars + t.piece_words;
        do {
            if (bits == UNPACKED && rows > FEW_ROWS / 2) {
                __builtin_prefetch(ahead, 0, 2);
                ahead += t.ahead_step;
            } else {
                UNROLL for (int at = 0; at < ROW_BYTES; at += 64) prefetch(weights, FETCH_AHEAD + at);
            }
            UNROLL for (int k = 0; k < factors; k++) {
                floats factor[PANEL_VECTORS];
                UNROLL for (int v = 0; v < PANEL_VECTORS; v++)
                    factor[v] = factor_at((words)load(weights + v * LANES), k, bits, arithmetic);
                EACH_SUM(r, v) {
                    floats *sum = &sums[k % chains][r][v];
                    *sum = add_products(spread_word(scalars + r * t.row_words + k), factor[v], *sum, arithmetic);
                }
            }
            weights += PANEL;
        } while ((scalars += factors) < end);
        floats scales[PANEL_VECTORS];
        float *totals = t.totals;
        /* Else the compiler keeps copies of the totals, for which there are no registers. */
        __asm__ volatile("" : "+r"(totals), "+r"(scalars), "+r"(weights), "+r"(ahead));
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) scales[v] = load(t.scales + piece * PANEL + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            const float step = summary[r * t.row_pieces].step;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                floats sum = sums[0][r][v];
                UNROLL for (int c = 1; c < chains; c++)
                    sum = arithmetic == QUADS ? (floats)((words)sum + (words)sums[c][r][v]) : sum + sums[c][r][v];
                if (arithmetic == QUADS) sum = __builtin_convertvector((ints)sum, floats) * step;
                float *total = totals + r * PANEL + v * LANES;
                store(total, multiply_add(sum, scales[v], load(total)));
            }
        }
    }
    if (t.offsets) add_offsets(&t, rows);
}

INLINE void unpack(float *to, const float *codes, int64_t count, const int bits, const int arithmetic) {
    const int factors = 32 / bits / terms_in_factor(arithmetic);
    for (int64_t word = 0; word < count; word++, to += factors * PANEL, codes += PANEL)
        UNROLL for (int v = 0; v < PANEL; v += LANES) {
            const words each = (words)load(codes + v);
            UNROLL for (int k = 0; k < factors; k++) store(to + k * PANEL + v, factor_at(each, k, bits, arithmetic));
        }
}

/* A function for each shape, so that each has all the registers to itself. Codes of 8 bits are
 * QUADS as they lie, and are too slow to pair up for few rows. */
#define FOR_FEW(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#define WITH(X, kind) FOR_FEW(X, 4, kind) FOR_FEW(X, UNPACKED, kind) X(5, UNPACKED, kind) X(6, UNPACKED, kind)
#if defined(__AVX512F__)
#define EACH_TILE(X) FOR_FEW(X, 8, FLOATS) WITH(X, FLOATS) WITH(X, PAIRS) WITH(X, QUADS)
#elif defined(__AVX2__)
#define EACH_TILE(X) FOR_FEW(X, 8, FLOATS) WITH(X, FLOATS) WITH(X, QUADS)
#else
#define EACH_TILE(X) FOR_FEW(X, 8, FLOATS) WITH(X, FLOATS)
#endif
#define DEFINE(rows, bits, kind) \
    static void tile_##kind##_##bits##_##rows(const chunk_product *t) { tile(t, rows, bits, kind); }
#define LIST(rows, bits, kind) [kind][bits / 4][rows - 1] = tile_##kind##_##bits##_##rows,

EACH_TILE(DEFINE)
static void (*const tiles[QUADS + 1][3][TILE_ROWS])(const chunk_product *) = {EACH_TILE(LIST)};

static void unpack_chunk(const quantized_plan *p, float *to, const float *codes, int64_t count) {
    if (p->arithmetic == QUADS) unpack(to, codes, count, 4, QUADS);
    else if (p->arithmetic == PAIRS && p->bits == 4) unpack(to, codes, count, 4, PAIRS);
    else if (p->arithmetic == PAIRS) unpack(to, codes, count, 8, PAIRS);
    else if (p->bits == 4) unpack(to, codes, count, 4, FLOATS);
    else unpack(to, codes, count, 8, FLOATS);
}

/* One group's values for a panel, as floats. Those of the next panel are fetched. */
INLINE void read_panel(float *to, const void *base, strided_operand x, int64_t column, int64_t columns,
                       int64_t group) {
    const int64_t at = column * x.across + group * x.along;
    if (x.type <= BFLOAT16 && x.across <= 2) {
        const int64_t size = x.type == FLOAT32 ? 4 : 2, length = PANEL * x.across * size;
        for (int64_t line = 0; line < length; line += 64) prefetch(base, at * size + length + line);
    }
    if (x.across == 2) { /* as scales that alternate with their offsets are */
        _Alignas(64) float both[2 * PANEL];
        gather_floats(both, base, x.type, at, 1, 2 * columns - 1);
        copy_every(to, both, 2, columns);
    } else {
        gather_floats(to, base, x.type, at, x.across, columns);
    }
    fill_floats(to + columns, 0, PANEL - columns);
}

/* A weight is then scale · number + offset. */
static void read_scales(const quantized_plan *p, float *scales, float *offsets, int64_t column,
                        int64_t columns, int64_t group) {
    read_panel(scales, p->scales, p->operands[SCALES], column, columns, group);
    if (!has_offsets(p)) return;
    const float middle = p->operands[WEIGHT].type == UINT8 ? 1 << (p->bits - 1) : 0;
    if (p->shift == NO_SHIFT) fill_floats(offsets, 0, PANEL);
    else read_panel(offsets, p->shifts, p->operands[SHIFTS], column, columns, group);
    for (int v = 0; v < PANEL; v += LANES) {
        const floats scale = load(scales + v), shift = load(offsets + v);
        store(offsets + v, p->shift == OFFSETS ? middle * scale + shift : (middle - shift) * scale);
    }
}

static void multiply_chunk(const quantized_plan *p, chunk_product t, int64_t rows, int64_t count,
                           float *unpacked_weights) {
    int64_t bits = p->arithmetic == QUADS && p->bits == 8 ? UNPACKED : p->bits;
    const int64_t turns = ceil_div(rows, TILE_ROWS) * t.pieces * t.piece_words;
    t.ahead = (const char *)(t.weights + count * PANEL);
    t.ahead_step = p->is_packed ? ceil_div(count * ROW_BYTES, turns) : 0;
    if (bits != UNPACKED && (rows > FEW_ROWS || !tiles[p->arithmetic][bits / 4][0])) {
        unpack_chunk(p, unpacked_weights, t.weights, count);
        t.weights = unpacked_weights, bits = UNPACKED;
    }
    FOR_TILES(height, rows) {
        tiles[p->arithmetic][bits / 4][height - 1](&t);
        t.scalars += height * t.row_words, t.summaries += height * t.row_pieces;
        t.totals += height * PANEL, t.ahead += t.pieces * t.piece_words * t.ahead_step;
    }
}

INLINE void store_rows(const quantized_plan *p, const float *totals, int64_t at, int64_t rows,
                       int64_t columns, const int type) {
    for (int64_t r = 0; r < rows; r++, totals += PANEL, at += p->columns)
        FOR_VECTORS(i, n, columns, store_data(type, p->out, at + i, load(totals + i), n));
}

static void multiply_panel(const quantized_plan *p, int64_t panel, int64_t row, int64_t rows, workspace *w) {
    float *totals = w->totals, *scales = w->scales, *offsets = w->offsets, *loose = w->codes;
    const int64_t column = panel * PANEL, columns = least(PANEL, p->columns - column);
    const int64_t pieces = p->terms / p->piece, piece_codes = p->piece * p->bits / 32;
    chunk_product t = {.scales = scales, .offsets = has_offsets(p) ? offsets : NULL, .totals = totals,
                       .piece_words = p->piece / terms_in_factor(p->arithmetic), .row_pieces = p->chunk_pieces};
    t.row_words = t.row_pieces * t.piece_words;
    if (p->has_bias) read_panel(totals, p->bias, p->operands[BIAS], column, columns, 0);
    else fill_floats(totals, 0, PANEL);
    for (int64_t r = 1; r < rows; r++) memcpy(totals + r * PANEL, totals, ROW_BYTES);

    for (int64_t first = 0, at = row; first < pieces; first += t.pieces, at += p->rows) {
        t.pieces = least(p->chunk_pieces, pieces - first);
        t.scalars = (const float *)p->staged + at * t.row_words;
        t.summaries = (const piece_summary *)(p->staged + p->summaries_at) + at * t.row_pieces;
        t.weights = p->is_packed ? (const float *)p->weight + (panel * pieces + first) * piece_codes * PANEL : loose;
        if (!p->is_packed) pack_codes(p, loose, column, first * piece_codes, t.pieces * piece_codes);
        for (int64_t k = 0; k < t.pieces; k++)
            read_scales(p, scales + k * PANEL, offsets + k * PANEL, column, columns, (first + k) / p->group_pieces);
        multiply_chunk(p, t, rows, t.pieces * piece_codes, w->unpacked);
    }
    const int64_t at = row * p->columns + column, type = p->operands[X].type;
    if (type == BFLOAT16) store_rows(p, totals, at, rows, columns, BFLOAT16);
    else if (type == FLOAT16) store_rows(p, totals, at, rows, columns, FLOAT16);
    else store_rows(p, totals, at, rows, columns, FLOAT32);
}

/* A task is `panel_block` panels of `row_block` rows. */
KERNEL(quantized_matmul, quantized_plan) {
    const int64_t panels = ceil_div(p->columns, PANEL), down = ceil_div(p->rows, p->row_block);
    const int64_t row = task % down * p->row_block, first = task / down * p->panel_block;
    workspace *own = (workspace *)(p->staged + p->workspaces_at) + thread;
    for (int64_t panel = first; panel < least(first + p->panel_block, panels); panel++)
        multiply_panel(p, panel, row, least(p->row_block, p->rows - row), own);
}
