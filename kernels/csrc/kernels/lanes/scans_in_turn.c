/* As scans.c, for lanes that are too few to fill a vector, or too short to repay gathering one. */
#include "kernels/along.h"

#define FEW_LANES 4
#define SHORT_LANE 8
EXPORT(scans, FEW_LANES, SHORT_LANE)

#define AS_IS(x) (x)

INLINE float widened_bfloat16(uint16_t x) {
    return (union { uint32_t bits; float value; }){(uint32_t)x << 16}.value;
}

/* A NaN here is quiet, and has only the payload of a bfloat16, so rounding leaves it a NaN. */
INLINE uint16_t rounded_bfloat16(float x) {
    const uint32_t bits = (union { float value; uint32_t bits; }){x}.bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* With a constant `count`, the totals stay in registers. */
#define SCAN_LANES(total, read, write, operator, count)                                     \
    {                                                                                       \
        total held[count];                                                                  \
        for (int k = 0; k < count; k++) held[k] = read(out[k * out_lane] = x[k * x_lane]);  \
        FOR_POLLED(i, 1, length)                                                            \
            UNROLL for (int k = 0; k < count; k++)                                          \
                out[i * out_step + k * out_lane] = write(held[k] operator read(x[i * x_step + k * x_lane])); \
    }

#define SCAN_SHORT(total, read, write, operator, x_lane, out_lane)                          \
    {                                                                                       \
        total held[WIDE];                                                                   \
        for (int k = 0; k < s.length; k++) held[k] = read(out[k * out_lane] = x[k * x_lane]); \
        for (int64_t i = 1; i < length; i++)                                                \
            for (int k = 0; k < s.length; k++)                                              \
                out[i * out_step + k * out_lane] = write(held[k] operator read(x[i * x_step + k * x_lane])); \
    }

#define SCAN(name, type, ...)                                                               \
    KERNEL(name, along_plan) {                                                              \
        const int64_t x_lane = p->lanes.strides[0][0], out_lane = p->lanes.strides[0][1];   \
        const int64_t length = p->length, x_step = p->x_step, out_step = p->out_step;       \
        const int is_short = length <= SHORT_LANE;                                          \
        FOR_SPANS(s, &p->lanes, task * p->chunk, p->chunk, is_short ? WIDE / 2 : FEW_LANES) { \
            const type *restrict x = (const type *)p->x + s.at[0];                          \
            type *restrict out = (type *)p->out + s.at[1];                                  \
            if (is_short && x_lane == 1 && out_lane == 1) SCAN_SHORT(__VA_ARGS__, 1, 1)     \
            else if (is_short) SCAN_SHORT(__VA_ARGS__, x_lane, out_lane)                    \
            else if (s.length == 1) SCAN_LANES(__VA_ARGS__, 1)                              \
            else if (s.length == 2) SCAN_LANES(__VA_ARGS__, 2)                              \
            else if (s.length == 3) SCAN_LANES(__VA_ARGS__, 3)                              \
            else SCAN_LANES(__VA_ARGS__, 4)                                                 \
        }                                                                                   \
    }

#define RUNNING(dtype, ...)                      \
    SCAN(cumulative_sum_##dtype, __VA_ARGS__, +=) \
    SCAN(cumulative_prod_##dtype, __VA_ARGS__, *=)

RUNNING(bfloat16, uint16_t, double, widened_bfloat16, rounded_bfloat16)
RUNNING(float32, float, double, AS_IS, AS_IS)
RUNNING(float64, double, double, AS_IS, AS_IS)
/* Unsigned, so that they wrap. */
RUNNING(int64, uint64_t, uint64_t, AS_IS, AS_IS)
RUNNING(int32, uint32_t, uint32_t, AS_IS, AS_IS)
RUNNING(uint64, uint64_t, uint64_t, AS_IS, AS_IS)
