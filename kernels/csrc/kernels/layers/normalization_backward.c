/* The derivatives of normalisation. */
#include "normalization.h"

/* Reads each set of `reduced` twice: for two averages, then for the result. A task is `chunk` sets.
 * The mean and the variance lie alike, which frees an operand for the parameters' gradients.
 *
 * With `parameters`, which is how many a weight has, each task has two such runs of `sums` for its
 * part of those gradients. Along the innermost loop they lie side by side, or else they and the
 * weight stay put. */
PLAN(normalize_jacobian_plan, const void *t, *x; const real *mean, *variance, *weight; void *out;
     real *sums; int64_t chunk, center, transposed, parameters; double eps; nest kept, reduced;);

enum { SUMS = VARIANCE };

/* One set: where its operands start, and its statistics. */
typedef struct {
    const void *x, *t, *weight;
    void *out;
    real *sums, mean, scale;
} set;

/* Σ g and Σ g·z, with z the standardized input. */
typedef struct {
    double plain, weighted;
} totals;

/* Adds one span's terms to `found`, and leaves in `unsaved` those that belong to one parameter. */
INLINE void total_span(int type, const normalize_jacobian_plan *p, const set *at, const span *s,
                       totals *found, totals *unsaved) {
    BUFFER(input);
    BUFFER(tangents);
    BUFFER(weights);
    const nest *loops = &p->reduced;
    const void *xs = fetch_data(type, loops, s, X, at->x, input);
    const void *ts = fetch_data(type, loops, s, TANGENT, at->t, tangents);
    const operand w = fetch_operand(loops, s, WEIGHT, at->weight, weights);
    const real mean = at->mean, scale = at->scale;
    const int spread = p->parameters && loops->strides[0][SUMS];
    floats sum = {0}, products = {0};
    if (spread || (p->transposed && w.mask)) {
        real *restrict of_weight = at->sums + s->at[SUMS], *restrict of_bias = of_weight + p->parameters;
        FOR_VECTORS(i, n, s->length, {
            floats t = load_data(type, ts, i, n), factor = load_operand(w, i, n);
            floats product = t * ((load_data(type, xs, i, n) - mean) * scale);
            sum += padded(t * factor, n, 0);
            products += padded(product * factor, n, 0);
            if (spread) {
                store_first(of_weight + i, load_first(of_weight + i, n) + product, n);
                store_first(of_bias + i, load_first(of_bias + i, n) + t, n);
            }
        });
        found->plain += fold_lanes(sum, plus), found->weighted += fold_lanes(products, plus);
        return;
    }
    FOR_VECTORS(i, n, s->length, {
        floats t = load_data(type, ts, i, n);
        sum += t;
        products += padded(t * ((load_data(type, xs, i, n) - mean) * scale), n, 0);
    });
    const double plain = fold_lanes(sum, plus), weighted = fold_lanes(products, plus);
    const double factor = p->transposed ? w.floats[0] : 1;
    found->plain += factor * plain, found->weighted += factor * weighted;
    unsaved->plain += plain, unsaved->weighted += weighted;
}

INLINE totals total_set(int type, const normalize_jacobian_plan *p, const set *at) {
    const nest *loops = &p->reduced;
    totals found = {0}, unsaved = {0};
    for (span s = first_span(loops, 0, loops->size, BLOCK); s.length;) {
        const int64_t parameter = s.at[SUMS];
        total_span(type, p, at, &s, &found, &unsaved);
        next_span(loops, &s, BLOCK);
        if (!p->parameters || (s.length && s.at[SUMS] == parameter)) continue;
        at->sums[parameter] += unsaved.weighted, at->sums[p->parameters + parameter] += unsaved.plain;
        unsaved = (totals){0};
    }
    return found;
}

INLINE void project_set(int type, const normalize_jacobian_plan *p, const set *at, totals found) {
    BUFFER(input);
    BUFFER(tangents);
    BUFFER(weights);
    BUFFER(output);
    const nest *loops = &p->reduced;
    const int transposed = p->transposed;
    const int64_t next_x = next_set(&p->kept, loops, X), next_t = next_set(&p->kept, loops, TANGENT);
    const real mean = at->mean, scale = at->scale;
    const real shift = p->center ? found.plain / loops->size : 0, slope = found.weighted / loops->size;
    FOR_SPANS(s, loops, 0, loops->size, BLOCK) {
        const void *xs = fetch_data(type, loops, &s, X, at->x, input);
        const void *ts = fetch_data(type, loops, &s, TANGENT, at->t, tangents);
        const operand w = fetch_operand(loops, &s, WEIGHT, at->weight, weights);
        void *to = place_data(type, loops, &s, at->out, output);
        FOR_VECTORS(i, n, s.length, {
            prefetch_data(type, xs, i + next_x), prefetch_data(type, ts, i + next_t);
            floats g = load_data(type, ts, i, n), factor = splat(scale);
            if (transposed) g *= load_operand(w, i, n);
            else factor *= load_operand(w, i, n);
            floats z = (load_data(type, xs, i, n) - mean) * scale;
            store_data(type, to, i, multiply_add(z, splat(-slope), g - shift) * factor, n);
        });
        put_data(type, loops, &s, at->out, output);
    }
}

KERNEL(normalize_jacobian, normalize_jacobian_plan) {
    const nest *kept = &p->kept, *loops = &p->reduced;
    const int adjacent = is_adjacent(loops, X) && is_adjacent(loops, TANGENT) && is_adjacent(loops, OUT);
    real *sums = p->sums + 2 * task * p->parameters;
    fill_floats(sums, 0, 2 * p->parameters);
    FOR_SPANS(row, kept, task * p->chunk, p->chunk, 1) {
        const set at = {
            moved(kept, &row, X, p->x), moved(kept, &row, TANGENT, p->t),
            moved(kept, &row, WEIGHT, p->weight), moved(kept, &row, OUT, p->out), sums + row.at[SUMS],
            p->mean[row.at[MEAN]], 1 / LIBRARY(sqrt)(p->variance[row.at[MEAN]] + (real)p->eps)};
        WITH_DATA_TYPE(type, loops, adjacent, project_set(type, p, &at, total_set(type, p, &at)))
    }
}

/* Adds up the `parts` pairs of runs that `normalize_jacobian` left. A task is BLOCK parameters. */
PLAN(parts_plan, const real *sums; real *of_weight, *of_bias; int64_t parts, parameters;);

KERNEL(add_parts, parts_plan) {
    const int64_t first = task * BLOCK, count = least(BLOCK, p->parameters - first);
    for (int half = 0; half < 2; half++) {
        double total[BLOCK];
        memset(total, 0, count * sizeof *total);
        for (int64_t part = 0; part < p->parts; part++)
            for (int64_t i = 0; i < count; i++)
                total[i] += p->sums[(2 * part + half) * p->parameters + first + i];
        real *out = half ? p->of_bias : p->of_weight;
        for (int64_t i = 0; i < count; i++) out[first + i] = total[i];
    }
}

/* Sums over `reduced` for every position of `kept`, into two results that are laid out as OUT.
 * Vectors run along `kept` with `columns`, else along `reduced`. A task is `chunk` positions. */
PLAN(standardize_transpose_plan, const void *t, *x; const real *mean, *variance;
     real *weighted, *plain; int64_t chunk, columns; double eps; nest kept, reduced;);

/* How many spans a partial sum takes before it moves to a double. */
#define PARTIAL_SPANS 64

/* 1 / sqrt(variance + eps) over one span. */
INLINE operand fetch_scale(const nest *loops, const span *s, const void *base, real eps,
                           real *buffer) {
    operand variance = fetch_operand(loops, s, VARIANCE, base, buffer);
    FOR_VECTORS(i, n, variance.mask ? s->length : LANES,
                store(buffer + i, 1 / square_root(load_operand(variance, i, n) + eps)));
    return (operand){buffer, variance.mask};
}

/* Adds the terms of span `s` of `loops`, moved by span `by` of `outer`. Vector i goes to i & mask. */
INLINE void add_terms(const standardize_transpose_plan *p, const nest *loops, const span *s,
                      const nest *outer, const span *by, real *restrict weighted,
                      real *restrict plain, const int64_t mask) {
    BUFFER(input);
    BUFFER(tangents);
    BUFFER(means);
    BUFFER(scales);
    const real *xs = fetch(loops, s, X, moved(outer, by, X, p->x), input);
    const real *ts = fetch(loops, s, TANGENT, moved(outer, by, TANGENT, p->t), tangents);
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
        if (cancelled_among(row.left, 1)) return;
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
        if (cancelled_among(s.left, s.length)) return;
        real weighted[LANES] = {0}, plain[LANES] = {0};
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
