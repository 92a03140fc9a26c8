/* Packs an operand of any strides and type into the panels of tile.h. */
#include "tile.h"

/* Rows of a large matrix lie too far apart for the CPU to foresee them. */
#define TERMS_AHEAD 12

/* `count` bytes or 16-bit floats, each at the low end of a word. */
INLINE words narrow_elements(const void *base, const int size, int64_t at, int64_t step, int64_t count) {
    uint32_t elements[LANES] = {0};
    const uint8_t *restrict bytes = (const uint8_t *)base + at;
    const uint16_t *restrict shorts = (const uint16_t *)base + at;
#if defined(__AVX512F__)
    if (step == 1 && size == 1)
        return (words)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << count) - 1, bytes));
    if (step == 1) return (words)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, shorts));
#elif defined(__AVX2__)
    if (step == 1 && size == 1 && count == LANES)
        return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes));
#endif
    if (step == 1 && count == LANES)
        for (int i = 0; i < LANES; i++) elements[i] = size == 1 ? bytes[i] : shorts[i];
    else for (int i = 0; i < count; i++) elements[i] = size == 1 ? bytes[i * step] : shorts[i * step];
    return (words)load((const float *)elements);
}

/* How the words are made: as they lie, by widening narrower elements, or by joining elements. */
enum making { COPIED, WIDENED, JOINED };

INLINE int64_t item_bytes(const unpacked *x) { return x->type == FLOAT32 ? 4 : x->type == INT8 ? 1 : 2; }

INLINE int64_t joined_items(const unpacked *x) { return x->arithmetic == QUADS ? 4 : 2; }

typedef int16_t int16s __attribute__((vector_size(sizeof(words))));

/* Words of two int8s, each widened to 16 bits. */
INLINE floats load_shorts(const unpacked *x, int64_t at, int64_t step, int64_t count) {
    if (x->gap == 1 && step == 2 && count == LANES) {
        int8_t __attribute__((vector_size(2 * LANES))) adjacent;
        memcpy(&adjacent, (const int8_t *)x->base + at, sizeof adjacent);
        return (floats)__builtin_convertvector(adjacent, int16s);
    }
    const words high_bytes = narrow_elements(x->base, 1, at, step, count) << 8 |
                             narrow_elements(x->base, 1, at + x->gap, step, count) << 24;
    return (floats)((int16s)high_bytes >> 8);
}

/* `count` words that start `step` elements apart. */
INLINE floats load_words(const unpacked *x, int64_t at, int64_t step, int64_t count, const int making) {
    if (making == COPIED) return load_every((const float *)x->base + at, step, count);
    if (making == WIDENED && x->type == INT8)
        return __builtin_convertvector((ints)(narrow_elements(x->base, 1, at, step, count) << 24) >> 24,
                                       floats);
    if (making == WIDENED) {
        words bits = narrow_elements(x->base, 2, at, step, count);
        if (x->type == BFLOAT16) return (floats)(bits << 16);
        return from_float16(__builtin_convertvector(bits, halves));
    }
    if (x->arithmetic == SHORTS) return load_shorts(x, at, step, count);
    const uint32_t raised = x->arithmetic == QUADS ? 0x80808080 : 0;
    if (x->gap == 1 && step * item_bytes(x) == 4) {
        words v = {0};
        const char *whole = (const char *)x->base + at * item_bytes(x);
        if (count == LANES) memcpy(&v, whole, sizeof v);
        else memcpy(&v, whole, 4 * count);
        return (floats)(v ^ raised);
    }
    if (x->arithmetic != QUADS)
        return (floats)(narrow_elements(x->base, 2, at, step, count) |
                        narrow_elements(x->base, 2, at + x->gap, step, count) << 16);
    words quads = {0};
    UNROLL for (int i = 0; i < 4; i++)
        quads |= narrow_elements(x->base, 1, at + i * x->gap, step, count) << 8 * i;
    return (floats)(quads ^ raised);
}

/* `run` terms that lie `step` elements apart, for one vector of columns. */
INLINE void pack_square(float *panel, int64_t width, const unpacked *x, int64_t at, int64_t step,
                        int64_t run, int64_t columns, const int making) {
    floats square[LANES];
    UNROLL for (int i = 0; i < LANES; i++)
        square[i] = i < columns ? load_words(x, at + i * x->column_step, step, run, making) : splat(0);
    transpose_square(square);
    UNROLL for (int i = 0; i < LANES; i++)
        if (i < run) store(panel + i * width, square[i]);
}

INLINE void pack(float *panel, int64_t width, const unpacked x, int64_t first, const int64_t *term_at,
                 int64_t terms, int64_t columns, const int making) {
    const int64_t bytes = item_bytes(&x);
    if (x.column_step == 1) {
        for (int64_t k = 0; k < terms; k++, panel += width) {
            const char *later =
                (const char *)x.base + (first + term_at[least(k + TERMS_AHEAD, terms - 1)]) * bytes;
            /* A joined word has an element from each of several rows. */
            for (int64_t row = 0; row < (making == JOINED ? joined_items(&x) : 1); row++)
                for (int64_t at = 0; at < columns * bytes; at += 64) prefetch(later, row * x.gap * bytes + at);
            /* A narrow panel takes too little of each row for the CPU to fetch what follows. */
            if (PANEL <= 16) prefetch(x.base, (first + term_at[k] + 2 * PANEL) * bytes);
            for (int64_t c = 0; c < columns; c += LANES)
                store(panel + c,
                      load_words(&x, first + term_at[k] + c, 1, least(LANES, columns - c), making));
        }
        return;
    }
    /* Terms that lie side by side are read together, and transposed. */
    const int64_t adjacent = making == JOINED && x.gap == 1 ? joined_items(&x) : 1;
    uint8_t runs[MOST_TERMS];
    for (int64_t k = terms - 1, run = 0; k >= 0; k--)
        runs[k] = run = run && term_at[k + 1] == term_at[k] + adjacent ? least(run + 1, LANES) : 1;
    for (int64_t c = 0; c < columns; c += LANES)
        for (int64_t k = 0, n = least(LANES, columns - c); k < terms; k += runs[k] < 3 ? 1 : runs[k]) {
            const int64_t at = first + term_at[k] + c * x.column_step;
            float *to = panel + k * width + c;
            if (runs[k] < 3) store(to, load_words(&x, at, x.column_step, n, making));
            else if (making == COPIED && n == LANES && runs[k] == LANES)
                pack_square(to, width, &x, at, 1, LANES, LANES, COPIED);
            else pack_square(to, width, &x, at, adjacent, runs[k], n, making);
        }
}

void pack_terms(float *panel, int64_t width, const unpacked *from, int64_t first,
                const int64_t *term_at, int64_t terms, int64_t columns) {
    if (from->type == FLOAT32) pack(panel, width, *from, first, term_at, terms, columns, COPIED);
    else if (from->arithmetic >= SPLIT)
        pack(panel, width, *from, first, term_at, terms, columns, JOINED);
    else pack(panel, width, *from, first, term_at, terms, columns, WIDENED);
}

void pack_panel(float *panel, const float *matrix, int64_t terms, int64_t columns, int64_t term_step,
                int64_t column_step) {
    const unpacked from = {matrix, FLOAT32, FLOATS, 0, column_step};
    int64_t term_at[MOST_TERMS];
    for (int64_t k = 0; k < least(terms, MOST_TERMS); k++) term_at[k] = k * term_step;
    for (int64_t k = 0; k < terms; k += MOST_TERMS)
        pack_terms(panel + k * PANEL, PANEL, &from, k * term_step, term_at, least(terms - k, MOST_TERMS),
                   columns);
}
