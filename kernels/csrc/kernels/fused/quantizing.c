/* Ops that round to integers, and that convert to and from the 8-bit floats.
 * A fused kernel holds an 8-bit float as its byte's value, from 0 to 255. */
#include "op.h"

INLINE ints whole_of(floats x) { return __builtin_convertvector(x, ints); }
INLINE floats real_of(ints x) { return __builtin_convertvector(x, floats); }

/* What `scatter_floats` would store. An integer has no NaN, and no negative zero. */
INLINE floats saturated(floats x, const float low, const float high) {
    return nearest_whole(below(splat(high), above(splat(low), choose(x == x, x, splat(0))))) + 0.0f;
}

OP(as_int8, saturated(a, -128, 127))
OP(as_uint8, saturated(a, 0, 255))
OP(as_int32, saturated(a, -0x1p31f, 0x1p31f - 128))

/* `overflow` is the byte after the largest number's. It is infinity unless it is `nan`. */
typedef struct {
    int fraction_bits, bias, overflow, nan;
} float8_format;

#define E4M3FN ((float8_format){3, 7, 0x7f, 0x7f})
#define E5M2 ((float8_format){2, 15, 0x7c, 0x7e})

INLINE float least_normal(const float8_format f) { return 2.0f / (1 << f.bias); }
INLINE float least_subnormal(const float8_format f) { return least_normal(f) / (1 << f.fraction_bits); }

/* Rounds to nearest, ties to even. */
INLINE floats to_float8(floats x, const float8_format f) {
    const int dropped = FRACTION_BITS - f.fraction_bits;
    const floats size = magnitude(x);
    const words bits = (words)size, rebased = bits - ((127u - f.bias) << FRACTION_BITS);
    const words normal = (rebased + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    /* Floats near this are spaced as the subnormals are, so the sum does the rounding. */
    const floats rounder = splat(least_subnormal(f) * ALL_WHOLE);
    const words subnormal = (words)(size + rounder) - (words)rounder;
    const floats byte = real_of((ints)choose(size < least_normal(f), (floats)subnormal, (floats)normal));
    return choose(x != x, splat(f.nan), below(splat(f.overflow), byte)) + real_of((ints)x >> 31 & 0x80);
}

INLINE floats from_float8(floats byte, const float8_format f) {
    const ints bits = whole_of(byte), rest = bits & 0x7f;
    floats size = (floats)((rest << (FRACTION_BITS - f.fraction_bits)) + ((127 - f.bias) << FRACTION_BITS));
    size = choose(rest < (1 << f.fraction_bits), real_of(rest) * least_subnormal(f), size);
    size = choose(rest == f.overflow, splat(f.overflow == f.nan ? NAN : INFINITY), size);
    size = choose(rest > f.overflow, splat(NAN), size);
    return (floats)((words)size | ((words)bits << 24 & SIGN_BIT));
}

OP(to_float8_e4m3fn, to_float8(a, E4M3FN))
OP(to_float8_e5m2, to_float8(a, E5M2))
OP(from_float8_e4m3fn, from_float8(a, E4M3FN))
OP(from_float8_e5m2, from_float8(a, E5M2))
