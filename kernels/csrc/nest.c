/* Conversions between reals and the other element types, compiled once for all kernels. */
#include "nest.h"

EXPORT(nest, LANES, NEST_RANK, NEST_OPERANDS, BLOCK, FLOAT32, FLOAT16, BFLOAT16, INT32, INT8, UINT8,
       UINT16, BOOL, FLOAT64)

/* Known strides let the compiler use vectors; 3 is that of a colour image's channels. */
#define FOR_STRIDED(i, at, count, stride, ...)                                        \
    if (stride == 1) for (int64_t i = 0, at = 0; i < count; i++, at++) __VA_ARGS__;   \
    else if (stride == 3) for (int64_t i = 0, at = 0; i < count; i++, at += 3) __VA_ARGS__; \
    else for (int64_t i = 0, at = 0; i < count; i++, at += stride) __VA_ARGS__

#define INTEGER_TYPES(CASE)                                                           \
    CASE(INT32, int32_t, -0x1p31f, 0x1p31f - 128) CASE(INT8, int8_t, -128, 127)       \
    CASE(UINT8, uint8_t, 0, 255) CASE(UINT16, uint16_t, 0, 65535)

static void gather_converted(
    real *restrict to, const void *base, int64_t type, int64_t start, int64_t stride, int64_t count) {
#define GATHER(name, element, ...) \
    if (type == name) { FOR_STRIDED(i, at, count, stride, to[i] = ((const element *)base)[start + at]); }
    INTEGER_TYPES(GATHER)
    BY_PRECISION(, GATHER(FLOAT32, float))
#undef GATHER
    /* Any byte but 0 is true. */
    if (type == BOOL) { FOR_STRIDED(i, at, count, stride, to[i] = ((const uint8_t *)base)[start + at] != 0); }
}

static void scatter_truths(const real *restrict from, uint8_t *restrict to, int64_t stride, int64_t count) {
    FOR_STRIDED(i, at, count, stride, to[at] = from[i] != 0);
}

#if !defined(DOUBLE_PRECISION)
/* Saturates, and rounds to even. NaN gives 0. `count` is at most BLOCK.
 * A narrow integer is the low bits of its sum with 1.5·ALL_WHOLE. */
static void scatter_integers(
    const real *from, void *base, int64_t type, int64_t start, int64_t stride, int64_t count) {
    _Alignas(64) int32_t whole[BLOCK];
#define SCATTER(name, integer, low, high)                                                \
    if (type == name) {                                                                  \
        FOR_VECTORS(i, n, count, {                                                       \
            floats v = load_first(from + i, n);                                          \
            v = below(splat(high), above(splat(low), choose(v == v, v, splat(0))));      \
            ints rounded = name == INT32 ? __builtin_convertvector(nearest_whole(v), ints) \
                                         : (ints)(v + 1.5f * ALL_WHOLE);                 \
            memcpy(whole + i, &rounded, sizeof rounded);                                 \
        });                                                                              \
        FOR_STRIDED(i, at, count, stride, ((integer *)base)[start + at] = whole[i]);     \
    }
    INTEGER_TYPES(SCATTER)
#undef SCATTER
}
#endif

void gather_floats(real *to, const void *base, int64_t type, int64_t at, int64_t stride,
                   int64_t count) {
    if (type == REAL) return copy_every(to, (const real *)base + at, stride, count);
#if !defined(DOUBLE_PRECISION)
    if (type < INT32) {
        const uint16_t *from = (const uint16_t *)base + at;
        if (stride == 1 && type == BFLOAT16) {
            FOR_VECTORS(i, n, count, store(to + i, load_data(BFLOAT16, from, i, n)));
            return;
        }
        FOR_VECTORS(i, n, count, {
            halves h = {0};
            if (stride == 1) h = load_halves(from + i, n);
            else for (int lane = 0; lane < n; lane++) h[lane] = from[(i + lane) * stride];
            store(to + i, type == FLOAT16 ? from_float16(h) : from_bfloat16(h));
        });
        return;
    }
#endif
    gather_converted(to, base, type, at, stride, count);
}

void scatter_floats(const real *from, void *base, int64_t type, int64_t at, int64_t stride,
                    int64_t count) {
    if (type == REAL) {
        if (stride == 1) return copy_every((real *)base + at, from, 1, count);
        for (int64_t i = 0; i < count; i++) ((real *)base)[at + i * stride] = from[i];
        return;
    }
    if (type == BOOL) return scatter_truths(from, (uint8_t *)base + at, stride, count);
#if !defined(DOUBLE_PRECISION)
    if (type >= INT32) return scatter_integers(from, base, type, at, stride, count);
    uint16_t *to = (uint16_t *)base + at;
    FOR_VECTORS(i, n, count, {
        floats v = load_first(from + i, n);
        halves h = type == FLOAT16 ? to_float16(v) : to_bfloat16(v);
        if (stride == 1) store_halves(to + i, h, n);
        else for (int lane = 0; lane < n; lane++) to[(i + lane) * stride] = h[lane];
    });
#endif
}
