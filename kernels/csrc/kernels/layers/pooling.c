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

PLAN(pool_plan, const void *x; void *out; real *scratch; const real *scales;
     int64_t type, rows, chunk, line; window_axis depth, height, width;);

INLINE void combine_rows(const pool_plan *p, real *line, int64_t plane, taps d, taps h, int adds) {
    WITH_TYPE(type, p->type, {
        const void *x = element_at(type, p->x, plane);
        if (adds) combine_taps(REAL, line, type, x, p->width.inputs, d, h, ONE_TAP, plus, 0, 1);
        else combine_taps(REAL, line, type, x, p->width.inputs, d, h, ONE_TAP, maximum, -INFINITY, 1);
    })
}

/* `load_every` in a line, which has two vectors to spare at its end. */
INLINE floats load_taps(const real *from, int64_t step, int64_t count) {
    if (step != 3) return load_every(from, step, count);
    const ints places = 3 * lane_numbers(), lanes = places & (LANES - 1);
    const floats low = shuffled(load(from), lanes), middle = shuffled(load(from + LANES), lanes);
    const floats high = shuffled(load_first(from + 2 * LANES, most(3 * count - 2 - 2 * LANES, 0)), lanes);
    return choose(places < LANES, low, choose(places < 2 * LANES, middle, high));
}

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
            combine_rows(p, lines + k * p->line + w.pad, plane * d.inputs * h.inputs * w.inputs,
                         real_taps(d, od), real_taps(h, oh), combine == plus);
            if (combine == plus) scales[k] = p->scales[od] * p->scales[d.outputs + oh];
            if (++oh == h.outputs && (oh = 0, ++od == d.outputs)) od = 0, plane++;
        }
        for (int64_t k = 0; k < count; k++)
            FOR_VECTORS(i, n, w.outputs, {
                if (cancelled_before(w.taps)) return;
                const real *line = lines + k * p->line + i * step;
                floats result = load_taps(line, step, n);
                for (int64_t tap = 1; tap < w.taps; tap++)
                    result = combine(result, load_taps(line + tap * w.gap, step, n));
                if (combine == plus) result *= load_first(p->scales + d.outputs + h.outputs + i, n) * scales[k];
                const int64_t at = (row + k) * w.outputs + i;
                WITH_TYPE(type, p->type, store_data(type, p->out, at, result, n))
            });
    }
}

#define POOLING(name, combine, identity)                                    \
    KERNEL(name, pool_plan) {                                               \
        if (p->width.step == 1) pool(p, task, thread, combine, identity, 1);\
        else if (p->width.step == 2) pool(p, task, thread, combine, identity, 2); \
        else if (p->width.step == 3) pool(p, task, thread, combine, identity, 3); \
        else pool(p, task, thread, combine, identity, p->width.step);       \
    }

POOLING(max_pool, maximum, -INFINITY)
POOLING(avg_pool, plus, 0)
