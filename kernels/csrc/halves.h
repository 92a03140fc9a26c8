/* Vectors of 16-bit floats, and their conversions to and from float32. */
#pragma once
#include "vector.h"

typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* As `load_first` and `store_first`. */
INLINE halves load_halves(const uint16_t *from, int64_t count) {
#if defined(__AVX512F__)
    return (halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
    halves whole, part = {0};
    if (count == LANES) return memcpy(&whole, from, sizeof whole), whole;
#if defined(__AVX2__)
    const halves lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    part = (halves)_mm_maskload_epi32((const int *)from, (__m128i)(lanes < (uint16_t)(count & ~1)));
    if (count & 1) part |= (halves)(lanes == (uint16_t)(count - 1)) & from[count - 1];
#else
    copy_few(&part, from, count, 2);
#endif
    return part;
#endif
}

INLINE void store_halves(uint16_t *to, halves h, int64_t count) {
#if defined(__AVX512F__)
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)h);
#else
    if (count == LANES) memcpy(to, &h, sizeof h);
    else {
        const halves spilled = h;
        copy_few(to, &spilled, count, 2);
    }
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
INLINE floats from_bfloat16(halves h) {
#if defined(__AVX2__)
    return (floats)((words)_mm256_cvtepu16_epi32((__m128i)h) << 16);
#endif
    return (floats)(__builtin_convertvector(h, words) << 16);
}

INLINE halves to_bfloat16(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    words kept = (words)choose(x != x, (floats)(bits | 0x400000), (floats)rounded) >> 16;
#if defined(__AVX2__)
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)kept), _mm256_extracti128_si256((__m256i)kept, 1));
#endif
    return __builtin_convertvector(kept, halves);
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
