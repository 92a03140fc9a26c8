/* Loops over strided operands of any `element_type`, a block of reals at a time.
 * In single precision no operand is FLOAT64, and in double precision none is a 16-bit float. */
#pragma once
#include "vector.h"

#define NEST_RANK 8
#define NEST_OPERANDS 6
enum element_type { FLOAT32, FLOAT16, BFLOAT16, INT32, INT8, UINT8, UINT16, BOOL, FLOAT64 };
#define REAL BY_PRECISION(FLOAT32, FLOAT64)

/* Nested loops, the innermost first, with each operand's stride in each. */
typedef struct {
    int64_t rank, size, extents[NEST_RANK], strides[NEST_RANK][NEST_OPERANDS], types[NEST_OPERANDS];
} nest;

/* The longest span: short enough for its buffers to stay in the first-level cache. */
#define BLOCK 1024
#define BUFFER(name) _Alignas(64) real name[BLOCK]

/* A run of a nest's innermost loop, and where it starts in each operand. */
typedef struct {
    int64_t length, left, at[NEST_OPERANDS], index[NEST_RANK];
} span;

INLINE void measure_span(const nest *loops, span *s, int64_t longest) {
    s->length = least(least(loops->extents[0] - s->index[0], s->left), longest);
}

/* The first span of the `count` elements from `begin` on. */
INLINE span first_span(const nest *loops, int64_t begin, int64_t count, int64_t longest) {
    span s = {.left = least(count, loops->size - begin)};
    for (int loop = 0; begin && loop < loops->rank; begin /= loops->extents[loop++]) {
        s.index[loop] = begin % loops->extents[loop];
        for (int k = 0; k < NEST_OPERANDS; k++) s.at[k] += s.index[loop] * loops->strides[loop][k];
    }
    measure_span(loops, &s, longest);
    return s;
}

INLINE void next_span(const nest *loops, span *s, int64_t longest) {
    s->left -= s->length;
    for (int64_t loop = 0, step = s->length; s->left; loop++, step = 1) {
        int wraps = s->index[loop] + step == loops->extents[loop];
        if (wraps) step = -s->index[loop];
        s->index[loop] += step;
        UNROLL for (int k = 0; k < NEST_OPERANDS; k++) s->at[k] += step * loops->strides[loop][k];
        if (!wraps) break;
    }
    measure_span(loops, s, longest);
}

#define FOR_SPANS(s, loops, begin, count, longest)               \
    for (span s = first_span(loops, begin, count, longest); s.length; next_span(loops, &s, longest))

#define gather_floats BY_PRECISION(gather_floats, gather_doubles)
#define scatter_floats BY_PRECISION(scatter_floats, scatter_doubles)

/* Reads `count` elements, `stride` apart from `at` on, as reals. It may fill out the last vector. */
void gather_floats(real *to, const void *base, int64_t type, int64_t at, int64_t stride, int64_t count);
/* The reverse, for up to BLOCK reals. Integers saturate and round to even, and NaN gives 0.
 * Doubles go only to FLOAT64, or to BOOL. */
void scatter_floats(const real *from, void *base, int64_t type, int64_t at, int64_t stride,
                    int64_t count);

/* The vector from element `i` on, of reals or 16-bit floats. `type` should be a constant. */
INLINE floats load_data(int type, const void *from, int64_t i, int64_t n) {
#if !defined(DOUBLE_PRECISION)
    if (type != REAL) {
        halves h = load_halves((const uint16_t *)from + i, n);
        return type == FLOAT16 ? from_float16(h) : from_bfloat16(h);
    }
#endif
    return load_first((const real *)from + i, n);
}

INLINE void store_data(int type, void *to, int64_t i, floats v, int64_t n) {
#if !defined(DOUBLE_PRECISION)
    if (type != REAL)
        return store_halves((uint16_t *)to + i, type == FLOAT16 ? to_float16(v) : to_bfloat16(v), n);
#endif
    store_first((real *)to + i, v, n);
}

INLINE int is_plain(const nest *loops, int operand) {
    return loops->types[operand] == REAL && loops->strides[0][operand] == 1;
}

/* An operand's floats in a span: in place if they lie side by side, else in `buffer`. */
INLINE const real *fetch(const nest *loops, const span *s, int operand, const void *base,
                          real *buffer) {
    if (is_plain(loops, operand)) return (const real *)base + s->at[operand];
    gather_floats(buffer, base, loops->types[operand], s->at[operand], loops->strides[0][operand],
                  s->length);
    return buffer;
}

/* As `fetch`, but a broadcast operand is one vector. Its vector i is `load(floats + (i & mask))`. */
typedef struct {
    const real *floats;
    int64_t mask;
} operand;

INLINE operand fetch_operand(const nest *loops, const span *s, int k, const void *base,
                             real *buffer) {
    if (loops->strides[0][k]) return (operand){fetch(loops, s, k, base, buffer), -1};
    if (loops->types[k] == REAL) store(buffer, splat(((const real *)base)[s->at[k]]));
    else gather_floats(buffer, base, loops->types[k], s->at[k], 0, LANES);
    return (operand){buffer, 0};
}

INLINE floats load_operand(operand x, int64_t i, int64_t n) {
    return load_first(x.floats + (i & x.mask), n);
}

/* Where to write an output's floats. Follow with `put`, which moves them if need be. */
INLINE real *place(const nest *loops, const span *s, int operand, void *base, real *buffer) {
    return is_plain(loops, operand) ? (real *)base + s->at[operand] : buffer;
}

INLINE void put(const nest *loops, const span *s, int operand, void *base, const real *buffer) {
    if (!is_plain(loops, operand))
        scatter_floats(buffer, base, loops->types[operand], s->at[operand],
                       loops->strides[0][operand], s->length);
}

/* A floating-point operand's base, moved to where a span of an outer nest starts. */
INLINE void *moved(const nest *outer, const span *s, int operand, const void *base) {
    return (char *)base + s->at[operand] * (outer->types[operand] == REAL ? (int)sizeof(real) : 2);
}
