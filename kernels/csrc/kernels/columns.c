/* Normalisation of contiguous float32 (samples, rows, width) arrays, whose statistics run down the
 * columns, as they do with the channels last. Each table has a value for each sample and column.
 * A task is one of a sample's `parts`, of `part` rows each. */
#include "vector.h"

#define STRIP 64
#define ROWS 64

/* With d = x - shift, and u = `t`, or d if `squares`: sums[task] is the sums of u, then of u·d. */
PLAN(column_sums_plan, const float *t, *x, *shift; double *sums;
     int64_t rows, width, part, parts, squares;);

KERNEL(column_sums, column_sums_plan) {
    const int64_t width = p->width, sample = task / p->parts, squares = p->squares;
    const int64_t first = task % p->parts * p->part, end = least(first + p->part, p->rows);
    double *sums = p->sums + 2 * task * width;
    memset(sums, 0, 2 * width * sizeof *sums);
    for (int64_t top = first; top < end; top += ROWS)
        for (int64_t left = 0; left < width; left += STRIP * LANES) {
            const int64_t count = least(STRIP * LANES, width - left);
            const float *shift = p->shift + sample * width + left;
            floats plain[STRIP], products[STRIP];
            fill_floats((float *)plain, 0, count), fill_floats((float *)products, 0, count);
            for (int64_t row = top; row < least(top + ROWS, end); row++) {
                const int64_t at = (sample * p->rows + row) * width + left;
                const float *x = p->x + at, *t = p->t + at;
                FOR_VECTORS(i, n, count, {
                    floats d = load_first(x + i, n) - load_first(shift + i, n);
                    floats u = squares ? d : load_first(t + i, n);
                    plain[i / LANES] += u;
                    products[i / LANES] = multiply_add(u, d, products[i / LANES]);
                });
            }
            for (int64_t i = 0; i < count; i++) {
                sums[left + i] += ((float *)plain)[i];
                sums[width + left + i] += ((float *)products)[i];
            }
        }
}

/* out = (x - shift)·slope + offset, plus t·gain if `adds`. `tables` has those four, in that order. */
PLAN(column_affine_plan, const float *t, *x, *tables; float *out;
     int64_t samples, rows, width, part, parts, adds;);

KERNEL(column_affine, column_affine_plan) {
    const int64_t width = p->width, sample = task / p->parts, table = p->samples * width;
    const int64_t first = task % p->parts * p->part, adds = p->adds;
    const float *shift = p->tables + sample * width, *slope = shift + table;
    const float *offset = slope + table, *gain = offset + table;
    for (int64_t row = first; row < least(first + p->part, p->rows); row++) {
        const int64_t at = (sample * p->rows + row) * width;
        const float *x = p->x + at, *t = p->t + at;
        float *out = p->out + at;
        FOR_VECTORS(i, n, width, {
            floats d = load_first(x + i, n) - load_first(shift + i, n);
            floats v = multiply_add(d, load_first(slope + i, n), load_first(offset + i, n));
            if (adds) v = multiply_add(load_first(t + i, n), load_first(gain + i, n), v);
            store_first(out + i, v, n);
        });
    }
}
