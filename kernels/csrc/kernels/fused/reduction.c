/* Sums, maxima and minima over the `reduced` loops, for every position of the `kept` ones.
 *
 * The reduced elements are cut into parts of `part` elements, and the result of part k goes
 * k·part_stride further into `out`, for a second pass to finish. Results are divided by `divisor`.
 * A task is one part of `chunk` kept positions.
 *
 * The elements are those of the first array of `ops`, or if it has any ops, its values, which
 * are then worked out `ahead` or more at a time. Array number `out` is the output, which is
 * int64_t for a sum that `counts` booleans.
 *
 * Where short rows of columns follow each other, `fold` of them are taken as one. */
#include "fused_ops.h"
#include "kernels/cells.h"
#include "kernels/polling.h"

enum { X, OUT };

PLAN(reduce_plan, fused_ops ops; int64_t out, ahead, chunk, part, part_stride, counts, fold;
     double divisor; nest kept, reduced;);

typedef floats (*combiner)(floats, floats);

/* How many rows a partial result takes before it moves to the total. */
#define ROWS 64

/* A total is more precise than its parts, so that long sums do not drift. For doubles that takes
 * Neumaier's summation, whose steps overflow only if the sum does. An infinite one has no excess. */
typedef struct {
    double value;
    BY_PRECISION(, double excess;)
} total;

INLINE total combined(total t, real part, combiner combine) {
    if (combine != plus) {
        const int stays = (combine == maximum ? t.value > part : t.value < part) | (t.value != t.value);
        return (total){stays ? t.value : part};
    }
#if defined(DOUBLE_PRECISION)
    const int leads = fabs(part) > fabs(t.value);
    const double sum = t.value + part, larger = leads ? part : t.value, smaller = leads ? t.value : part;
    return (total){sum, isfinite(sum) ? t.excess + (sum - larger - smaller) : 0};
#else
    return (total){t.value + part};
#endif
}

/* The fused kernel's values that are at hand. */
typedef struct {
    BUFFER(values);
    int64_t begin, end;
} lookahead;

/* The elements in span `s` of `loops`, moved by span `by` of `outer`. */
INLINE const real *elements(const reduce_plan *p, const nest *loops, const span *s,
                             const nest *outer, const span *by, lookahead *w) {
    if (!has_ops(&p->ops))
        return fetch(loops, s, X, moved(outer, by, X, p->ops.arrays[0]), w->values);
    int64_t at = s->at[X] + by->at[X];
    if (at < w->begin || at + s->length > w->end) {
        int64_t count = least(most(s->length, p->ahead), p->ops.table->size - at);
        apply_ops(&p->ops, w->values, count, at, 1, count, count);
        w->begin = at, w->end = at + count;
    }
    return w->values + (at - w->begin);
}

INLINE real reduce_run(const real *from, int64_t length, combiner combine, real identity) {
    floats result = splat(identity), other = result; /* two in turn hide the latency */
    FOR_VECTORS(i, n, length, {
        floats next = combine(other, padded(load_first(from + i, n), n, identity));
        other = result;
        result = next;
    });
    return fold_lanes(combine(result, other), combine);
}

/* With `columns`, neighbouring results share a vector; else the elements of one result do. */
INLINE void reduce(const reduce_plan *p, int64_t task, combiner combine, real identity, int columns) {
    lookahead input;
    input.begin = input.end = 0;
    BUFFER(partial);
    total totals[BLOCK];
    int64_t chunks = ceil_div(p->kept.size, p->chunk), part = task / chunks;
    /* Then the partial results are the whole, and need no totals. */
    const int is_brief = columns && p->fold == 1 && p->reduced.size <= ROWS && !p->counts;
    /* Rows of one span each are taken many at a time, and share the cost of starting and finishing. */
    const int has_short_rows = p->reduced.rank == 1 && p->reduced.size <= BLOCK;
    FOR_SPANS(kept, &p->kept, task % chunks * p->chunk, p->chunk, columns || has_short_rows ? BLOCK : 1) {
        for (int64_t i = 0; !is_brief && i < kept.length; i++) totals[i] = (total){identity};
        int64_t rows = 0;
        FOR_SPANS(s, &p->reduced, part * p->part, p->part, columns ? p->fold : BLOCK) {
            if (cancelled_among(s.left, s.length)) return;
            if (columns && p->fold > 1) {
                const int64_t width = p->fold * kept.length;
                span run = kept;
                run.length *= s.length;
                const real *from = elements(p, &p->kept, &run, &p->reduced, &s, &input);
                if (!rows) for (int64_t i = 0; i < width; i += LANES) store(partial + i, splat(identity));
                FOR_VECTORS(i, n, run.length, store(partial + i,
                    combine(load(partial + i), padded(load_first(from + i, n), n, identity))));
                if (++rows < ROWS && s.left > s.length) continue;
                for (int64_t at = rows = 0; at < width; at += kept.length)
                    for (int64_t i = 0; i < kept.length; i++)
                        totals[i] = combined(totals[i], partial[at + i], combine);
            } else if (columns) {
                const real *from = elements(p, &p->kept, &kept, &p->reduced, &s, &input);
                /* The CPU does not foresee the jump to the next row of a strip. */
                const int64_t next = sizeof(real) * p->reduced.strides[0][X];
                FOR_VECTORS(i, n, kept.length, {
                    floats v = load_first(from + i, n);
                    prefetch(from + i, next);
                    store(partial + i, rows ? combine(load(partial + i), v) : v);
                });
                if ((++rows < ROWS && s.left > 1) || is_brief) continue;
                for (int64_t i = rows = 0; i < kept.length; i++)
                    totals[i] = combined(totals[i], partial[i], combine);
            } else {
                span row = {.at[X] = kept.at[X]};
                for (int64_t i = 0; i < kept.length; i++, row.at[X] += p->kept.strides[0][X]) {
                    const real *from = elements(p, &p->reduced, &s, &p->kept, &row, &input);
                    totals[i] = combined(totals[i], reduce_run(from, s.length, combine, identity), combine);
                }
            }
        }
        void *out = p->ops.arrays[p->out];
        const int64_t at = kept.at[OUT] + part * p->part_stride, stride = p->kept.strides[0][OUT];
        if (combine == plus && p->counts) {
            for (int64_t i = 0; i < kept.length; i++) ((int64_t *)out)[at + i * stride] = totals[i].value;
            continue;
        }
        const real divisor = p->divisor;
        if (is_brief && combine == plus)
            for (int64_t i = 0; i < kept.length; i += LANES) store(partial + i, (load(partial + i) + 0) / divisor);
        for (int64_t i = 0; !is_brief && i < kept.length; i++)
            partial[i] = (real)((totals[i].value - BY_PRECISION(0, totals[i].excess)) / p->divisor);
        scatter_floats(partial, out, p->kept.types[OUT], at, stride, kept.length);
    }
}

/* The input is `size` elements in cells of (length, width), each of which gives `width` results. */
PLAN(reduce_cells_plan, fused_ops ops; int64_t out, x_type, out_type, size, run, chunk, length, width;
     double divisor;);

EXPORT(cells, MOST_RUN)

INLINE void reduce_cells(const reduce_cells_plan *p, int64_t task, combiner combine, real identity) {
    cell_block b;
    const int64_t length = p->length, width = p->width, run = p->run;
    const real divisor = p->divisor;
    FOR_CELL_BLOCKS(at, count, p) {
        if (has_ops(&p->ops)) {
            apply_ops(&p->ops, b.flat, count, at, 1, count, count);
            spread_cells(&b, b.flat, run, count);
        } else load_cells(&b, p->ops.arrays[0], p->x_type, at, run, count);
        floats *to = b.vectors;
        for (const floats *cell = b.vectors; cell < b.vectors + run; cell += length * width)
            for (int64_t column = 0; column < width; column++) {
                floats result = splat(identity), other = result;
                for (int64_t i = 0; i < length; i++) {
                    floats next = combine(other, cell[i * width + column]);
                    other = result;
                    result = next;
                }
                result = combine(result, other);
                *to++ = divisor == 1 ? result : result / divisor;
            }
        store_cells(&b, p->ops.arrays[p->out], p->out_type, at / length, run / length, count / length);
    }
}

#define REDUCTION(name, combine, identity)                                          \
    KERNEL(name##_cells, reduce_cells_plan) { reduce_cells(p, task, combine, identity); } \
    KERNEL(name##_rows, reduce_plan) { reduce(p, task, combine, identity, 0); }     \
    KERNEL(name##_columns, reduce_plan) { reduce(p, task, combine, identity, 1); }

REDUCTION(sum, plus, 0)
REDUCTION(max, maximum, -INFINITY)
REDUCTION(min, minimum, INFINITY)
