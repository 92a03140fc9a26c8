/* What the pooling kernels share: a window's real taps, and loops over several vectors at once. */
#pragma once
#include "kernels/element_types.h"
#include "kernels/polling.h"
#include "kernels/window.h"

typedef struct {
    int64_t start, count, step;
} taps;

/* The taps of output `o` that lie in the input, as offsets in elements. */
INLINE taps real_taps(window_axis axis, int64_t o) {
    int64_t start = o * axis.step - axis.pad;
    /* With a constant gap, nothing is divided. */
    range inner = axis.gap == 1 ? inside(start, 1, axis.taps, axis.inputs)
                               : inside(start, axis.gap, axis.taps, axis.inputs);
    return (taps){(start + inner.begin * axis.gap) * axis.input_stride, inner.end - inner.begin,
                  axis.gap * axis.input_stride};
}

#define ONE_TAP ((taps){0, 1, 0})

#define FOR_TAPS(at, d, h, w)                                                       \
    for (int64_t i_ = 0; i_ < d.count; i_++)                                        \
        for (int64_t j_ = 0; j_ < h.count; j_++)                                    \
            for (int64_t k_ = 0, at = d.start + i_ * d.step + h.start + j_ * h.step + w.start; \
                 k_ < w.count; k_++, at += w.step)

INLINE int64_t count_of(taps d, taps h, taps w) { return d.count * h.count * w.count; }

/* Loops over taps are short, so each turn works on a gang of vectors. */
#define GANG 4

/* As FOR_VECTORS, for gangs of `n` floats in a constant number of `vectors`. */
#define FOR_GANGS(i, n, vectors, length, ...)                                                   \
    do {                                                                                        \
        int64_t i = 0, length_ = (length);                                                      \
        for (const int64_t vectors = GANG, n = GANG * LANES; i + n <= length_; i += n) { __VA_ARGS__; } \
        const int64_t n = length_ - i;                                                          \
        if (n > 2 * LANES) { const int64_t vectors = GANG; __VA_ARGS__; }                       \
        else if (n > LANES) { const int64_t vectors = 2; __VA_ARGS__; }                         \
        else if (n > 0) { const int64_t vectors = 1; __VA_ARGS__; }                             \
    } while (0)

#define FOR_GANG(v, vectors) UNROLL for (int v = 0; v < vectors; v++)

/* How many of a gang's `n` floats its vector `v` has. */
INLINE int64_t lanes_of(int64_t n, int v) { return most(0, least(LANES, n - v * LANES)); }
INLINE floats load_member(const real *from, int64_t n, int v) {
    return load_first(from + v * LANES, lanes_of(n, v));
}
INLINE void store_member(real *to, floats value, int64_t n, int v) {
    store_first(to + v * LANES, value, lanes_of(n, v));
}

/* Combines the runs of `length` floats that start at each tap. Sums are multiplied by `scale`. */
INLINE void combine_taps(int out_type, void *out, int x_type, const void *x, int64_t length, taps d, taps h,
                         taps w, floats (*combine)(floats, floats), real identity, real scale) {
    FOR_GANGS(i, n, vectors, length, {
        floats result[GANG];
        FOR_GANG(v, vectors) result[v] = splat(identity);
        FOR_TAPS(at, d, h, w)
            FOR_GANG(v, vectors)
                result[v] = combine(result[v], load_data(x_type, x, at + i + v * LANES, lanes_of(n, v)));
        FOR_GANG(v, vectors)
            store_data(out_type, out, i + v * LANES, combine == plus ? result[v] * scale : result[v], lanes_of(n, v));
    });
}

/* Where `value` takes over from `best`: it is larger, or the first NaN. */
INLINE ints beats(floats value, floats best) { return ~(value <= best) & (best == best); }
INLINE ints chosen(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }
