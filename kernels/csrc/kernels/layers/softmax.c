/* Softmax, or its logarithm, along the middle axis of a contiguous (outer, length, inner)
 * array. A line with NaN or +inf, or all -inf, gives NaN. */
#include <float.h>

#include "kernels/cells.h"
#include "kernels/element_types.h"
#include "kernels/polling.h"
#include "vector_math.h"

/* How many terms a partial sum takes before it moves to the total. */
#define TERMS 256
/* The most weights that are kept on the stack until their sum is known. */
#define KEPT BY_PRECISION(8192, 4096)

/* For small cells of (length, inner). */
PLAN(softmax_cells_plan, const void *x; void *out; int64_t type, size, run, chunk, length, inner, log;);

KERNEL(softmax_cells, softmax_cells_plan) {
    cell_block b;
    const int64_t inner = p->inner, cell = p->length * inner, is_log = p->log;
    FOR_CELL_BLOCKS(at, count, p) {
        load_cells(&b, p->x, p->type, at, p->run, count);
        for (floats *first = b.vectors; first < b.vectors + p->run; first += cell)
            for (floats *line = first; line < first + inner; line++) {
                floats top = splat(-INFINITY), sum = {0}, other = {0};
                for (int64_t i = 0; i < cell; i += inner) top = above(line[i], top);
                for (int64_t i = 0; i < cell; i += inner) {
                    const floats gap = line[i] - top, weight = exponential(gap), next = other + weight;
                    line[i] = is_log ? gap : weight;
                    other = sum;
                    sum = next;
                }
                sum = is_log ? logarithm(sum + other) : 1 / (sum + other);
                for (int64_t i = 0; i < cell; i += inner) line[i] = is_log ? line[i] - sum : line[i] * sum;
            }
        store_cells(&b, p->out, p->type, at, p->run, count);
    }
}

/* For inner == 1. Weights of rows longer than KEPT wait in `out`, which must then be of reals, unless
 * the logarithm is wanted. A task is `chunk` rows. */
PLAN(softmax_rows_plan, const void *x; void *out; int64_t type, outer, length, chunk, log;);

/* Short rows take each step together, up to this many, so that none waits for its own last step. */
#define GANG 8

INLINE real row_top(int type, const void *x, int64_t at, int64_t length) {
    floats tops = splat(-INFINITY), others = tops; /* two in turn hide the latency */
    FOR_VECTORS(i, n, length, {
        floats next = above(padded(load_data(type, x, at + i, n), n, -INFINITY), others);
        others = tops;
        tops = next;
    });
    return fold_lanes(above(tops, others), above);
}

INLINE void softmax_gang(int type, const void *x, void *out, int64_t first, int64_t rows, int64_t length,
                         int is_log) {
    _Alignas(64) real kept[KEPT];
    const int64_t pitch = ceil_div(length, LANES) * LANES, end = first + rows * length;
    real *const weights = length <= KEPT ? kept : (real *)out + first;
    real tops[GANG];
    double totals[GANG] = {0};
    for (int64_t r = 0; r < rows; r++) tops[r] = row_top(type, x, first + r * length, length);
    for (int64_t r = 0, at = first; r < rows; r++, at += length)
        for (int64_t start = 0; start < length; start += TERMS * LANES) {
            const real top = tops[r];
            floats sum = {0};
            FOR_VECTORS(i, n, least(length - start, TERMS * LANES), {
                prefetch(x, size_of(type) * (end + r * length + start + i)); /* the next gang */
                if (rows > 1) prefetch(out, size_of(type) * (at + start + i));
                floats weight = exponential(padded(load_data(type, x, at + start + i, n) - top, n, 0));
                if (!is_log) store_first(weights + r * pitch + start + i, weight, length <= KEPT ? LANES : n);
                sum += padded(weight, n, 0);
            });
            totals[r] += fold_lanes(sum, plus);
        }
    for (int64_t r = 0; r < rows; r++) totals[r] = is_log ? LIBRARY(log)((real)totals[r]) : 1 / totals[r];
    for (int64_t r = 0, at = first; r < rows; r++, at += length) {
        const real top = tops[r], shift = totals[r], scale = totals[r], *row = weights + r * pitch;
        if (is_log) FOR_VECTORS(i, n, length, store_data(type, out, at + i, load_data(type, x, at + i, n) - top - shift, n));
        else FOR_VECTORS(i, n, length, store_data(type, out, at + i, load_first(row + i, n) * scale, n));
    }
}

KERNEL(softmax_rows, softmax_rows_plan) {
    const int64_t end = least((task + 1) * p->chunk, p->outer), gang = least(most(BLOCK / p->length, 1), GANG);
    WITH_TYPE(type, p->type, for (int64_t row = task * p->chunk; row < end; row += gang)
        softmax_gang(type, p->x, p->out, row * p->length, least(gang, end - row), p->length, p->log))
}

/* The vectors in one strip of columns, and the rows of it that are read twice from the cache. */
#define STRIP 16
#define BAND 32

/* Kahan's summation. A loss that is not finite is dropped, so that it cannot spoil the sum. */
INLINE void add_compensated(floats *sum, floats *lost, floats value) {
    floats term = value - *lost, total = *sum + term, loss = total - *sum - term;
    *lost = choose(magnitude(loss) < INFINITY, loss, splat(0));
    *sum = total;
}

/* For the rest, with a line in each lane. Each `plane` of length·inner elements is seen as rows of
 * `pitch`, which is `inner` or a multiple that fits a strip. The last row may then be short.
 *
 * A task is `chunk` parts of strips, each of `part` rows. If a strip has several `parts`, one launch
 * `measures` them into `tallies`, and a second writes the results. */
PLAN(softmax_columns_plan, const void *x; void *out, *tallies;
     int64_t type, outer, plane, inner, pitch, part, parts, chunk, log, measures;);

/* Each column's largest element, and its sum of exp(x - top). */
typedef struct {
    floats top[STRIP], sum[STRIP];
} tally;

/* Rows that start at `start`, `pitch` apart, and are cut off at `end`. */
typedef struct {
    int64_t start, end, pitch, width;
} strip;

/* Runs the statements for each vector `v` of the rows, which holds `n` elements from `at` on. */
#define FOR_STRIP(s, ...)                                                            \
    for (int64_t row = (s).start, number = 0; row < (s).end; row += (s).pitch, number++) \
        FOR_VECTORS(i, n, least((s).width, (s).end - row), {                         \
            const int64_t v = (uint64_t)i / LANES, at = row + i;                     \
            __VA_ARGS__;                                                             \
        })

/* `weights`, if given, get those of the only band. The tops stay finite, so -inf - top is no NaN. */
INLINE void measure(int type, const void *x, strip s, tally *t, floats weights[BAND][STRIP]) {
    const int64_t vectors = ceil_div(s.width, LANES);
    floats top[STRIP], sum[STRIP], lost[STRIP];
    for (int v = 0; v < vectors; v++) top[v] = splat(-BY_PRECISION(FLT_MAX, DBL_MAX));
    for (strip band = s; band.start < s.end; band.start += BAND * s.pitch) {
        band.end = least(band.start + BAND * s.pitch, s.end);
        if (cancelled_before((band.start - s.start) / s.pitch)) return;
        FOR_STRIP(band, top[v] = above(padded(load_data(type, x, at, n), n, -INFINITY), top[v]));
        for (int v = 0; v < vectors; v++) sum[v] = splat(0);
        const int64_t ahead = band.end < s.end ? BAND * s.pitch : s.width;
        FOR_STRIP(band, {
            prefetch(x, size_of(type) * (at + ahead));
            const floats weight = exponential(padded(load_data(type, x, at, n) - top[v], n, 0));
            if (weights) weights[number][v] = weight;
            sum[v] += padded(weight, n, 0);
        });
        for (int v = 0; v < vectors; v++) {
            if (band.start == s.start) t->sum[v] = sum[v], lost[v] = splat(0);
            else {
                const floats shrink = exponential(t->top[v] - top[v]);
                t->sum[v] *= shrink, lost[v] *= shrink;
                add_compensated(t->sum + v, lost + v, sum[v]);
            }
            t->top[v] = top[v];
        }
    }
}

static void join_parts(tally *t, const tally *parts, int64_t count, int64_t vectors) {
    for (int v = 0; v < vectors; v++) {
        floats top = parts->top[v], sum = {0};
        for (int k = 1; k < count; k++) top = above(parts[k].top[v], top);
        for (int k = 0; k < count; k++) sum += parts[k].sum[v] * exponential(parts[k].top[v] - top);
        t->top[v] = top, t->sum[v] = sum;
    }
}

/* Gives the columns that are `inner` apart, and so belong to one line, that line's tally. */
static void join_columns(tally *t, int64_t inner, int64_t width) {
    _Alignas(64) real joint[STRIP * LANES] = {0};
    real *tops = (real *)t->top, *sums = (real *)t->sum;
    for (int64_t line = 0; line < inner; line++) {
        real top = tops[line];
        for (int64_t i = line; i < width; i += inner) top = tops[i] > top ? tops[i] : top;
        for (int64_t i = line; i < width; i += inner) joint[i] = top;
    }
    for (int v = 0; v * LANES < width; v++) {
        const floats top = load(joint + v * LANES);
        t->sum[v] *= exponential(padded(t->top[v] - top, least(width - v * LANES, LANES), 0));
        t->top[v] = top;
    }
    for (int64_t line = 0; line < inner; line++) {
        double sum = 0;
        for (int64_t i = line; i < width; i += inner) sum += sums[i];
        for (int64_t i = line; i < width; i += inner) sums[i] = (real)sum;
    }
}

INLINE void softmax_strip(int type, const softmax_columns_plan *p, int64_t item) {
    const int64_t strips = ceil_div(p->pitch, STRIP * LANES), part = item % p->parts;
    const int64_t plane = item / p->parts / strips * p->plane, first = item / p->parts % strips * STRIP * LANES;
    const int64_t start = plane + part * p->part * p->pitch, is_log = p->log;
    const strip s = {start + first, least(start + p->part * p->pitch, plane + p->plane), p->pitch,
                     least(p->pitch - first, STRIP * LANES)};
    const int keeps = p->parts == 1 && p->part <= BAND && p->pitch == p->inner && !is_log;
    const void *x = p->x;
    void *out = p->out;
    floats weights[BAND][STRIP];
    tally t, *tallies = p->tallies;
    if (p->parts == 1 || p->measures) measure(type, x, s, p->measures ? tallies + item : &t, keeps ? weights : NULL);
    else join_parts(&t, tallies + item - part, p->parts, ceil_div(s.width, LANES));
    if (p->measures || pool_cancelled()) return;
    if (p->pitch != p->inner) join_columns(&t, p->inner, s.width);
    for (int v = 0; v * LANES < s.width; v++) t.sum[v] = is_log ? logarithm(t.sum[v]) : 1 / t.sum[v];
    if (keeps) FOR_STRIP(s, store_data(type, out, at, weights[number][v] * t.sum[v], n));
    else FOR_STRIP(s, {
        if (!v && cancelled_among(number, 1) && number) return;
        const floats gap = padded(load_data(type, x, at, n) - t.top[v], n, 0);
        store_data(type, out, at, is_log ? gap - t.sum[v] : exponential(gap) * t.sum[v], n);
    });
}

KERNEL(softmax_columns, softmax_columns_plan) {
    WITH_TYPE(type, p->type, FOR_SHARE(item, p->chunk, p->outer * ceil_div(p->pitch, STRIP * LANES) * p->parts)
        softmax_strip(type, p, item))
}

/* The Jacobian at the result `y`, times `t`. A task is `chunk` rows if inner == 1, and else strips. */
PLAN(softmax_jacobian_plan, const real *t, *y; real *out; int64_t outer, length, inner, chunk, form;);

enum { PLAIN, LOG, LOG_TRANSPOSED };
EXPORT(softmax, STRIP, KEPT, PLAIN, LOG, LOG_TRANSPOSED)

INLINE floats jacobian_term(const softmax_jacobian_plan *p, int64_t at, int64_t n, const int form) {
    floats t = load_first(p->t + at, n);
    if (form == LOG_TRANSPOSED) return t;
    floats y = load_first(p->y + at, n);
    return t * (form == LOG ? exponential(y) : y);
}

INLINE void jacobian_result(const softmax_jacobian_plan *p, int64_t at, int64_t n, floats sum,
                            const int form) {
    floats t = load_first(p->t + at, n), y = load_first(p->y + at, n);
    floats result = form == PLAIN ? y * (t - sum) : form == LOG ? t - sum : t - exponential(y) * sum;
    store_first(p->out + at, result, n);
}

INLINE void jacobian_row(const softmax_jacobian_plan *p, int64_t row, const int form) {
    const int64_t first = row * p->length, end = first + p->length;
    double total = 0;
    for (int64_t start = first; start < end; start += TERMS * LANES) {
        floats sum = {0};
        FOR_VECTORS(i, n, least(end - start, TERMS * LANES), sum += jacobian_term(p, start + i, n, form));
        total += fold_lanes(sum, plus);
    }
    FOR_VECTORS(i, n, p->length, {
        prefetch(p->t, sizeof(real) * (end + i)), prefetch(p->y, sizeof(real) * (end + i));
        jacobian_result(p, first + i, n, splat(total), form);
    });
}

INLINE void jacobian_strip(const softmax_jacobian_plan *p, int64_t item, const int form) {
    const int64_t inner = p->inner, strips = ceil_div(inner, STRIP * LANES);
    int64_t first = item % strips * STRIP * LANES, width = least(inner - first, STRIP * LANES);
    int64_t start = item / strips * p->length * inner + first, end = start + p->length * inner;
    floats sum[STRIP] = {0}, lost[STRIP] = {0};
    for (int64_t at = start; at < end; at += inner)
        FOR_VECTORS(i, n, width,
                    add_compensated(sum + i / LANES, lost + i / LANES, jacobian_term(p, at + i, n, form)));
    for (int64_t at = start; at < end; at += inner)
        FOR_VECTORS(i, n, width, jacobian_result(p, at + i, n, sum[i / LANES], form));
}

KERNEL(softmax_jacobian, softmax_jacobian_plan) {
    FOR_SHARE(item, p->chunk, p->outer * ceil_div(p->inner, STRIP * LANES))
        UNROLL for (int form = PLAIN; form <= LOG_TRANSPOSED; form++) {
            if (form != p->form) continue;
            if (p->inner == 1) jacobian_row(p, item, form);
            else jacobian_strip(p, item, form);
        }
}
