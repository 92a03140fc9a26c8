/* Matrix products by single-threaded BLAS, on tiles of a row-major result.
 *
 * `gemm` and `gemv` are the addresses of CBLAS functions. An operand is row-major, or with
 * `*_transposed` column-major, and `*_leading` apart. `batch` steps through a, b and out.
 * A task is one tile of `chunk` products, and a call of BLAS takes `tile_depth` of its terms. */
#include "nest.h"
#include "kernels/polling.h"

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

PLAN(matmul_plan, const void *a, *b; void *out;
     int64_t gemm, gemv, rows, columns, depth, tile_rows, tile_columns, tile_depth, chunk;
     int64_t a_transposed, a_leading, b_transposed, b_leading; nest batch;);

#define MATMUL(name, real)                                                                        \
    KERNEL(name, matmul_plan) {                                                                   \
        void (*gemm)(int, int, int, int, int, int, real, const real *, int, const real *, int,    \
                     real, real *, int) = (void *)p->gemm;                                        \
        void (*gemv)(int, int, int, int, real, const real *, int, const real *, int, real,        \
                     real *, int) = (void *)p->gemv;                                              \
        int64_t across = ceil_div(p->columns, p->tile_columns);                                   \
        int64_t tiles = across * ceil_div(p->rows, p->tile_rows);                                 \
        int64_t row = task % tiles / across * p->tile_rows;                                       \
        int64_t column = task % across * p->tile_columns;                                         \
        int m = least(p->tile_rows, p->rows - row);                                               \
        int n = least(p->tile_columns, p->columns - column);                                      \
        int ta = p->a_transposed, tb = p->b_transposed, lda = p->a_leading, ldb = p->b_leading;   \
        FOR_SPANS(s, &p->batch, task / tiles * p->chunk, p->chunk, 1)                             \
            for (int64_t term = 0; term < p->depth; term += p->tile_depth) {                      \
                if (term && pool_cancelled()) return;                                             \
                const real *a = (const real *)p->a + s.at[0] + row * (ta ? 1 : lda);              \
                const real *b = (const real *)p->b + s.at[1] + column * (tb ? ldb : 1);           \
                a += term * (ta ? lda : 1), b += term * (tb ? 1 : ldb);                           \
                real *out = (real *)p->out + s.at[2] + row * p->columns + column, kept = term > 0;\
                int k = least(p->tile_depth, p->depth - term);                                    \
                if (p->rows == 1)                                                                 \
                    gemv(ROW_MAJOR, tb ? AS_IS : TRANSPOSED, tb ? n : k, tb ? k : n, 1, b, ldb, a,\
                         ta ? lda : 1, kept, out, 1);                                             \
                else if (p->columns == 1)                                                         \
                    gemv(ROW_MAJOR, ta ? TRANSPOSED : AS_IS, ta ? k : m, ta ? m : k, 1, a, lda, b,\
                         tb ? 1 : ldb, kept, out, 1);                                             \
                else                                                                              \
                    gemm(ROW_MAJOR, AS_IS + ta, AS_IS + tb, m, n, k, 1, a, lda, b, ldb, kept, out,\
                         p->columns);                                                             \
            }                                                                                     \
    }

MATMUL(blas_float32, float)
MATMUL(blas_float64, double)
