/* Pooling of contiguous float32 arrays whose channels come last, a channel in each lane.
 *
 * For the forward kernels a task is `chunk` rows of output pixels, and `scales` is as in pooling.c. */
#include "vector.h"
#include "window.h"

typedef struct {
    int64_t start, count, step;
} taps;

/* The taps of output `o` that lie in the input, as offsets in floats. */
INLINE taps real_taps(window_axis axis, int64_t o) {
    int64_t start = o * axis.step - axis.pad;
    range real = inside(start, axis.gap, axis.taps, axis.inputs);
    return (taps){(start + real.begin * axis.gap) * axis.input_stride, real.end - real.begin,
                  axis.gap * axis.input_stride};
}

#define FOR_TAPS(at, d, h, w)                                                       \
    for (int64_t i_ = 0; i_ < d.count; i_++)                                        \
        for (int64_t j_ = 0; j_ < h.count; j_++)                                    \
            for (int64_t k_ = 0, at = d.start + i_ * d.step + h.start + j_ * h.step + w.start; \
                 k_ < w.count; k_++, at += w.step)

PLAN(pixel_pool_plan, const float *x; float *out; const float *scales;
     int64_t rows, chunk, channels, sample_stride; window_axis depth, height, width;);

INLINE void pool(const pixel_pool_plan *p, int64_t task, floats (*combine)(floats, floats), float identity) {
    const int64_t depths = p->depth.outputs, heights = p->height.outputs, widths = p->width.outputs;
    FOR_SHARE(row, p->chunk, p->rows) {
        const int64_t od = row / heights % depths, oh = row % heights;
        const float *x = p->x + row / heights / depths * p->sample_stride;
        const taps d = real_taps(p->depth, od), h = real_taps(p->height, oh);
        for (int64_t ow = 0; ow < widths; ow++) {
            const taps w = real_taps(p->width, ow);
            float *out = p->out + (row * widths + ow) * p->channels;
            FOR_VECTORS(c, n, p->channels, {
                floats result = splat(identity);
                FOR_TAPS(at, d, h, w) result = combine(result, load_first(x + at + c, n));
                if (combine == plus)
                    result *= p->scales[od] * p->scales[depths + oh] * p->scales[depths + heights + ow];
                store_first(out + c, result, n);
            });
        }
    }
}

KERNEL(max_pool_pixels, pixel_pool_plan) { pool(p, task, maximum, -INFINITY); }
KERNEL(avg_pool_pixels, pixel_pool_plan) { pool(p, task, plus, 0); }

/* Adds each element of `y` at the first largest tap of its window, or the first NaN.
 * A task is `strip` channels of one sample. */
PLAN(pixel_scatter_plan, const float *x, *y; float *out;
     int64_t strip, channels, sample_stride; window_axis depth, height, width;);

KERNEL(max_pool_scatter_pixels, pixel_scatter_plan) {
    const int64_t channels = p->channels, strips = ceil_div(channels, p->strip), sample = task / strips;
    const int64_t first = task % strips * p->strip, count = least(p->strip, channels - first);
    const int64_t rows = p->depth.outputs * p->height.outputs;
    const float *x = p->x + sample * p->sample_stride + first;
    const float *y = p->y + sample * rows * p->width.outputs * channels + first;
    float *out = p->out + sample * p->sample_stride + first;
    int64_t cleared = 0;
    for (int64_t row = 0; row < rows; row++) {
        const taps d = real_taps(p->depth, row / p->height.outputs);
        const taps h = real_taps(p->height, row % p->height.outputs);
        /* Cleared only as far as this row reaches, so that it is still in the cache. */
        const int64_t reach = d.start + (d.count - 1) * d.step + h.start + (h.count - 1) * h.step;
        if (d.count > 0 && h.count > 0)
            for (; cleared < reach + p->width.inputs * channels; cleared += channels)
                fill_floats(out + cleared, 0, count);
        for (int64_t ow = 0; ow < p->width.outputs; ow++, y += channels) {
            const taps w = real_taps(p->width, ow);
            FOR_VECTORS(c, n, count, {
                floats top = splat(-INFINITY), left = load_first(y + c, n);
                FOR_TAPS(at, d, h, w) top = maximum(top, load_first(x + at + c, n));
                FOR_TAPS(at, d, h, w) {
                    floats v = load_first(x + at + c, n);
                    floats kept = choose(v < top, left, choose(v == v, choose(top == top, splat(0), left), splat(0)));
                    floats taken = (floats)((ints)left ^ (ints)kept);
                    store_first(out + at + c, load_first(out + at + c, n) + taken, n);
                    left = kept;
                }
            });
        }
    }
    for (; cleared < p->sample_stride; cleared += channels) fill_floats(out + cleared, 0, count);
}
