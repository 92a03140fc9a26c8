/* Products of so few terms that the time goes into storing, so results are written a whole row at a
 * time. Their sums have the same bits as those of tile.h. */
#include "results.h"

/* Rows that share each load of `b`. */
#define GANG 4
EXPORT(shallow, GANG)

/* The operands of `batch` are `a` and `b`. The columns of `b` are adjacent, and `out` is contiguous.
 * A task is `chunk` gangs of rows. */
PLAN(shallow_plan, const float *a, *b; float *out;
     int64_t rows, columns, terms, row_step, a_step, b_step, chunk; nest batch; fused_ops epilogue;);

INLINE void multiply_rows(const shallow_plan *p, const float *a, const float *b, float *out, const int rows) {
    const int64_t columns = p->columns, terms = p->terms, row_step = p->row_step;
    const int64_t a_step = p->a_step, b_step = p->b_step;
    FOR_VECTORS(i, n, columns, {
        floats sums[GANG] = {0};
        for (int64_t k = 0; k < terms; k++) {
            const floats factor = load_first(b + k * b_step + i, n);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r] = multiply_add(splat(a[r * row_step + k * a_step]), factor, sums[r]);
        }
        UNROLL for (int r = 0; r < rows; r++) store_first(out + r * columns + i, sums[r] + 0, n);
    });
}

KERNEL(shallow_product, shallow_plan) {
    const int64_t gangs = ceil_div(p->rows, GANG);
    FOR_SHARE(gang, p->chunk, gangs * p->batch.size) {
        const span item = first_span(&p->batch, gang / gangs, 1, 1);
        const int64_t row = gang % gangs * GANG, rows = least(GANG, p->rows - row);
        const int64_t at = (gang / gangs * p->rows + row) * p->columns;
        const float *a = p->a + item.at[0] + row * p->row_step, *b = p->b + item.at[1];
        if (rows == GANG) multiply_rows(p, a, b, p->out + at, GANG);
        else for (int64_t r = 0; r < rows; r++)
            multiply_rows(p, a + r * p->row_step, b, p->out + at + r * p->columns, 1);
        if (has_ops(&p->epilogue))
            apply_to_results(&p->epilogue, (result_runs){p->out, FLOAT32, at, p->columns, rows, p->columns});
    }
}
