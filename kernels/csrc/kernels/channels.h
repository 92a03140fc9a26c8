/* Moves between planes of channels and pixels that hold a channel in each lane. */
#pragma once
#include "vector.h"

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

/* `count` pixels of up to LANES planes, `pitch` apart, become a vector each. */
INLINE void planes_to_pixels(float *pixels, const float *planes, int64_t pitch, int64_t channels,
                             int64_t count) {
    FOR_VECTORS(i, n, count,
                transpose_block(pixels + i * LANES, LANES, LANES, planes + i, pitch, channels, n));
}

INLINE void pixels_to_planes(float *planes, const float *pixels, int64_t pitch, int64_t channels,
                             int64_t count) {
    FOR_VECTORS(i, n, count,
                transpose_block(planes + i, pitch, n, pixels + i * LANES, LANES, n, channels));
}
