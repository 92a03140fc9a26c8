/* Where a moved tap lands. */
#pragma once
#include <math.h>

#include "kernels/window.h"

/* The pixel at or before `unmoved + move`, or -2 if neither it nor the next is inside. */
INLINE int64_t pixel_before(int64_t unmoved, double move, int64_t extent, double *fraction) {
    const double whole = floor(move), pixel = unmoved + whole;
    const int near = pixel >= -1 && pixel < extent;
    *fraction = near ? move - whole : 0;
    return near ? (int64_t)pixel : -2;
}
