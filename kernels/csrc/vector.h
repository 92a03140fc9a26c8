/* Vectors of reals. Kernels are written once over these; only this file, halves.h and
 * vector_math.h know the CPU. */
#pragma once
#include <math.h>
#include <string.h>

#include "kernel.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES BY_PRECISION(16, 8)
#define REGISTERS 32
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES BY_PRECISION(8, 4)
#define REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES BY_PRECISION(4, 2)
#define REGISTERS 32
#else
#define LANES BY_PRECISION(4, 2)
#define REGISTERS 16
#endif

#if LANES == 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#elif LANES == 8
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#elif LANES == 4
#define EVEN_LANES 0, 2, 4, 6
#else
#define EVEN_LANES 0, 2
#endif

/* An x86 intrinsic for reals. */
#define PACKED(name) BY_PRECISION(name##_ps, name##_pd)
#define SIGN_BIT BY_PRECISION(0x80000000u, 0x8000000000000000u)
#define FRACTION_BITS BY_PRECISION(23, 52)
/* Reals from this on are whole. */
#define ALL_WHOLE BY_PRECISION(0x1p23f, 0x1p52)

typedef real floats __attribute__((vector_size(sizeof(real) * LANES)));
/* Also what a comparison gives: all ones where it holds. */
typedef BY_PRECISION(int32_t, int64_t) ints __attribute__((vector_size(sizeof(floats))));
typedef BY_PRECISION(uint32_t, uint64_t) words __attribute__((vector_size(sizeof(floats))));

INLINE floats splat(real x) { return x - (floats){0}; }
INLINE ints lane_numbers(void) { return (ints){EVEN_LANES} >> 1; }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats load(const real *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(real *to, floats v) { memcpy(to, &v, sizeof v); }

/* The first `count` lanes, from 0 to LANES; the rest are zero and their memory is not touched. */
INLINE floats load_first(const real *from, int64_t count) {
#if defined(__AVX512F__)
    return PACKED(_mm512_maskz_loadu)((1u << count) - 1, from);
#elif defined(__AVX2__)
    if (__builtin_constant_p(count) && count == LANES) return load(from);
    return PACKED(_mm256_maskload)(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    if (count == LANES) return load(from);
    floats v = {0};
    for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
#endif
}

/* Fewer than LANES elements. AVX2's masked store is slower than this on AMD's CPUs. */
INLINE void copy_few(void *to, const void *from, int64_t count, const size_t size) {
    size_t at = 0;
    UNROLL for (int piece = LANES / 2; piece; piece /= 2)
        if (count & piece) memcpy((char *)to + at, (const char *)from + at, piece * size), at += piece * size;
}

INLINE void store_first(real *to, floats v, int64_t count) {
#if defined(__AVX512F__)
    PACKED(_mm512_mask_storeu)(to, (1u << count) - 1, v);
#else
    if (count >= LANES) store(to, v);
    else {
        const floats spilled = v; /* so that `v` itself stays in a register */
        copy_few(to, &spilled, count, sizeof(real));
    }
#endif
}

/* For what is not read again soon, so that whole cache lines need not be fetched first.
 * A task that uses it ends with `finish_stores`. */
INLINE void store_past_cache(real *to, floats v, int64_t count) {
#if defined(__AVX512F__)
    if (count == LANES && (uintptr_t)to % sizeof v == 0) return PACKED(_mm512_stream)(to, v);
#endif
    store_first(to, v, count);
}

INLINE void finish_stores(void) {
#if defined(__AVX512F__)
    _mm_sfence();
#endif
}

/* `load_first` of every `step`th float. */
INLINE floats load_every(const real *from, int64_t step, int64_t count) {
    if (step == 1) return load_first(from, count);
    if (step == 0) return splat(*from);
    if (step == 2) {
        int64_t reach = 2 * count - 1;
        floats low = load_first(from, least(reach, LANES));
        floats high = load_first(from + LANES, most(reach - LANES, 0));
#if defined(__clang__)
        return __builtin_shufflevector(low, high, EVEN_LANES);
#else
        return __builtin_shuffle(low, high, (ints){EVEN_LANES});
#endif
    }
    real gathered[LANES] = {0};
    for (int lane = 0; lane < count; lane++) gathered[lane] = from[lane * step];
    return load(gathered);
}

/* `v` with the lanes from `count` on replaced by `fill`. */
INLINE floats padded(floats v, int64_t count, real fill) {
    return count == LANES ? v : choose(lane_numbers() < (int32_t)count, v, splat(fill));
}

/* Runs the statements for each vector of `length` floats, with `i` its start and `n` its size.
 * They are compiled twice, so that `n` is a constant for all but the last. */
#define FOR_VECTORS(i, n, length, ...)                                   \
    do {                                                                 \
        int64_t i = 0, length_ = (length);                               \
        for (const int64_t n = LANES; i + n <= length_; i += n) { __VA_ARGS__; } \
        if (i < length_) { const int64_t n = length_ - i; __VA_ARGS__; } \
    } while (0)

INLINE void fill_floats(real *to, real value, int64_t count) {
    FOR_VECTORS(i, n, count, store_first(to + i, splat(value), n));
}

INLINE void copy_every(real *to, const real *from, int64_t step, int64_t count) {
    FOR_VECTORS(i, n, count, store_first(to + i, load_every(from + i * step, step, n), n));
}

/* a·b + c, rounded once where the CPU can. */
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
    return PACKED(_mm512_fmadd)(a, b, c);
#elif defined(__AVX2__)
    return PACKED(_mm256_fmadd)(a, b, c);
#elif defined(__aarch64__)
    return BY_PRECISION(vfmaq_f32, vfmaq_f64)(c, a, b);
#else
    return a * b + c;
#endif
}

#if defined(__AVX512F__)
/* c plus the products of each lane's two bfloat16s, or of its four bytes, which are unsigned in `a`.
 * detect.c says whether the CPU has these. */
INLINE floats add_pair_products(floats a, floats b, floats c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

INLINE floats add_quad_products(floats a, floats b, floats c) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
#endif

/* a > b ? a : b, and a < b ? a : b. So a NaN in `b` comes through, and one in `a` does not. */
#if defined(__AVX512F__)
INLINE floats above(floats a, floats b) { return PACKED(_mm512_max)(a, b); }
INLINE floats below(floats a, floats b) { return PACKED(_mm512_min)(a, b); }
#elif defined(__AVX2__)
INLINE floats above(floats a, floats b) { return PACKED(_mm256_max)(a, b); }
INLINE floats below(floats a, floats b) { return PACKED(_mm256_min)(a, b); }
#else
INLINE floats above(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats below(floats a, floats b) { return choose(a < b, a, b); }
#endif

/* NaN if either is. */
INLINE floats maximum(floats a, floats b) { return choose(a != a, a, above(a, b)); }
INLINE floats minimum(floats a, floats b) { return choose(a != a, a, below(a, b)); }
INLINE floats plus(floats a, floats b) { return a + b; }

INLINE floats magnitude(floats x) { return (floats)((words)x & ~SIGN_BIT); }

/* Ties go to even. A sum that lands past ALL_WHOLE does the rounding. */
INLINE floats nearest_whole(floats x) {
    floats size = magnitude(x), whole = choose(size < ALL_WHOLE, size + ALL_WHOLE - ALL_WHOLE, size);
    return (floats)((words)whole | ((words)x & SIGN_BIT));
}

INLINE floats square_root(floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = LIBRARY(sqrt)(x[lane]);
    return x;
}

/* Lane i of the result is lane `from[i]` of `v`. */
INLINE floats shuffled(floats v, ints from) {
#if defined(__clang__)
    floats result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = v[from[lane]];
    return result;
#else
    return __builtin_shuffle(v, from);
#endif
}

/* All lanes combined into one, pairwise. */
INLINE real fold_lanes(floats v, floats (*combine)(floats, floats)) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        v = combine(v, shuffled(v, lane_numbers() ^ distance));
    return v[0];
}

INLINE void transpose_square(floats v[LANES]) {
    floats next[LANES];
#if defined(__AVX2__) && !defined(__AVX512F__)
    /* Shuffles that cross the middle of a vector are slow, so only the last round has them. */
    UNROLL for (int i = 0; i < LANES; i += 2) {
        next[i] = PACKED(_mm256_unpacklo)(v[i], v[i + 1]);
        next[i + 1] = PACKED(_mm256_unpackhi)(v[i], v[i + 1]);
    }
#if !defined(DOUBLE_PRECISION)
    UNROLL for (int i = 0; i < LANES; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        v[i] = _mm256_shuffle_ps(next[first], next[first + 2], 0x44);
        v[i + 1] = _mm256_shuffle_ps(next[first], next[first + 2], 0xee);
    }
    UNROLL for (int i = 0; i < LANES; i++) next[i] = v[i];
#endif
    UNROLL for (int i = 0; i < LANES / 2; i++) {
        v[i] = PACKED(_mm256_permute2f128)(next[i], next[LANES / 2 + i], 0x20);
        v[LANES / 2 + i] = PACKED(_mm256_permute2f128)(next[i], next[LANES / 2 + i], 0x31);
    }
#elif defined(__clang__)
    for (int i = 0; i < LANES; i++)
        for (int lane = 0; lane < LANES; lane++) next[i][lane] = v[lane][i];
    memcpy(v, next, sizeof next);
#else
    /* Each round moves one bit of the lane's number into the vector's. */
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[i] = __builtin_shuffle(v[2 * i], v[2 * i + 1], (ints){EVEN_LANES});
            next[LANES / 2 + i] = __builtin_shuffle(v[2 * i], v[2 * i + 1], (ints){EVEN_LANES} + 1);
        }
        UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
#endif
}

/* Transposes up to LANES rows of up to LANES floats. Each row written is `width` floats, of which
 * those from `rows` on are zero. */
INLINE void transpose_block(real *to, int64_t to_pitch, int64_t width, const real *from,
                            int64_t from_pitch, int64_t rows, int64_t columns) {
    floats v[LANES];
    UNROLL for (int r = 0; r < LANES; r++)
        v[r] = r < rows ? load_first(from + r * from_pitch, columns) : splat(0);
    transpose_square(v);
    UNROLL for (int c = 0; c < LANES; c++)
        if (c < columns) store_first(to + c * to_pitch, v[c], width);
}

#if !defined(DOUBLE_PRECISION)
#include "halves.h"
#endif
