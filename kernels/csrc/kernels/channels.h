/* Moves between planes of channels and pixels that hold a channel in each lane. */
#pragma once
#include "vector.h"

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
