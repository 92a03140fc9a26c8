/* Products, and the places of running extremes. */
#include <complex.h>

#include "kernels/along.h"

/* Products that grow side by side along one lane, so that none waits for another. */
#define STRANDS 32

/* Runs `statement` for each `term`, element i of lane k. The loop over k is in vectors if it can be. */
#define FOR_TERMS(type, count, lane, statement)            \
    FOR_POLLED(i, 0, length)                               \
        for (int64_t k = 0; k < count; k++) {              \
            const type term = x[i * x_step + k * (lane)];  \
            statement;                                     \
        }

#define FOLD(name, type, out_type, ...)                                                   \
    KERNEL(name, along_plan) {                                                            \
        const int64_t x_lane = p->lanes.strides[0][0], out_lane = p->lanes.strides[0][1]; \
        const int64_t length = p->length, x_step = p->x_step;                             \
        FOR_SPANS(s, &p->lanes, task * p->chunk, p->chunk, x_lane == 1 ? WIDE : ABREAST) {\
            const type *restrict x = (const type *)p->x + s.at[0];                        \
            out_type *restrict out = (out_type *)p->out + s.at[1];                        \
            const int64_t count = s.length;                                               \
            __VA_ARGS__                                                                   \
        }                                                                                 \
    }

#define BY_LANES(type, statement)                          \
    if (x_lane == 1) FOR_TERMS(type, count, 1, statement)  \
    else FOR_TERMS(type, count, x_lane, statement)

/* A NaN beats all. `order` compares a term with the best so far. */
#define BEATS(order) ((term order best[k]) | (term != term))

/* The last place so far wins. */
#define RUNNING(name, type, order)                                                 \
    FOLD(name, type, int64_t,                                                      \
        type best[WIDE];                                                           \
        int64_t found[WIDE];                                                       \
        const int64_t out_step = p->out_step;                                      \
        for (int64_t k = 0; k < count; k++) best[k] = x[k * x_lane], found[k] = 0; \
        BY_LANES(type, const int wins = BEATS(order); best[k] = wins ? term : best[k]; \
                 out[i * out_step + k * out_lane] = found[k] = wins ? i : found[k]))

#define EXTREMES(dtype, type)                   \
    RUNNING(running_max_##dtype, type, >=)      \
    RUNNING(running_min_##dtype, type, <=)

EXTREMES(float32, float)
EXTREMES(float64, double)
EXTREMES(int32, int32_t)
EXTREMES(int64, int64_t)

/* C's own complex product would check each result for infinities to recover, as NumPy does not. */
INLINE double complex complex_times(double complex a, double complex b) {
    return __builtin_complex(creal(a) * creal(b) - cimag(a) * cimag(b),
                             creal(a) * cimag(b) + cimag(a) * creal(b));
}

#define TIMES(a, b) ((a) * (b))

#define PRODUCT(dtype, type, total, times)                                              \
    static total strands_##dtype(const type *x, int64_t length) {                       \
        total held[STRANDS], result = 1;                                                \
        int64_t i = 0;                                                                  \
        for (int k = 0; k < STRANDS; k++) held[k] = 1;                                  \
        for (; i + STRANDS <= length; i += STRANDS)                                     \
            for (int k = 0; k < STRANDS; k++) held[k] = times(held[k], x[i + k]);       \
        for (int k = 0; k < STRANDS; k++) result = times(result, held[k]);              \
        for (; i < length; i++) result = times(result, x[i]);                           \
        /* Strands may overflow or vanish where the product in order does not. */       \
        if (isnormal(fabs(creal(result)) + fabs(cimag(result)))) return result;         \
        total in_order = 1;                                                             \
        for (i = 0; i < length && in_order == in_order; i++)                            \
            if (in_order = times(in_order, x[i]), in_order == 0 && result == 0) return result; \
        return in_order;                                                                \
    }                                                                                   \
    FOLD(prod_##dtype, type, type,                                                      \
        total held[WIDE];                                                               \
        const int along = x_step == 1 && length >= 4 * STRANDS;                         \
        for (int64_t k = 0; k < count; k++) held[k] = along ? strands_##dtype(x + k * x_lane, length) : 1; \
        if (!along) { BY_LANES(type, held[k] = times(held[k], term)) }                  \
        for (int64_t k = 0; k < count; k++) out[k * out_lane] = (type)held[k];)

PRODUCT(float32, float, double, TIMES)
PRODUCT(float64, double, double, TIMES)
PRODUCT(complex64, float complex, double complex, complex_times)
PRODUCT(complex128, double complex, double complex, complex_times)
