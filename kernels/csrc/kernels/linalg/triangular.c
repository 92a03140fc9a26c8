/* Triangular systems by single-threaded BLAS. The row-major `out` starts as the right-hand sides.
 *
 * `trsm` and `trsv` are the addresses of CBLAS functions for `type`. `a` is row-major, or with
 * `transposed` column-major, and `leading` apart. `batch` steps through a and out.
 * A task is `strip` columns of `chunk` systems. */
#include "nest.h"

enum { ROW_MAJOR = 101, AS_IS = 111, UPPER = 121, LOWER = 122, NOT_UNIT = 131, LEFT = 141 };
enum { OF_FLOAT32, OF_FLOAT64, OF_COMPLEX64, OF_COMPLEX128 };
EXPORT(triangular, OF_FLOAT32, OF_FLOAT64, OF_COMPLEX64, OF_COMPLEX128)

PLAN(triangular_plan, const char *a; char *out;
     int64_t trsm, trsv, type, itemsize, rows, columns, strip, chunk, upper, unit, transposed, leading;
     nest batch;);

/* The types differ only in how they pass the factor of one. */
#define TRSM(one)                                                                                       \
    ((void (*)(int, int, int, int, int, int, int, __typeof__(one), const void *, int, void *, int))p->trsm)( \
        ROW_MAJOR, LEFT, triangle, form, diagonal, p->rows, width, one, a, p->leading, out, p->columns)

KERNEL(solve_triangular, triangular_plan) {
    void (*trsv)(int, int, int, int, int, const void *, int, void *, int) = (void *)p->trsv;
    const int64_t strips = ceil_div(p->columns, p->strip), first = task % strips * p->strip;
    const int triangle = p->upper != p->transposed ? UPPER : LOWER, form = AS_IS + p->transposed;
    const int diagonal = NOT_UNIT + p->unit, width = least(p->strip, p->columns - first);
    const float single_one[] = {1, 0};
    const double double_one[] = {1, 0};
    FOR_SPANS(s, &p->batch, task / strips * p->chunk, p->chunk, 1) {
        const char *a = p->a + s.at[0] * p->itemsize;
        char *out = p->out + (s.at[1] + first) * p->itemsize;
        if (p->columns == 1) trsv(ROW_MAJOR, triangle, form, diagonal, p->rows, a, p->leading, out, 1);
        else if (p->type == OF_FLOAT32) TRSM(1.f);
        else if (p->type == OF_FLOAT64) TRSM(1.);
        else if (p->type == OF_COMPLEX64) TRSM(&single_one[0]);
        else TRSM(&double_one[0]);
    }
}
