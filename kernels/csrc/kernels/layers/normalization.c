/* Normalisation. */
#include "kernels/cells.h"
#include "normalization.h"

/* Rescales one span, and prefetches `ahead` of it. `scale` is 1 / sqrt(variance + eps). */
INLINE void rescale(int type, const nest *loops, const span *s, const void *x, real mean, real scale,
                    const void *weight, const void *bias, void *out, int64_t ahead) {
    BUFFER(input);
    BUFFER(weights);
    BUFFER(biases);
    BUFFER(output);
    const void *from = fetch_data(type, loops, s, X, x, input);
    operand w = fetch_operand(loops, s, WEIGHT, weight, weights);
    operand b = fetch_operand(loops, s, BIAS, bias, biases);
    void *to = place_data(type, loops, s, out, output);
    FOR_VECTORS(i, n, s->length, {
        prefetch_data(type, from, i + ahead);
        floats centred = load_data(type, from, i, n) - mean, factor = scale * load_operand(w, i, n);
        store_data(type, to, i, multiply_add(centred, factor, load_operand(b, i, n)), n);
    });
    put_data(type, loops, s, out, output);
}

typedef struct {
    double first, second;
} moments;

/* The means of x - shift and of its square. Spans add up in double, so long rows do not drift. */
INLINE moments moments_about(int type, const nest *loops, const void *x, real shift) {
    BUFFER(input);
    moments total = {0};
    FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
        if (cancelled_among(s.left, s.length)) break;
        const void *from = fetch_data(type, loops, &s, X, x, input);
        floats sum = {0}, squares = {0}, others = {0}; /* two in turn hide the latency */
        FOR_VECTORS(i, n, s.length, {
            floats v = padded(load_data(type, from, i, n) - shift, n, 0);
            floats next = multiply_add(v, v, others);
            others = squares;
            squares = next;
            sum += v;
        });
        total.first += fold_lanes(sum, plus);
        total.second += fold_lanes(squares + others, plus);
    }
    return (moments){total.first / loops->size, total.second / loops->size};
}

/* Takes each statistic over `reduced`, for every position of `kept`. A task is `chunk` of those. */
PLAN(normalize_plan, const void *x, *weight, *bias; void *out; real *mean, *variance;
     int64_t chunk, center; double eps; nest kept, reduced;);

INLINE void normalize_sets(int type, const normalize_plan *p, int64_t task) {
    const nest *kept = &p->kept, *loops = &p->reduced;
    FOR_SPANS(row, kept, task * p->chunk, p->chunk, 1) {
        const void *x = moved(kept, &row, X, p->x);
        const moments raw = moments_about(type, loops, x, 0);
        const double mean = p->center ? raw.first : 0;
        double variance = raw.second - mean * mean;
        /* That difference will do unless it overflowed, or lost more than a bit. */
        if (p->center && !(mean * mean <= variance && variance < INFINITY))
            variance = moments_about(type, loops, x, mean).second;
        p->mean[row.at[MEAN]] = mean;
        p->variance[row.at[VARIANCE]] = variance;
        const real scale = 1 / LIBRARY(sqrt)((real)variance + (real)p->eps);
        FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
            if (cancelled_among(s.left, s.length)) return;
            rescale(type, loops, &s, x, mean, scale,
                    moved(kept, &row, WEIGHT, p->weight), moved(kept, &row, BIAS, p->bias),
                    moved(kept, &row, OUT, p->out), next_set(kept, loops, X));
        }
    }
}

KERNEL(normalize, normalize_plan) {
    const nest *loops = &p->reduced;
    WITH_DATA_TYPE(type, loops, is_adjacent(loops, X) && is_adjacent(loops, OUT),
                   normalize_sets(type, p, task))
}

/* For short rows of `length`, which all have the same weights and biases. */
PLAN(normalize_cells_plan, const void *x; const real *weight, *bias; void *out; real *mean, *variance;
     int64_t type, size, run, chunk, length, weight_step, bias_step, center; double eps;);

KERNEL(normalize_cells, normalize_cells_plan) {
    cell_block b, statistics;
    floats variances[MOST_RUN];
    const int64_t length = p->length, rows = p->run / length;
    FOR_CELL_BLOCKS(at, count, p) {
        load_cells(&b, p->x, p->type, at, p->run, count);
        for (int64_t row = 0; row < rows; row++) {
            floats *x = b.vectors + row * length, mean = {0}, squares = {0};
            if (p->center) for (int64_t i = 0; i < length; i++) mean += x[i];
            mean /= (real)length;
            for (int64_t i = 0; i < length; i++) squares = multiply_add(x[i] - mean, x[i] - mean, squares);
            statistics.vectors[row] = mean, variances[row] = squares / (real)length;
            const floats scale = 1 / square_root(variances[row] + (real)p->eps);
            for (int64_t i = 0; i < length; i++)
                x[i] = multiply_add(x[i] - mean, scale * p->weight[i * p->weight_step],
                                    splat(p->bias[i * p->bias_step]));
        }
        store_cells(&b, p->out, p->type, at, p->run, count);
        store_cells(&statistics, p->mean, REAL, at / length, rows, count / length);
        memcpy(statistics.vectors, variances, rows * sizeof(floats));
        store_cells(&statistics, p->variance, REAL, at / length, rows, count / length);
    }
}
