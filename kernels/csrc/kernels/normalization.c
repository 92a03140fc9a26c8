/* Normalisation. `x` and `out` may have any float type; statistics and parameters are float32. */
#include "nest.h"

/* The operands of both kernels' nests. */
enum { X, OUT, WEIGHT, BIAS, MEAN, VARIANCE };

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

/* With the statistics given. A task is `chunk` elements. */
PLAN(standardize_plan, const void *x, *mean, *variance, *weight, *bias; void *out; int64_t chunk;
     double eps; nest loops;);

KERNEL(standardize, standardize_plan) {
    BUFFER(means);
    BUFFER(scales);
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {
        operand mean = fetch_operand(&p->loops, &s, MEAN, p->mean, means);
        operand variance = fetch_operand(&p->loops, &s, VARIANCE, p->variance, scales);
        FOR_VECTORS(i, n, variance.mask ? s.length : LANES,
                    store(scales + i, 1 / square_root(load_operand(variance, i, n) + (float)p->eps)));
        operand scale = {scales, variance.mask};
        rescale(&p->loops, &s, p->x, mean, scale, p->weight, p->bias, p->out);
    }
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
