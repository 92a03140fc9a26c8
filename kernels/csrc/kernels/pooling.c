/* Pooling of contiguous float32 planes with three spatial axes.
 *
 * Each output row first combines its input rows into one padded line of scratch, `line` floats for
 * each thread, and then combines along that. A task is `chunk` rows. Averages are multiplied by
 * `scales`, which has a value for each depth, then each height, then each width of the output. */
#include "vector.h"
#include "window.h"

PLAN(pool_plan, const float *x; float *out, *scratch; const float *scales;
     int64_t rows, chunk, line; window_axis depth, height, width;);

INLINE void pool(const pool_plan *p, int64_t task, int thread, floats (*combine)(floats, floats),
                 float identity, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    float *line = p->scratch + thread * p->line, *middle = line + w.pad;
    fill_floats(line, identity, p->line);
    int64_t first = task * p->chunk, plane = first / (d.outputs * h.outputs);
    int64_t od = first / h.outputs % d.outputs, oh = first % h.outputs;
    FOR_SHARE(row, p->chunk, p->rows) {
        int64_t id = od * d.step - d.pad, ih = oh * h.step - h.pad;
        const float *x = p->x + plane * d.inputs * h.inputs * w.inputs;
        int started = 0;
        for (int64_t td = 0, z = id; td < d.taps; td++, z += d.gap)
            for (int64_t th = 0, y = ih; th < h.taps && z >= 0 && z < d.inputs; th++, y += h.gap) {
                if (y < 0 || y >= h.inputs) continue;
                const float *from = x + (z * h.inputs + y) * w.inputs;
                FOR_VECTORS(i, n, w.inputs, {
                    floats v = padded(load_first(from + i, n), n, identity);
                    store(middle + i, started ? combine(load(middle + i), v) : v);
                });
                started = 1;
            }
        if (!started) fill_floats(middle, identity, w.inputs);
        FOR_VECTORS(i, n, w.outputs, {
            floats result = load_every(line + i * step, step, n);
            for (int64_t tap = 1; tap < w.taps; tap++)
                result = combine(result, load_every(line + i * step + tap * w.gap, step, n));
            if (combine == plus)
                result *= load_first(p->scales + d.outputs + h.outputs + i, n) *
                          (p->scales[od] * p->scales[d.outputs + oh]);
            store_first(p->out + row * w.outputs + i, result, n);
        });
        if (++oh == h.outputs && (oh = 0, ++od == d.outputs)) od = 0, plane++;
    }
}

#define POOLING(name, combine, identity)                                    \
    KERNEL(name, pool_plan) {                                               \
        if (p->width.step == 1) pool(p, task, thread, combine, identity, 1);\
        else if (p->width.step == 2) pool(p, task, thread, combine, identity, 2); \
        else pool(p, task, thread, combine, identity, p->width.step);       \
    }

POOLING(max_pool, maximum, -INFINITY)
POOLING(avg_pool, plus, 0)

/* Adds each element of `y` at the first largest tap of its window, or the first NaN.
 *
 * A task is `chunk` planes. It copies each to its scratch with the rows padded to `line` floats, so
 * that a vector of windows is searched in registers. Places in a padded plane fit 32 bits. */
PLAN(max_pool_scatter_plan, const float *x, *y; float *out, *scratch;
     int64_t planes, chunk, line; window_axis depth, height, width;);

/* The places in the plane of the winners of `n` windows along a row, or -1 for only padding. */
INLINE ints winners(const max_pool_scatter_plan *p, const float *rows, int64_t od, int64_t oh,
                    int64_t ow, int64_t n, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    const ints starts = lane_numbers() * (int32_t)step + (int32_t)(ow * step - w.pad);
    ints found = (ints){0} - 1;
    floats best = {0};
    for (int64_t td = 0, z = od * d.step - d.pad; td < d.taps; td++, z += d.gap)
        for (int64_t th = 0, y = oh * h.step - h.pad; th < h.taps; th++, y += h.gap) {
            if (z < 0 || z >= d.inputs || y < 0 || y >= h.inputs) continue;
            const int64_t row = z * h.inputs + y;
            for (int64_t reach = 0; reach < w.taps * w.gap; reach += w.gap) {
                floats v = load_every(rows + row * p->line + ow * step + reach, step, n);
                ints column = starts + (int32_t)reach;
                ints wins = ((words)column < (uint32_t)w.inputs) &
                            ((found < 0) | (~(v <= best) & (best == best)));
                best = choose(wins, v, best);
                found = (ints)choose(wins, (floats)(column + (int32_t)(row * w.inputs)), (floats)found);
            }
        }
    return found;
}

/* As `winners`, for a plane whose every element is above the -inf that pads its rows. */
INLINE ints ordinary_winners(const max_pool_scatter_plan *p, const float *rows, int64_t od, int64_t oh,
                             int64_t ow, int64_t n, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    floats best = splat(-INFINITY), found = {0};
    for (int64_t td = 0, z = od * d.step - d.pad; td < d.taps; td++, z += d.gap)
        for (int64_t th = 0, y = oh * h.step - h.pad; th < h.taps; th++, y += h.gap) {
            if (z < 0 || z >= d.inputs || y < 0 || y >= h.inputs) continue;
            const int64_t row = z * h.inputs + y;
            for (int64_t reach = 0; reach < w.taps * w.gap; reach += w.gap) {
                floats v = load_every(rows + row * p->line + ow * step + reach, step, n);
                found = choose(v > best, (floats)((ints){0} + (int32_t)(row * w.inputs + reach)), found);
                best = above(v, best);
            }
        }
    const ints starts = lane_numbers() * (int32_t)step + (int32_t)(ow * step - w.pad);
    return ((ints)found + starts) | (best == -INFINITY);
}

INLINE void scatter_maxima(const max_pool_scatter_plan *p, int64_t task, int thread, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    const int64_t count = d.inputs * h.inputs, size = count * w.inputs;
    float *rows = p->scratch + thread * (count * p->line + step * LANES);
    fill_floats(rows, -INFINITY, count * p->line + step * LANES);
    FOR_SHARE(plane, p->chunk, p->planes) {
        const float *x = p->x + plane * size, *y = p->y + plane * d.outputs * h.outputs * w.outputs;
        float *out = p->out + plane * size;
        floats probe = {0}; /* NaN unless every element is finite */
        for (int64_t row = 0; row < count; row++)
            FOR_VECTORS(i, n, w.inputs, {
                floats v = load_first(x + row * w.inputs + i, n);
                store_first(rows + row * p->line + w.pad + i, v, n);
                probe = (floats)((ints)probe | (ints)(v - v));
            });
        const int ordinary = fold_lanes(probe, plus) == 0;
        fill_floats(out, 0, size);
        for (int64_t od = 0; od < d.outputs; od++)
            for (int64_t oh = 0; oh < h.outputs; oh++, y += w.outputs)
                FOR_VECTORS(i, n, w.outputs, {
                    int32_t found[LANES];
                    ints places = ordinary ? ordinary_winners(p, rows, od, oh, i, LANES, step)
                                           : winners(p, rows, od, oh, i, n, step);
                    memcpy(found, &places, sizeof found);
                    for (int lane = 0; lane < n; lane++)
                        if (found[lane] >= 0) out[found[lane]] += y[i + lane];
                });
    }
}

KERNEL(max_pool_scatter, max_pool_scatter_plan) {
    if (p->width.step == 1) scatter_maxima(p, task, thread, 1);
    else if (p->width.step == 2) scatter_maxima(p, task, thread, 2);
    else scatter_maxima(p, task, thread, p->width.step);
}
