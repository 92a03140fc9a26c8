/* Pooling of contiguous planes with three spatial axes.
 *
 * Each output row first combines its input rows into a padded line of scratch, and then combines
 * along that. A thread has LINES lines of `line` reals. A task is `chunk` rows. Averages are
 * multiplied by `scales`, which has a value for each depth, then each height, then each width of
 * the output. */
#include "pooling.h"

/* Reading a line just after it was written would stall. */
#define LINES 4
EXPORT(pooling, LINES)

PLAN(pool_plan, const real *x; real *out, *scratch; const real *scales;
     int64_t rows, chunk, line; window_axis depth, height, width;);

INLINE void pool(const pool_plan *p, int64_t task, int thread, floats (*combine)(floats, floats),
                 real identity, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    const int64_t first = task * p->chunk, end = least(first + p->chunk, p->rows);
    real *lines = p->scratch + thread * LINES * p->line;
    fill_floats(lines, identity, LINES * p->line);
    int64_t plane = first / (d.outputs * h.outputs), od = first / h.outputs % d.outputs, oh = first % h.outputs;
    for (int64_t row = first; row < end; row += LINES) {
        const int64_t count = least(LINES, end - row);
        real scales[LINES];
        for (int64_t k = 0; k < count; k++) {
            combine_taps(lines + k * p->line + w.pad, p->x + plane * d.inputs * h.inputs * w.inputs, w.inputs,
                         real_taps(d, od), real_taps(h, oh), ONE_TAP, combine, identity, 1);
            if (combine == plus) scales[k] = p->scales[od] * p->scales[d.outputs + oh];
            if (++oh == h.outputs && (oh = 0, ++od == d.outputs)) od = 0, plane++;
        }
        for (int64_t k = 0; k < count; k++)
            FOR_VECTORS(i, n, w.outputs, {
                if (cancelled_before(w.taps)) return;
                const real *line = lines + k * p->line + i * step;
                floats result = load_every(line, step, n);
                for (int64_t tap = 1; tap < w.taps; tap++)
                    result = combine(result, load_every(line + tap * w.gap, step, n));
                if (combine == plus) result *= load_first(p->scales + d.outputs + h.outputs + i, n) * scales[k];
                store_first(p->out + (row + k) * w.outputs + i, result, n);
            });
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
