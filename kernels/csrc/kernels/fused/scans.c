/* Running sums and products. Terms are taken in order, and floats are combined in double, as the
 * reference does. */
#include "kernels/along.h"

#define SCAN_LANES(total, next, count, x_lane, out_lane)                   \
    {                                                                              \
        total held[WIDE];                                                          \
        for (int64_t k = 0; k < count; k++) held[k] = out[k * out_lane] = x[k * x_lane]; \
        FOR_POLLED(i, 1, length)                                                   \
            for (int64_t k = 0; k < count; k++) {                                  \
                const total term = x[i * x_step + k * x_lane];                     \
                out[i * out_step + k * out_lane] = (next);                 \
            }                                                                      \
    }

#define SCAN(name, type, total, next)                                      \
    KERNEL(name, along_plan) {                                                     \
        const int64_t x_lane = p->lanes.strides[0][0], out_lane = p->lanes.strides[0][1]; \
        const int64_t length = p->length, x_step = p->x_step, out_step = p->out_step; \
        const int adjacent = x_lane == 1 && out_lane == 1;                         \
        FOR_SPANS(s, &p->lanes, task * p->chunk, p->chunk, adjacent ? WIDE : ABREAST) { \
            const type *restrict x = (const type *)p->x + s.at[0];                 \
            type *restrict out = (type *)p->out + s.at[1];                         \
            const int64_t count = s.length;                                        \
            if (count == 1) SCAN_LANES(total, next, 1, 0, 0)               \
            else if (adjacent) SCAN_LANES(total, next, count, 1, 1)        \
            else if (count == ABREAST) SCAN_LANES(total, next, ABREAST, x_lane, out_lane) \
            else SCAN_LANES(total, next, count, x_lane, out_lane)          \
        }                                                                          \
    }

#define RUNNING(dtype, type, total)                                 \
    SCAN(cumulative_sum_##dtype, type, total, held[k] += term) \
    SCAN(cumulative_prod_##dtype, type, total, held[k] *= term)

RUNNING(float32, float, double)
RUNNING(float64, double, double)
/* Unsigned, so that they wrap. */
RUNNING(int64, uint64_t, uint64_t)
RUNNING(int32, uint32_t, uint32_t)
RUNNING(uint64, uint64_t, uint64_t)
