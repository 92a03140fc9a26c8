/* Softmax, or its logarithm, along the middle axis of a contiguous (outer, length, inner)
 * array. A line with NaN or +inf, or all -inf, gives NaN. */
#include "vector_math.h"

PLAN(softmax_plan, const real *x; real *out; int64_t outer, length, inner, chunk, log;);

/* How many terms a partial sum takes before it moves to the total. */
#define TERMS 256

/* For inner == 1. A task is `chunk` rows. */
KERNEL(softmax_rows, softmax_plan) {
    const int64_t length = p->length;
    FOR_SHARE(row, p->chunk, p->outer) {
        const real *x = p->x + row * length;
        real *out = p->out + row * length;
        floats tops = splat(-INFINITY);
        FOR_VECTORS(i, n, length, tops = above(padded(load_first(x + i, n), n, -INFINITY), tops));
        real top = fold_lanes(tops, above);
        double total = 0;
        for (int64_t start = 0; start < length; start += TERMS * LANES) {
            floats sum = {0};
            FOR_VECTORS(i, n, least(length - start, TERMS * LANES), {
                prefetch(x, sizeof(real) * (length + start + i)); /* the next row */
                floats weight = exponential(padded(load_first(x + start + i, n) - top, n, 0));
                store_first(out + start + i, weight, n);
                sum += padded(weight, n, 0);
            });
            total += fold_lanes(sum, plus);
        }
        real shift = p->log ? LIBRARY(log)((real)total) : 0, scale = (real)(1 / total);
        if (p->log) FOR_VECTORS(i, n, length, store_first(out + i, load_first(x + i, n) - top - shift, n));
        else FOR_VECTORS(i, n, length, store_first(out + i, load_first(out + i, n) * scale, n));
    }
}

/* The vectors in one strip of columns. */
#define STRIP 16

/* Kahan's summation. A loss that is not finite is dropped, so that it cannot spoil the sum. */
INLINE void add_compensated(floats *sum, floats *lost, floats value) {
    floats term = value - *lost, total = *sum + term, loss = total - *sum - term;
    *lost = choose(magnitude(loss) < INFINITY, loss, splat(0));
    *sum = total;
}

/* For inner > 1, with a line in each lane. A task is `chunk` strips. */
KERNEL(softmax_columns, softmax_plan) {
    const int64_t inner = p->inner, strips = ceil_div(inner, STRIP * LANES);
    FOR_SHARE(strip, p->chunk, p->outer * strips) {
        int64_t first = strip % strips * STRIP * LANES, width = least(inner - first, STRIP * LANES);
        int64_t start = strip / strips * p->length * inner + first, end = start + p->length * inner;
        floats top[STRIP], sum[STRIP], lost[STRIP];
        for (int v = 0; v * LANES < width; v++) top[v] = splat(-INFINITY), sum[v] = lost[v] = splat(0);
        for (int64_t at = start; at < end; at += inner)
            FOR_VECTORS(i, n, width, top[i / LANES] = above(load_first(p->x + at + i, n), top[i / LANES]));
        for (int64_t at = start; at < end; at += inner)
            FOR_VECTORS(i, n, width, {
                int64_t v = i / LANES;
                floats weight = exponential(load_first(p->x + at + i, n) - top[v]);
                store_first(p->out + at + i, weight, n);
                add_compensated(sum + v, lost + v, weight);
            });
        for (int v = 0; v * LANES < width; v++) {
            if (!p->log) sum[v] = 1 / sum[v];
            else for (int lane = 0; lane < LANES; lane++) sum[v][lane] = LIBRARY(log)(sum[v][lane]);
        }
        for (int64_t at = start; at < end; at += inner)
            FOR_VECTORS(i, n, width, {
                int64_t v = i / LANES;
                floats result = p->log ? load_first(p->x + at + i, n) - top[v] - sum[v]
                                       : load_first(p->out + at + i, n) * sum[v];
                store_first(p->out + at + i, result, n);
            });
    }
}

/* The Jacobian at the result `y`, times `t`. Tasks are as above. */
PLAN(softmax_jacobian_plan, const real *t, *y; real *out; int64_t outer, length, inner, chunk, form;);

enum { PLAIN, LOG, LOG_TRANSPOSED };
EXPORT(softmax, STRIP, PLAIN, LOG, LOG_TRANSPOSED)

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

INLINE void jacobian_strip(const softmax_jacobian_plan *p, int64_t strip, const int form) {
    const int64_t inner = p->inner, strips = ceil_div(inner, STRIP * LANES);
    int64_t first = strip % strips * STRIP * LANES, width = least(inner - first, STRIP * LANES);
    int64_t start = strip / strips * p->length * inner + first, end = start + p->length * inner;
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
