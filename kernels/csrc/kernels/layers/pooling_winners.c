/* Finds the first largest tap of each window, or its first NaN, in contiguous planes with three
 * spatial axes. An axis of no `taps` has adaptive windows. A task is `chunk` rows of the output.
 *
 * The result is the winner's place in its plane, or with an `itemsize` of 4 or 8 the element of
 * `values` there, whose planes are contiguous too. A window of only padding gives zero. */
#include "pooling.h"

PLAN(winners_plan, const real *x; const char *values; char *out;
     int64_t rows, chunk, channels, itemsize, sample_stride, channel_stride; window_axis depth, height, width;);

INLINE taps window_of(window_axis axis, int64_t o) {
    if (axis.taps) return real_taps(axis, o);
    const int64_t first = o * axis.inputs / axis.outputs, end = ceil_div((o + 1) * axis.inputs, axis.outputs);
    return (taps){first * axis.input_stride, end - first, axis.input_stride};
}

INLINE int64_t winner(const real *x, taps d, taps h, taps w) {
    int64_t place = d.start + h.start + w.start;
    real best = -INFINITY;
    FOR_TAPS(at, d, h, w) {
        const real value = x[at];
        if (__builtin_expect(value != value, 0)) return at;
        /* By a mask, since a branch would often be mispredicted. */
        place ^= (place ^ at) & -(int64_t)(value > best);
        best = value > best ? value : best;
    }
    return place;
}

KERNEL(pool_winners, winners_plan) {
    const window_axis depth = p->depth, height = p->height, width = p->width;
    const int64_t itemsize = p->itemsize;
    FOR_SHARE(row, p->chunk, p->rows) {
        const int64_t plane = row / (depth.outputs * height.outputs);
        const taps d = window_of(depth, row / height.outputs % depth.outputs), h = window_of(height, row % height.outputs);
        const real *x = p->x + plane * depth.inputs * height.inputs * width.inputs;
        const int64_t start = plane / p->channels * p->sample_stride + plane % p->channels * p->channel_stride;
        for (int64_t ow = 0, at = row * width.outputs; ow < width.outputs; ow++, at++) {
            const taps w = window_of(width, ow);
            if (cancelled_before(count_of(d, h, w))) return;
            const int found = d.count > 0 && h.count > 0 && w.count > 0;
            const int64_t place = found ? winner(x, d, h, w) : 0;
            if (itemsize == 4) ((uint32_t *)p->out)[at] = found ? ((const uint32_t *)p->values)[start + place] : 0;
            else if (itemsize) ((uint64_t *)p->out)[at] = found ? ((const uint64_t *)p->values)[start + place] : 0;
            else ((int64_t *)p->out)[at] = place;
        }
    }
}
