/* Pooling of contiguous arrays whose channels come last, a channel in each lane.
 *
 * For the forward kernels a task is `chunk` rows of output pixels, and `scales` is as in pooling.c. */
#include "pooling.h"

PLAN(pixel_pool_plan, const void *x; void *out; const real *scales;
     int64_t type, rows, chunk, channels, sample_stride; window_axis depth, height, width;);

INLINE void pool(int type, const pixel_pool_plan *p, int64_t task, floats (*combine)(floats, floats),
                 real identity) {
    const int64_t depths = p->depth.outputs, heights = p->height.outputs, widths = p->width.outputs;
    FOR_SHARE(row, p->chunk, p->rows) {
        const int64_t od = row / heights % depths, oh = row % heights;
        const void *x = element_at(type, p->x, row / heights / depths * p->sample_stride);
        const taps d = real_taps(p->depth, od), h = real_taps(p->height, oh);
        for (int64_t ow = 0; ow < widths; ow++) {
            const taps w = real_taps(p->width, ow);
            if (cancelled_before(count_of(d, h, w))) return;
            const real scale =
                combine == plus ? p->scales[od] * p->scales[depths + oh] * p->scales[depths + heights + ow] : 1;
            combine_taps(type, element_at(type, p->out, (row * widths + ow) * p->channels), type, x,
                         p->channels, d, h, w, combine, identity, scale);
        }
    }
}

KERNEL(max_pool_pixels, pixel_pool_plan) { WITH_TYPE(type, p->type, pool(type, p, task, maximum, -INFINITY)) }
KERNEL(avg_pool_pixels, pixel_pool_plan) { WITH_TYPE(type, p->type, pool(type, p, task, plus, 0)) }

/* Adds each element of `y` at the first largest tap of its window, or the first NaN.
 * A task is `strip` channels of one sample. */
PLAN(pixel_scatter_plan, const real *x, *y; real *out;
     int64_t strip, channels, sample_stride; window_axis depth, height, width;);

INLINE void add_at_winners(real *out, const real *x, const real *y, taps d, taps h, taps w, int64_t n,
                           int vectors) {
    floats best[GANG], given[GANG];
    ints found[GANG] = {0}, tap = {0};
    FOR_GANG(v, vectors) best[v] = splat(-INFINITY), given[v] = load_member(y, n, v);
    FOR_TAPS(at, d, h, w) {
        FOR_GANG(v, vectors) {
            const floats value = load_member(x + at, n, v);
            const ints wins = beats(value, best[v]);
            best[v] = choose(wins, value, best[v]), found[v] = chosen(wins, tap, found[v]);
        }
        tap += 1;
    }
    tap = (ints){0};
    FOR_TAPS(at, d, h, w) {
        FOR_GANG(v, vectors) {
            const floats taken = (floats)((found[v] == tap) & (ints)given[v]);
            store_member(out + at, load_member(out + at, n, v) + taken, n, v);
        }
        tap += 1;
    }
}

KERNEL(max_pool_scatter_pixels, pixel_scatter_plan) {
    const int64_t channels = p->channels, strips = ceil_div(channels, p->strip), sample = task / strips;
    const int64_t first = task % strips * p->strip, count = least(p->strip, channels - first);
    const int64_t rows = p->depth.outputs * p->height.outputs;
    const real *x = p->x + sample * p->sample_stride + first;
    const real *y = p->y + sample * rows * p->width.outputs * channels + first;
    real *out = p->out + sample * p->sample_stride + first;
    int64_t cleared = 0;
    for (int64_t row = 0; row < rows; row++) {
        const taps d = real_taps(p->depth, row / p->height.outputs);
        const taps h = real_taps(p->height, row % p->height.outputs);
        /* Cleared only as far as each window reaches, so that it is still in the cache. */
        const int64_t reach = d.start + (d.count - 1) * d.step + h.start + (h.count - 1) * h.step;
        for (int64_t ow = 0; ow < p->width.outputs; ow++, y += channels) {
            const taps w = real_taps(p->width, ow);
            if (d.count <= 0 || h.count <= 0 || w.count <= 0) continue;
            if (cancelled_before(count_of(d, h, w))) return;
            for (; cleared <= reach + w.start + (w.count - 1) * w.step; cleared += channels)
                fill_floats(out + cleared, 0, count);
            FOR_GANGS(c, n, vectors, count, add_at_winners(out + c, x + c, y + c, d, h, w, n, vectors));
        }
    }
    for (; cleared < p->sample_stride; cleared += channels) fill_floats(out + cleared, 0, count);
}
