/* Adds each element of `y` at the first largest tap of its window, or the first NaN. The operands
 * are contiguous float32 planes with three spatial axes, whose places fit 32 bits.
 *
 * A task is `chunk` planes. For each, it first notes the place of every window's winner, beside
 * that window's element of `y`. The notes have `pitch` floats for each row of windows, of which the
 * first `width.taps` and the last few name no place. */
#include "pooling.h"

PLAN(max_pool_scatter_plan, const float *x, *y; float *out, *scratch;
     int64_t planes, chunk, pitch; window_axis depth, height, width;);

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
            const ints column = columns + (int32_t)(tap * w.gap), real = (words)column < (uint32_t)w.inputs;
            floats v = {0};
            if (!careful || (at >= 0 && at + lanes * step <= end)) v = load_every(p->x + at, step, lanes);
            else for (int lane = 0; lane < n; lane++) v[lane] = real[lane] ? p->x[at + lane * step] : 0;
            if (!careful) *probe += v, v = choose(real, v, splat(-INFINITY));
            const ints wins = careful ? real & ((found < 0) | beats(v, best)) : v > best;
            best = careful ? choose(wins, v, best) : above(v, best);
            found = chosen(wins, column + (int32_t)row, found);
        }
    return found;
}

/* Whether the notes are right. A window has `count` taps along a row, and moves by `step`. */
INLINE int note_winners(const max_pool_scatter_plan *p, int64_t plane, float *places, float *values,
                        int64_t count, int64_t step, int careful) {
    const int64_t start = plane * p->depth.inputs * p->height.inputs * p->width.inputs;
    const int64_t width = p->width.outputs;
    const float *y = p->y + plane * p->depth.outputs * p->height.outputs * width;
    floats total = {0};
    for (int64_t od = 0; od < p->depth.outputs; od++)
        for (int64_t oh = 0; oh < p->height.outputs; oh++, y += width, places += p->pitch, values += p->pitch) {
            const taps d = real_taps(p->depth, od), h = real_taps(p->height, oh);
            for (int64_t i = 0; i < width; i += LANES) {
                const int64_t n = least(LANES, width - i);
                floats probe = {0};
                store_first(places + i, (floats)winners(p, start, d, h, i, n, count, step, careful, &probe), n);
                store_first(values + i, load_first(y + i, n), n);
                total += probe;
            }
        }
    return isfinite(fold_lanes(total, plus));
}

static void note_plane(const max_pool_scatter_plan *p, int64_t plane, float *places, float *values) {
    const window_axis w = p->width;
    const int64_t size = p->depth.inputs * p->height.inputs * w.inputs;
    const int64_t reach = (w.outputs + LANES) * w.step + (w.taps - 1) * w.gap;
    if (w.step <= 2 && plane * size >= w.pad && (p->planes - 1 - plane) * size >= reach) {
        const int right = w.step == 1 ? note_winners(p, plane, places, values, w.taps, 1, 0)
                          : w.taps == 2 ? note_winners(p, plane, places, values, 2, 2, 0)
                          : w.taps == 3 ? note_winners(p, plane, places, values, 3, 2, 0)
                                        : note_winners(p, plane, places, values, w.taps, 2, 0);
        if (right) return;
    }
    if (w.step == 1) note_winners(p, plane, places, values, w.taps, 1, 1);
    else if (w.step == 2) note_winners(p, plane, places, values, w.taps, 2, 1);
    else note_winners(p, plane, places, values, w.taps, w.step, 1);
}

/* Moves `windows` on to those that hold input `i`, along an axis with no gaps between taps. */
INLINE void follow(range *windows, window_axis axis, int64_t i) {
    while (windows->end < axis.outputs && windows->end * axis.step - axis.pad <= i) windows->end++;
    while (windows->begin * axis.step - axis.pad + axis.taps <= i) windows->begin++;
}

/* Each element sums the windows round it that name it, so that it is written once, in a vector. */
INLINE void collect(const max_pool_scatter_plan *p, float *out, const float *places, const float *values,
                    int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    const ints window_of = (lane_numbers() + (int32_t)(w.pad % step)) / (int32_t)step;
    const int64_t pitch = p->pitch, earlier = (w.taps - 1) / step;
    const taps columns = {w.pad / step - earlier, earlier + 1, 1};
    range deep = {0};
    for (int64_t z = 0, row = 0; z < d.inputs; z++) {
        follow(&deep, d, z);
        const taps slabs = {deep.begin * h.outputs * pitch, deep.end - deep.begin, h.outputs * pitch};
        range high = {0};
        for (int64_t y = 0; y < h.inputs; y++, row += w.inputs) {
            follow(&high, h, y);
            const taps rows = {high.begin * pitch, high.end - high.begin, pitch};
            FOR_GANGS(i, n, vectors, w.inputs, {
                floats sums[GANG] = {0};
                FOR_TAPS(window, slabs, rows, columns)
                    FOR_GANG(v, vectors) {
                        const int64_t column = i + v * LANES, at = window + (uint64_t)column / step;
                        floats place = load_first(places + at, lanes_of(n, v));
                        floats value = load_first(values + at, lanes_of(n, v));
                        if (step > 1) place = shuffled(place, window_of), value = shuffled(value, window_of);
                        const ints named = (ints)place == lane_numbers() + (int32_t)(row + column);
                        sums[v] += (floats)(named & (ints)value);
                    }
                FOR_GANG(v, vectors) store_member(out + row + i, sums[v], n, v);
            });
        }
    }
}

static void add_at_places(const max_pool_scatter_plan *p, float *out, const float *places, const float *values) {
    fill_floats(out, 0, p->depth.inputs * p->height.inputs * p->width.inputs);
    for (int64_t row = 0; row < p->depth.outputs * p->height.outputs; row++)
        for (int64_t at = row * p->pitch; at < row * p->pitch + p->width.outputs; at++) {
            int32_t place;
            memcpy(&place, places + at, sizeof place);
            if (place >= 0) out[place] += values[at];
        }
}

KERNEL(max_pool_scatter, max_pool_scatter_plan) {
    const int64_t notes = p->depth.outputs * p->height.outputs * p->pitch;
    const int gapless = p->depth.gap == 1 && p->height.gap == 1 && p->width.gap == 1;
    float *own = p->scratch + 2 * thread * notes, *places = own + p->width.taps, *values = places + notes;
    memset(own, 0xff, notes * sizeof *own);
    FOR_SHARE(plane, p->chunk, p->planes) {
        float *out = p->out + plane * p->depth.inputs * p->height.inputs * p->width.inputs;
        note_plane(p, plane, places, values);
        if (gapless && p->width.step == 1) collect(p, out, places, values, 1);
        else if (gapless && p->width.step == 2) collect(p, out, places, values, 2);
        else add_at_places(p, out, places, values);
    }
}
