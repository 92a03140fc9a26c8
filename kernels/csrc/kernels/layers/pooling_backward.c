/* Adds each element of `y` at the first largest tap of its window, or the first NaN. The operands
 * are contiguous planes with three spatial axes, whose places fit 32 bits.
 *
 * A task is `chunk` planes. For each, it first notes the place of every window's winner. */
#include "pooling.h"

PLAN(max_pool_scatter_plan, const real *x, *y; real *out, *scratch;
     int64_t planes, chunk; window_axis depth, height, width;);

#define CACHED_PLANE 65536
#define LINE (64 / sizeof(real))
#define NO_PLACE ((ints){0} - 1)

/* The places in the plane at `start` of the winners of `n` windows along a row.
 *
 * It reads past the ends of rows, and with `careful` never past those of `x`. Without `careful`
 * the result is right only if all that it adds to `probe` is finite. */
INLINE ints winners(const max_pool_scatter_plan *p, int64_t start, taps d, taps h, int64_t ow, int64_t n,
                    int64_t count, int64_t step, int careful, floats *probe) {
    const window_axis w = p->width;
    const int64_t first = ow * step - w.pad, lanes = step > 2 ? n : LANES;
    const int64_t end = p->planes * p->depth.inputs * p->height.inputs * w.inputs;
    const ints columns = lane_numbers() * (int32_t)step + (int32_t)first;
    floats best = splat(-INFINITY);
    ints found = NO_PLACE;
    FOR_TAPS(row, d, h, ONE_TAP)
        for (int64_t tap = 0; tap < count; tap++) {
            const int64_t at = start + row + first + tap * w.gap;
            const ints column = columns + (int32_t)(tap * w.gap), within = (words)column < (uint32_t)w.inputs;
            floats v = {0};
            if (!careful || (at >= 0 && at + lanes * step <= end)) v = load_every(p->x + at, step, lanes);
            else for (int lane = 0; lane < n; lane++) v[lane] = within[lane] ? p->x[at + lane * step] : 0;
            if (!careful) *probe += v, v = choose(within, v, splat(-INFINITY));
            const ints wins = careful ? within & ((found < 0) | beats(v, best)) : v > best;
            best = careful ? choose(wins, v, best) : above(v, best);
            found = chosen(wins, column + (int32_t)row, found);
        }
    return found;
}

/* Whether the notes are right. A window has `count` taps along a row, and moves by `step`. */
INLINE int note_winners(const max_pool_scatter_plan *p, int64_t plane, real *places,
                        int64_t count, int64_t step, int careful) {
    const int64_t start = plane * p->depth.inputs * p->height.inputs * p->width.inputs;
    const int64_t width = p->width.outputs;
    floats total = {0};
    for (int64_t od = 0; od < p->depth.outputs; od++)
        for (int64_t oh = 0; oh < p->height.outputs; oh++, places += width) {
            const taps d = real_taps(p->depth, od), h = real_taps(p->height, oh);
            for (int64_t i = 0; i < width; i += LANES) {
                if (cancelled_before(d.count * h.count * count)) return 1;
                const int64_t n = least(LANES, width - i);
                floats probe = {0};
                store_first(places + i, (floats)winners(p, start, d, h, i, n, count, step, careful, &probe), n);
                total += probe;
            }
        }
    return isfinite(fold_lanes(total, plus));
}

static void note_plane(const max_pool_scatter_plan *p, int64_t plane, real *places) {
    const window_axis w = p->width;
    const int64_t size = p->depth.inputs * p->height.inputs * w.inputs;
    const int64_t reach = (w.outputs + LANES) * w.step + (w.taps - 1) * w.gap;
    if (w.step <= 2 && plane * size >= w.pad && (p->planes - 1 - plane) * size >= reach) {
        const int right = w.step == 1 ? note_winners(p, plane, places, w.taps, 1, 0)
                          : w.taps == 2 ? note_winners(p, plane, places, 2, 2, 0)
                          : w.taps == 3 ? note_winners(p, plane, places, 3, 2, 0)
                                        : note_winners(p, plane, places, w.taps, 2, 0);
        if (right) return;
    }
    if (w.step == 1) note_winners(p, plane, places, w.taps, 1, 1);
    else if (w.step == 2) note_winners(p, plane, places, w.taps, 2, 1);
    else note_winners(p, plane, places, w.taps, w.step, 1);
}

KERNEL(max_pool_scatter, max_pool_scatter_plan) {
    const int64_t inputs = p->depth.inputs * p->height.inputs * p->width.inputs;
    const int64_t windows = p->depth.outputs * p->height.outputs * p->width.outputs;
    const int64_t lines = inputs <= CACHED_PLANE ? ceil_div(inputs, windows) : 0;
    real *places = p->scratch + thread * windows;
    FOR_SHARE(plane, p->chunk, p->planes) {
        real *out = p->out + plane * inputs;
        const real *y = p->y + plane * windows;
        note_plane(p, plane, places);
        if (pool_cancelled()) return; /* some places may not have been noted */
        fill_floats(out, 0, inputs);
        for (int64_t first = 0, ahead = inputs; first < windows; first += LINE) {
            /* The additions leave the memory idle, so the next plane is fetched meanwhile. */
            for (int64_t line = 0; line < lines; line++, ahead += LINE)
                prefetch(p->x + plane * inputs, sizeof(real) * ahead), prefetch(out, sizeof(real) * ahead);
            prefetch(y, sizeof(real) * (windows + first));
            for (int64_t window = first, end = least(first + LINE, windows); window < end; window++) {
                BY_PRECISION(int32_t, int64_t) place;
                memcpy(&place, places + window, sizeof place);
                if (place >= 0) out[place] += y[window];
            }
        }
    }
}
