/* Cholesky factors of contiguous n × n matrices, worked out in double precision. A task is `chunk` of
 * them. `failed` is set if one is not positive definite, and a NaN is passed on. */
#include <complex.h>
#include <math.h>

#include "kernel.h"

#define MOST_ROWS 16
EXPORT(cholesky, MOST_ROWS)

PLAN(cholesky_plan, const void *x; void *out; int32_t *failed; int64_t n, count, chunk;);

#define CHOLESKY(dtype, type, wide, conjugate)                                                \
    KERNEL(cholesky_##dtype, cholesky_plan) {                                                 \
        const int64_t n = p->n;                                                               \
        wide factor[MOST_ROWS][MOST_ROWS];                                                    \
        FOR_SHARE(matrix, p->chunk, p->count) {                                               \
            const type *x = (const type *)p->x + matrix * n * n;                              \
            type *out = (type *)p->out + matrix * n * n;                                      \
            for (int64_t j = 0; j < n; j++) {                                                 \
                double root = 0;                                                              \
                for (int64_t i = j; i < n; i++) {                                             \
                    wide rest = x[i * n + j];                                                 \
                    for (int64_t k = 0; k < j; k++) rest -= factor[i][k] * conjugate(factor[j][k]); \
                    if (i == j && creal(rest) <= 0) __atomic_store_n(p->failed, 1, __ATOMIC_RELAXED); \
                    if (i == j) root = sqrt(creal(rest));                                     \
                    out[j * n + i] = 0;                                                       \
                    out[i * n + j] = factor[i][j] = i == j ? root : rest / root;              \
                }                                                                             \
            }                                                                                 \
        }                                                                                     \
    }

CHOLESKY(float32, float, double, +)
CHOLESKY(float64, double, double, +)
CHOLESKY(complex64, float complex, double complex, conj)
CHOLESKY(complex128, double complex, double complex, conj)
