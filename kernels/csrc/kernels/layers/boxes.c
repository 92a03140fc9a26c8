/* Overlap and suppression of float32 boxes: one box at a time against a vector of others.
 *
 * A box is `numbers` floats: 4 corners, or 5 for a rotated one. All arrays are contiguous.
 * No address and no loop bound depends on a coordinate. */
#include "kernels/polling.h"
#include "vector.h"

/* The fields of a prepared box. A table holds each field in a row of its own. */
enum { LEFT, TOP, RIGHT, BOTTOM, AREA, COS, SIN, FIELDS };
enum { CENTRE_X = LEFT, CENTRE_Y = TOP, HALF_WIDTH = RIGHT, HALF_HEIGHT = BOTTOM };

INLINE void prepare(const float *from, float margin, float *to, int64_t pitch, const int rotated) {
    float box[5], width, height;
    memcpy(box, from, sizeof(float) * (4 + rotated));
    if (rotated) {
        int finite = 1;
        for (int i = 0; i < 5; i++) finite &= isfinite(box[i]) != 0;
        if (!finite) memset(box, 0, sizeof box);
        double angle = (fabsf(box[4]) > 360 ? fmod(box[4], 360) : box[4]) * (M_PI / 180);
        width = box[2] > 0 ? box[2] : 0, height = box[3] > 0 ? box[3] : 0;
        box[HALF_WIDTH] = width / 2, box[HALF_HEIGHT] = height / 2;
        to[COS * pitch] = cos(angle), to[SIN * pitch] = sin(angle);
    } else {
        width = box[RIGHT] - box[LEFT], height = box[BOTTOM] - box[TOP];
    }
    for (int i = 0; i < 4; i++) to[i * pitch] = box[i];
    to[AREA * pitch] = (width + margin) * (height + margin);
}

INLINE floats clamp(floats x, floats low, floats high) { return below(above(x, low), high); }
INLINE floats either(floats a, floats b) { return (floats)((ints)a | (ints)b); }
INLINE int any_holds(ints mask) { return fold_lanes((floats)mask, either) != 0; }

/* The mean of x, clamped, as it goes evenly from `start` to `end`. */
INLINE floats mean_clamped(floats start, floats end, floats left, floats right) {
    floats low = below(start, end), high = above(start, end);
    floats first = clamp(low, left, right), last = clamp(high, left, right), within = last - first;
    floats over = above(high, right) - above(low, right);
    floats under = below(high, left) - below(low, left), length = within + over + under;
    floats integral = multiply_add(within * 0.5f, first + last, multiply_add(over, right, under * left));
    return choose(length > 0, integral / length, first);
}

/* In the frame of `a`, clamping b's outline to `a` leaves a curve round what they share, whose area
 * is the integral of x dy. That needs no branches, and coincident edges are not a special case. */
INLINE floats rotated_intersection(const floats *a, const floats *b) {
    const floats zero = splat(0), one = splat(1);
    floats dx = b[CENTRE_X] - a[CENTRE_X], dy = b[CENTRE_Y] - a[CENTRE_Y];
    floats x = dx * a[COS] + dy * a[SIN], y = dy * a[COS] - dx * a[SIN];
    floats cos = a[COS] * b[COS] + a[SIN] * b[SIN], sin = a[COS] * b[SIN] - a[SIN] * b[COS];
    floats aw = a[HALF_WIDTH], ah = a[HALF_HEIGHT], bw = b[HALF_WIDTH], bh = b[HALF_HEIGHT];
    floats c = magnitude(cos), s = magnitude(sin);
    ints meet = (magnitude(x) < aw + bw * c + bh * s) & (magnitude(y) < ah + bw * s + bh * c) &
                (magnitude(dx * b[COS] + dy * b[SIN]) < bw + aw * c + ah * s) &
                (magnitude(dy * b[COS] - dx * b[SIN]) < bh + aw * s + ah * c);
    if (!any_holds(meet)) return zero;
    /* From the point of `a` nearest b's centre, the smaller box has small coordinates. */
    floats origin_x = clamp(x, -aw, aw), origin_y = clamp(y, -ah, ah);
    floats left = -aw - origin_x, right = aw - origin_x, top = -ah - origin_y, bottom = ah - origin_y;
    floats xs[4], ys[4], area = zero;
    UNROLL for (int k = 0; k < 4; k++) {
        floats u = k == 1 || k == 2 ? bw : -bw, v = k >= 2 ? bh : -bh;
        xs[k] = (x - origin_x) + (u * cos - v * sin), ys[k] = (y - origin_y) + (u * sin + v * cos);
    }
    UNROLL for (int k = 0; k < 4; k++) {
        floats x0 = xs[k], y0 = ys[k], y1 = ys[(k + 1) % 4], run = xs[(k + 1) % 4] - x0;
        floats from = clamp(y0, top, bottom), to = clamp(y1, top, bottom), per_y = one / (y1 - y0);
        /* A level edge makes these NaN, which `clamp` turns to 0. */
        floats start = multiply_add(clamp((from - y0) * per_y, zero, one), run, x0);
        floats end = multiply_add(clamp((to - y0) * per_y, zero, one), run, x0);
        area = multiply_add(to - from, mean_clamped(start, end, left, right), area);
    }
    return choose(meet, clamp(area, zero, below(aw * ah, bw * bh) * 4), zero);
}

/* With the `count` boxes that start at `table`. */
INLINE floats intersection(const floats *a, const float *table, int64_t pitch, int64_t count,
                           const int rotated) {
    floats b[FIELDS];
    const int fields = rotated ? FIELDS : AREA;
    UNROLL for (int f = 0; f < fields; f++) b[f] = load_first(table + f * pitch, count);
    if (rotated) return rotated_intersection(a, b);
    floats width = below(a[RIGHT], b[RIGHT]) - above(a[LEFT], b[LEFT]);
    floats height = below(a[BOTTOM], b[BOTTOM]) - above(a[TOP], b[TOP]);
    return above(width, splat(0)) * above(height, splat(0));
}

INLINE void spread(const float *box, floats *a) {
    UNROLL for (int f = 0; f < FIELDS; f++) a[f] = splat(box[f]);
}

PLAN(overlap_plan, const float *first, *second; float *out;
     int64_t numbers, rows, columns, tile_rows, tiles, chunk, over; double margin, epsilon;);

enum { OVER_NOTHING, OVER_UNION, OVER_FIRST };
#define TILE_COLUMNS 1024
EXPORT(boxes, FIELDS, TILE_COLUMNS, OVER_NOTHING, OVER_UNION, OVER_FIRST)
/* Off a power of two, so that the fields fall in different cache sets. */
#define TILE_PITCH (TILE_COLUMNS + 16)

INLINE void overlap_tile(const overlap_plan *p, int64_t tile, const int rotated) {
    int64_t across = ceil_div(p->columns, TILE_COLUMNS), down = ceil_div(p->rows, p->tile_rows);
    int64_t list = tile / across / down, column = tile % across * TILE_COLUMNS;
    int64_t row = tile / across % down * p->tile_rows, count = least(TILE_COLUMNS, p->columns - column);
    const int64_t over = p->over;
    const float epsilon = p->epsilon;
    _Alignas(64) float table[FIELDS * TILE_PITCH];
    for (int64_t j = 0; j < count; j++)
        prepare(p->second + (list * p->columns + column + j) * p->numbers, p->margin, table + j,
                TILE_PITCH, rotated);
    for (int64_t end = least(row + p->tile_rows, p->rows); row < end; row++) {
        float box[FIELDS] = {0}, *out = p->out + (list * p->rows + row) * p->columns + column;
        floats a[FIELDS];
        prepare(p->first + (list * p->rows + row) * p->numbers, p->margin, box, 1, rotated);
        spread(box, a);
        FOR_VECTORS(j, n, count, {
            floats shared = intersection(a, table + j, TILE_PITCH, n, rotated), base = a[AREA];
            if (over == OVER_UNION) base = base + load_first(table + AREA * TILE_PITCH + j, n) - shared;
            store_first(out + j, over == OVER_NOTHING ? shared : shared / (base + epsilon), n);
        });
    }
}

KERNEL(box_overlap, overlap_plan) {
    FOR_SHARE(tile, p->chunk, p->tiles) {
        if (p->numbers == 5) overlap_tile(p, tile, 1);
        else overlap_tile(p, tile, 0);
    }
}

/* The low halves of `keys` are each list's indices in the order of visit, and the first
 * `candidates` of them are visited. Both arrays are the caller's own, so they are trusted. */
PLAN(nms_plan, const float *boxes; const int64_t *keys, *candidates; const float *thresholds;
     int32_t *indices, *counts; float *scratch; int64_t numbers, count, limit, lists, chunk, pitch;);

/* How many kept boxes are tried between looks at whether one has suppressed the candidate. */
#define STRETCH (16 * LANES)

INLINE int suppressed(const float *box, const float *kept, int64_t pitch, int64_t count,
                      float threshold, const int rotated) {
    floats a[FIELDS];
    spread(box, a);
    for (int64_t at = 0; at < count; at += STRETCH) {
        floats worst = splat(0);
        FOR_VECTORS(j, n, least(STRETCH, count - at), {
            floats shared = intersection(a, kept + at + j, pitch, n, rotated);
            floats iou = shared / (a[AREA] + load_first(kept + AREA * pitch + at + j, n) - shared);
            worst = above(padded(iou, n, 0), worst);
        });
        if (any_holds(worst > threshold)) return 1;
    }
    return 0;
}

INLINE void suppress_list(const nms_plan *p, int64_t list, float *table, const int rotated) {
    int32_t *indices = p->indices + list * p->limit;
    const float threshold = p->thresholds[list];
    int64_t kept = 0;
    for (int64_t rank = 0; rank < p->candidates[list] && kept < p->limit; rank++) {
        if (cancelled_before(kept)) return;
        int32_t index = p->keys[list * p->count + rank] & INT32_MAX;
        float given[5], box[FIELDS] = {0};
        memcpy(given, p->boxes + (list * p->count + index) * p->numbers, sizeof(float) * (4 + rotated));
        for (int i = 0; i < 2 && !rotated; i++) {
            float low = given[i], high = given[i + 2];
            if (low > high) given[i] = high, given[i + 2] = low;
        }
        prepare(given, 0, box, 1, rotated);
        if (suppressed(box, table, p->pitch, kept, threshold, rotated)) continue;
        for (int f = 0; f < FIELDS; f++) table[f * p->pitch + kept] = box[f];
        indices[kept++] = index;
    }
    p->counts[list] = kept;
    memset(indices + kept, 0, sizeof(int32_t) * (p->limit - kept));
}

KERNEL(nms, nms_plan) {
    float *table = p->scratch + thread * FIELDS * p->pitch;
    FOR_SHARE(list, p->chunk, p->lists) {
        if (p->numbers == 5) suppress_list(p, list, table, 1);
        else suppress_list(p, list, table, 0);
    }
}
