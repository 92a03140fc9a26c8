/* The geometry that convolution and pooling share. */
#pragma once
#include "kernel.h"

/* One spatial axis. Output o and tap t read input o·step + t·gap - pad. */
typedef struct {
    int64_t inputs, outputs, taps, step, gap, pad, input_stride;
} window_axis;

typedef struct {
    int64_t begin, end;
} range;

/* The k in [0, count) for which start + k·step lies in [0, extent). */
INLINE range inside(int64_t start, int64_t step, int64_t count, int64_t extent) {
    int64_t begin = start < 0 ? ceil_div(-start, step) : 0;
    return (range){begin, start < extent ? least(count, ceil_div(extent - start, step)) : 0};
}
