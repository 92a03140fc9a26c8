/* Vectors of floats. Kernels are written once over these; only this file and
 * vector_math.h know the CPU. */
#pragma once
#include <math.h>
#include <string.h>

#include "kernel.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#define EVEN_LANES 0, 2, 4, 6, 8, 10, 12, 14
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#define EVEN_LANES 0, 2, 4, 6
#else
#define LANES 4
#define REGISTERS 16
#define EVEN_LANES 0, 2, 4, 6
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
/* Also what a comparison gives: all ones where it holds. */
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE ints lane_numbers(void) { return (ints){EVEN_LANES} >> 1; }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats load(const float *from) {
    floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, floats v) { memcpy(to, &v, sizeof v); }

/* The first `count` lanes, from 0 to LANES; the rest are zero and their memory is not touched. */
INLINE floats load_first(const float *from, int64_t count) {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
#else
    if (count == LANES) return load(from);
    floats v = {0};
    for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
#endif
}

INLINE void store_first(float *to, floats v, int64_t count) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
    if (count == LANES) store(to, v);
    else for (int lane = 0; lane < count; lane++) to[lane] = v[lane];
#endif
}

/* For what is not read again soon, so that whole cache lines need not be fetched first.
 * A task that uses it ends with `finish_stores`. */
INLINE void store_past_cache(float *to, floats v, int64_t count) {
#if defined(__AVX512F__)
    if (count == LANES && (uintptr_t)to % sizeof v == 0) return _mm512_stream_ps(to, v);
#endif
    store_first(to, v, count);
}

INLINE void finish_stores(void) {
#if defined(__AVX512F__)
    _mm_sfence();
#endif
}

/* `load_first` of every `step`th float. */
INLINE floats load_every(const float *from, int64_t step, int64_t count) {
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
    float gathered[LANES] = {0};
    for (int lane = 0; lane < count; lane++) gathered[lane] = from[lane * step];
    return load(gathered);
}

/* `v` with the lanes from `count` on replaced by `fill`. */
INLINE floats padded(floats v, int64_t count, float fill) {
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

INLINE void fill_floats(float *to, float value, int64_t count) {
    FOR_VECTORS(i, n, count, store_first(to + i, splat(value), n));
}

INLINE void copy_every(float *to, const float *from, int64_t step, int64_t count) {
    FOR_VECTORS(i, n, count, store_first(to + i, load_every(from + i * step, step, n), n));
}

/* a·b + c, rounded once where the CPU can. */
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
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
INLINE floats above(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats below(floats a, floats b) { return _mm512_min_ps(a, b); }
#elif defined(__AVX2__)
INLINE floats above(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats below(floats a, floats b) { return _mm256_min_ps(a, b); }
#else
INLINE floats above(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats below(floats a, floats b) { return choose(a < b, a, b); }
#endif

/* NaN if either is. */
INLINE floats maximum(floats a, floats b) { return choose(a != a, a, above(a, b)); }
INLINE floats minimum(floats a, floats b) { return choose(a != a, a, below(a, b)); }
INLINE floats plus(floats a, floats b) { return a + b; }

INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffff); }

/* Ties go to even. Floats from 2^23 on are whole, so a sum that lands there does the rounding. */
INLINE floats nearest_whole(floats x) {
    floats size = magnitude(x), whole = choose(size < 0x1p23f, size + 0x1p23f - 0x1p23f, size);
    return (floats)((words)whole | ((words)x & 0x80000000));
}

INLINE floats square_root(floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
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
INLINE float fold_lanes(floats v, floats (*combine)(floats, floats)) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2)
        v = combine(v, shuffled(v, lane_numbers() ^ distance));
    return v[0];
}

INLINE void transpose_square(floats v[LANES]) {
    floats next[LANES];
#if defined(__clang__)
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
INLINE void transpose_block(float *to, int64_t to_pitch, int64_t width, const float *from,
                            int64_t from_pitch, int64_t rows, int64_t columns) {
    floats v[LANES];
    UNROLL for (int r = 0; r < LANES; r++)
        v[r] = r < rows ? load_first(from + r * from_pitch, columns) : splat(0);
    transpose_square(v);
    UNROLL for (int c = 0; c < LANES; c++)
        if (c < columns) store_first(to + c * to_pitch, v[c], width);
}

/* As `load_first` and `store_first`. */
INLINE halves load_halves(const uint16_t *from, int64_t count) {
#if defined(__AVX512F__)
    return (halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
    halves h = {0};
    memcpy(&h, from, 2 * count);
    return h;
#endif
}

INLINE void store_halves(uint16_t *to, halves h, int64_t count) {
#if defined(__AVX512F__)
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)h);
#else
    memcpy(to, &h, 2 * count);
#endif
}

/* The bfloat16 conversions round to nearest, ties to even. GCC makes long work of the plain forms. */
#if defined(__AVX512F__)
INLINE floats from_bfloat16(halves h) { return (floats)((words)_mm512_cvtepu16_epi32((__m256i)h) << 16); }

INLINE halves to_bfloat16(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    __m512i kept = _mm512_mask_or_epi32((__m512i)rounded, _mm512_cmpunord_ps_mask(x, x), (__m512i)bits,
                                        _mm512_set1_epi32(0x400000));
    return (halves)_mm512_cvtepi32_epi16((__m512i)((words)kept >> 16));
}
#else
INLINE floats from_bfloat16(halves h) { return (floats)(__builtin_convertvector(h, words) << 16); }

INLINE halves to_bfloat16(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    words kept = (words)choose(x != x, (floats)(bits | 0x400000), (floats)rounded);
    return __builtin_convertvector(kept >> 16, halves);
}
#endif

#if defined(__AVX512F__)
INLINE floats from_float16(halves h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE halves to_float16(floats x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
INLINE floats from_float16(halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE halves to_float16(floats x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE floats from_float16(halves h) {
    words bits = __builtin_convertvector(h, words);
    /* With the fields in place, one product moves the exponent's bias, subnormals included. */
    floats size = (floats)((bits & 0x7fff) << 13) * 0x1p112f;
    words special = (words)(size >= 65536.0f) & 0x7f800000;
    return (floats)((words)size | special | (bits & 0x8000) << 16);
}

INLINE halves to_float16(floats x) {
    floats size = magnitude(x);
    words bits = (words)size;
    words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    /* Floats near a half are spaced as float16's subnormals are, so this sum does the rounding. */
    words subnormal = (words)(size + 0.5f) - (words)splat(0.5f);
    floats result = choose(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    words special = 0x7c00 | ((words)(x != x) & 0x200);
    result = choose(size < 65536.0f, result, (floats)special);
    return __builtin_convertvector((words)result | ((words)x >> 16 & 0x8000), halves);
}
#endif
