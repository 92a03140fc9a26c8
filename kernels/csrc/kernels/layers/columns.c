/* Normalisation of contiguous (samples, rows, width) arrays, whose statistics run down the
 * columns, as they do with the channels last. Each table has a value for each sample and column.
 * A task is one of a sample's `parts`, of `part` rows each. */
#include "kernels/element_types.h"

#define STRIP 64
#define ROWS 64
/* Rows that are walked side by side, so that a table's vector is loaded once for them all. */
#define GANG 4

/* Runs the statement for gangs of rows from `begin` to `end`, with their number a constant. */
#define FOR_GANGS(row, rows, begin, end, ...)                                       \
    do {                                                                            \
        int64_t row = (begin), stop_ = (end);                                       \
        for (const int rows = GANG; row + rows <= stop_; row += rows) { __VA_ARGS__; } \
        for (const int rows = 1; row < stop_; row++) { __VA_ARGS__; }               \
    } while (0)

/* With d = x - shift, and u = `t`, or d if `squares`: sums[task] is the sums of u, then of u·d. */
PLAN(column_sums_plan, const void *t, *x; const real *shift; double *sums;
     int64_t type, rows, width, part, parts, squares;);

INLINE void add_rows(int type, const void *t, const void *x, const real *shift, floats *plain,
                     floats *products, int64_t count, int64_t width, int rows, int squares) {
    FOR_VECTORS(i, n, count, {
        floats centre = load_first(shift + i, n), sum = plain[i / LANES], product = products[i / LANES];
        UNROLL for (int r = 0; r < rows; r++) {
            prefetch(x, size_of(type) * ((r + GANG) * width + i));
            if (!squares) prefetch(t, size_of(type) * ((r + GANG) * width + i));
            floats d = load_data(type, x, r * width + i, n) - centre;
            floats u = squares ? d : load_data(type, t, r * width + i, n);
            sum += u;
            product = multiply_add(u, d, product);
        }
        plain[i / LANES] = sum, products[i / LANES] = product;
    });
}

KERNEL(column_sums, column_sums_plan) {
    const int64_t width = p->width, sample = task / p->parts, squares = p->squares;
    const int64_t first = task % p->parts * p->part, end = least(first + p->part, p->rows);
    double *sums = p->sums + 2 * task * width;
    memset(sums, 0, 2 * width * sizeof *sums);
    for (int64_t top = first; top < end; top += ROWS)
        for (int64_t left = 0; left < width; left += STRIP * LANES) {
            const int64_t count = least(STRIP * LANES, width - left);
            const real *shift = p->shift + sample * width + left;
            floats plain[STRIP], products[STRIP];
            fill_floats((real *)plain, 0, count), fill_floats((real *)products, 0, count);
            FOR_GANGS(row, rows, top, least(top + ROWS, end), {
                const int64_t at = (sample * p->rows + row) * width + left;
                WITH_TYPE(type, p->type, add_rows(type, element_at(type, p->t, at), element_at(type, p->x, at),
                                                  shift, plain, products, count, width, rows, squares))
            });
            for (int64_t i = 0; i < count; i++) {
                sums[left + i] += ((real *)plain)[i];
                sums[width + left + i] += ((real *)products)[i];
            }
        }
}

/* out = (x - shift)·slope + offset, plus t·gain if `adds`. `tables` has those four, in that order. */
PLAN(column_affine_plan, const void *t, *x; const real *tables; void *out;
     int64_t type, samples, rows, width, part, parts, adds;);

KERNEL(column_affine, column_affine_plan) {
    const int64_t width = p->width, sample = task / p->parts, table = p->samples * width;
    const int64_t first = task % p->parts * p->part, end = least(first + p->part, p->rows), adds = p->adds;
    const real *shift = p->tables + sample * width, *slope = shift + table;
    const real *offset = slope + table, *gain = offset + table;
    const void *x = p->x, *t = p->t;
    void *out = p->out;
    WITH_TYPE(type, p->type, for (int64_t row = first; row < end; row++) {
        const int64_t at = (sample * p->rows + row) * width;
        FOR_VECTORS(i, n, width, {
            floats d = load_data(type, x, at + i, n) - load_first(shift + i, n);
            floats v = multiply_add(d, load_first(slope + i, n), load_first(offset + i, n));
            if (adds) v = multiply_add(load_data(type, t, at + i, n), load_first(gain + i, n), v);
            store_data(type, out, at + i, v, n);
        });
    })
}
