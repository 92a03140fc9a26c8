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
