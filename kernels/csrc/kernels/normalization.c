/* Normalisation. `x` and `out` may have any float type; statistics and parameters are float32. */
#include "nest.h"

/* The operands of the nests. The derivatives have a tangent in place of the bias. */
enum { X, OUT, WEIGHT, BIAS, MEAN, VARIANCE, TANGENT = BIAS };

/* 1 / sqrt(variance + eps) over one span. */
INLINE operand fetch_scale(const nest *loops, const span *s, const void *base, float eps,
                           float *buffer) {
    operand variance = fetch_operand(loops, s, VARIANCE, base, buffer);
    FOR_VECTORS(i, n, variance.mask ? s->length : LANES,
                store(buffer + i, 1 / square_root(load_operand(variance, i, n) + eps)));
    return (operand){buffer, variance.mask};
}

/* Rescales one span. `scale` is 1 / sqrt(variance + eps). */
INLINE void rescale(const nest *loops, const span *s, const void *x, operand mean, operand scale,
                    const void *weight, const void *bias, void *out) {
    BUFFER(input);
    BUFFER(weights);
    BUFFER(biases);
    BUFFER(output);
    const float *from = fetch(loops, s, X, x, input);
    operand w = fetch_operand(loops, s, WEIGHT, weight, weights);
    operand b = fetch_operand(loops, s, BIAS, bias, biases);
    float *to = place(loops, s, OUT, out, output);
    FOR_VECTORS(i, n, s->length, {
        floats centred = load_first(from + i, n) - load_operand(mean, i, n);
        floats factor = load_operand(scale, i, n) * load_operand(w, i, n);
        store_first(to + i, multiply_add(centred, factor, load_operand(b, i, n)), n);
    });
    put(loops, s, OUT, out, output);
}

/* The mean of (x - shift) or of its square. Spans add up in double, so long rows do not drift. */
INLINE float moment(const nest *loops, const void *x, float shift, int squared) {
    BUFFER(input);
    double total = 0;
    FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
        const float *from = fetch(loops, &s, X, x, input);
        floats sum = {0}, other = {0}; /* two in turn hide the latency of an addition */
        FOR_VECTORS(i, n, s.length, {
            floats v = padded(load_first(from + i, n) - shift, n, 0);
            floats next = squared ? multiply_add(v, v, other) : v + other;
            other = sum;
            sum = next;
        });
        total += fold_lanes(sum + other, plus);
    }
    return (float)(total / (double)loops->size);
}

/* Takes each statistic over `reduced`, for every position of `kept`. A task is `chunk` of those. */
PLAN(normalize_plan, const void *x, *weight, *bias; void *out; float *mean, *variance;
     int64_t chunk, center; double eps; nest kept, reduced;);

KERNEL(normalize, normalize_plan) {
    FOR_SPANS(row, &p->kept, task * p->chunk, p->chunk, 1) {
        const void *x = moved(&p->kept, &row, X, p->x);
        float mean = p->center ? moment(&p->reduced, x, 0, 0) : 0;
        float variance = moment(&p->reduced, x, mean, 1);
        p->mean[row.at[MEAN]] = mean;
        p->variance[row.at[VARIANCE]] = variance;
        floats means = splat(mean), scales = splat(1 / sqrtf(variance + (float)p->eps));
        FOR_SPANS(s, &p->reduced, 0, p->reduced.size, BLOCK)
            rescale(&p->reduced, &s, x, (operand){(float *)&means, 0}, (operand){(float *)&scales, 0},
                    moved(&p->kept, &row, WEIGHT, p->weight), moved(&p->kept, &row, BIAS, p->bias),
                    moved(&p->kept, &row, OUT, p->out));
    }
}

/* Reads each set of `reduced` twice: for two averages, then for the result. A task is `chunk` sets. */
PLAN(normalize_jacobian_plan, const void *t, *x; const float *mean, *variance, *weight; void *out;
     int64_t chunk, center, transposed; double eps; nest kept, reduced;);

KERNEL(normalize_jacobian, normalize_jacobian_plan) {
    BUFFER(input);
    BUFFER(tangents);
    BUFFER(weights);
    BUFFER(output);
    const nest *loops = &p->reduced;
    const int transposed = p->transposed;
    FOR_SPANS(row, &p->kept, task * p->chunk, p->chunk, 1) {
        const void *x = moved(&p->kept, &row, X, p->x), *t = moved(&p->kept, &row, TANGENT, p->t);
        const void *weight = moved(&p->kept, &row, WEIGHT, p->weight);
        void *out = moved(&p->kept, &row, OUT, p->out);
        const float mean = p->mean[row.at[MEAN]];
        const float scale = 1 / sqrtf(p->variance[row.at[VARIANCE]] + (float)p->eps);
        double plain = 0, weighted = 0;
        FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
            const float *xs = fetch(loops, &s, X, x, input), *ts = fetch(loops, &s, TANGENT, t, tangents);
            operand w = fetch_operand(loops, &s, WEIGHT, weight, weights);
            floats sum = {0}, products = {0};
            FOR_VECTORS(i, n, s.length, {
                floats g = load_first(ts + i, n);
                if (transposed) g = padded(g * load_operand(w, i, n), n, 0);
                sum += g;
                products += padded(g * ((load_first(xs + i, n) - mean) * scale), n, 0);
            });
            plain += fold_lanes(sum, plus);
            weighted += fold_lanes(products, plus);
        }
        const float shift = p->center ? plain / loops->size : 0, slope = weighted / loops->size;
        FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
            const float *xs = fetch(loops, &s, X, x, input), *ts = fetch(loops, &s, TANGENT, t, tangents);
            operand w = fetch_operand(loops, &s, WEIGHT, weight, weights);
            float *to = place(loops, &s, OUT, out, output);
            FOR_VECTORS(i, n, s.length, {
                floats g = load_first(ts + i, n), factor = splat(scale);
                if (transposed) g *= load_operand(w, i, n);
                else factor *= load_operand(w, i, n);
                floats z = (load_first(xs + i, n) - mean) * scale;
                store_first(to + i, (g - shift - z * slope) * factor, n);
            });
            put(loops, &s, OUT, out, output);
        }
    }
}

/* Sums over `reduced` for every position of `kept`, into two results that are laid out as OUT.
 * Vectors run along `kept` with `columns`, else along `reduced`. A task is `chunk` positions. */
PLAN(standardize_transpose_plan, const void *t, *x; const float *mean, *variance;
     float *weighted, *plain; int64_t chunk, columns; double eps; nest kept, reduced;);

/* How many spans a float32 partial sum takes before it moves to a double. */
#define PARTIAL_SPANS 64

/* Adds the terms of span `s` of `loops`, moved by span `by` of `outer`. Vector i goes to i & mask. */
INLINE void add_terms(const standardize_transpose_plan *p, const nest *loops, const span *s,
                      const nest *outer, const span *by, float *restrict weighted,
                      float *restrict plain, const int64_t mask) {
    BUFFER(input);
    BUFFER(tangents);
    BUFFER(means);
    BUFFER(scales);
    const float *xs = fetch(loops, s, X, moved(outer, by, X, p->x), input);
    const float *ts = fetch(loops, s, TANGENT, moved(outer, by, TANGENT, p->t), tangents);
    operand mean = fetch_operand(loops, s, MEAN, moved(outer, by, MEAN, p->mean), means);
    operand scale = fetch_scale(loops, s, moved(outer, by, VARIANCE, p->variance), p->eps, scales);
    FOR_VECTORS(i, n, s->length, {
        floats g = load_first(ts + i, n);
        floats z = (load_first(xs + i, n) - load_operand(mean, i, n)) * load_operand(scale, i, n);
        store(weighted + (i & mask), load(weighted + (i & mask)) + padded(g * z, n, 0));
        store(plain + (i & mask), load(plain + (i & mask)) + g);
    });
}

static void sum_columns(const standardize_transpose_plan *p, const span *s) {
    BUFFER(weighted) = {0};
    BUFFER(plain) = {0};
    double totals[2][BLOCK] = {0};
    FOR_SPANS(row, &p->reduced, 0, p->reduced.size, 1) {
        add_terms(p, &p->kept, s, &p->reduced, &row, weighted, plain, -1);
        if (row.left % PARTIAL_SPANS != 1) continue;
        for (int64_t i = 0; i < s->length; i++) {
            totals[0][i] += weighted[i], totals[1][i] += plain[i];
            weighted[i] = plain[i] = 0;
        }
    }
    for (int64_t i = 0, at = s->at[OUT]; i < s->length; i++, at += p->kept.strides[0][OUT])
        p->weighted[at] = totals[0][i], p->plain[at] = totals[1][i];
}

static void sum_row(const standardize_transpose_plan *p, const span *row) {
    double totals[2] = {0};
    FOR_SPANS(s, &p->reduced, 0, p->reduced.size, BLOCK) {
        float weighted[LANES] = {0}, plain[LANES] = {0};
        add_terms(p, &p->reduced, &s, &p->kept, row, weighted, plain, 0);
        totals[0] += fold_lanes(load(weighted), plus), totals[1] += fold_lanes(load(plain), plus);
    }
    p->weighted[row->at[OUT]] = totals[0], p->plain[row->at[OUT]] = totals[1];
}

KERNEL(standardize_transpose, standardize_transpose_plan) {
    const int64_t longest = p->columns ? BLOCK : 1;
    FOR_SPANS(s, &p->kept, task * p->chunk, p->chunk, longest) {
        if (p->columns) sum_columns(p, &s);
        else sum_row(p, &s);
    }
}
