/* Elementary functions of vectors. Each is within 4 units in the last place unless it says
 * otherwise, passes NaN on, and gives its limit at the infinities. */
#pragma once
#include "vector.h"

typedef double doubles __attribute__((vector_size(8 * LANES)));

#define POLYNOMIAL(x, ...)                                             \
    ({                                                                 \
        static const float highest_first[] = {__VA_ARGS__};            \
        floats x_ = (x), value = splat(highest_first[0]);              \
        UNROLL for (size_t k = 1; k < sizeof highest_first / 4; k++)   \
            value = multiply_add(value, x_, splat(highest_first[k]));  \
        value;                                                         \
    })

/* For a `size` that is not negative. */
INLINE floats with_sign_of(floats x, floats size) {
    return (floats)((words)size | ((words)x & 0x80000000));
}

INLINE floats power_of_two(ints n) { return (floats)((words)(n + 127) << 23); }

/* Writes x as n·ln 2 + r with |r| <= (ln 2)/2, and returns exp(r) - 1. */
INLINE floats reduced_expm1(floats x, ints *n) {
    const floats rounder = splat(0x1.8p23f); /* sums near this are whole numbers */
    floats shifted = multiply_add(x, splat((float)M_LOG2E), rounder), whole = shifted - rounder;
    *n = (ints)((words)shifted - (words)rounder);
    /* ln 2 in two parts, the first short enough for its product to be exact. */
    floats r = multiply_add(whole, splat(-0x1.62e4p-1f), x);
    r = multiply_add(whole, splat((float)(0x1.62e4p-1 - M_LN2)), r);
    floats series = POLYNOMIAL(r, 1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2);
    return multiply_add(series, r * r, r);
}

/* For n from -252 to 254. */
INLINE floats times_power_of_two(floats fraction, ints n) {
#if defined(__AVX512F__)
    return _mm512_scalef_ps(fraction, __builtin_convertvector(n, floats));
#else
    /* In two steps, since neither end of the range has a power of two of its own. */
    return fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
#endif
}

INLINE floats exponential(floats x) {
    ints n;
    floats fraction = reduced_expm1(below(splat(89), above(splat(-105), x)), &n) + 1;
    return times_power_of_two(fraction, n);
}

/* exp(x) - 1, for x up to 88. */
INLINE floats negative_expm1(floats x) {
    ints n;
    floats fraction = reduced_expm1(above(splat(-20), x), &n), scale = power_of_two(n);
    return multiply_add(scale, fraction, scale - 1);
}

/* Writes a positive x as m·2^n with m between sqrt(½) and sqrt(2), and returns m. */
INLINE floats split_exponent(floats x, floats *n) {
    ints subnormal = x < 0x1p-126f;
    words bits = (words)choose(subnormal, x * 0x1p23f, x) - 0x3f3504f3;
    *n = __builtin_convertvector(((ints)bits >> 23) - (subnormal & 23), floats);
    return (floats)((bits & 0x7fffff) + 0x3f3504f3);
}

INLINE floats logarithm(floats x) {
    /* log m is 2·atanh((m - 1) / (m + 1)). */
    floats n, m = split_exponent(x, &n), s = (m - 1) / (m + 1);
    floats series = s * POLYNOMIAL(s * s, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2);
    floats result = choose(x < INFINITY, multiply_add(n, splat((float)M_LN2), series), x);
    return choose(x > 0, result, choose(x == 0, splat(-INFINITY), splat(NAN)));
}

INLINE floats hyperbolic_tangent(floats x) {
    ints n;
    floats fraction = reduced_expm1(2 * below(splat(10), magnitude(x)), &n);
    floats scale = power_of_two(n), expm1 = multiply_add(scale, fraction, scale - 1);
    return with_sign_of(x, expm1 / (expm1 + 2));
}

INLINE floats sigmoid(floats x) {
    floats small = exponential(-magnitude(x));
    return choose(x < 0, small, splat(1)) / (1 + small);
}

INLINE floats softplus(floats x) {
    /* log(1 + t) is 2·atanh(t / (2 + t)), whose series is short for t <= 1. */
    floats t = exponential(-magnitude(x)), s = t / (2 + t);
    floats series = POLYNOMIAL(s * s, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2);
    return multiply_add(s, series, above(splat(0), x));
}

/* Past this the normal distribution's tail is 0 in float32. */
INLINE floats tail_distance(floats x) { return below(splat(15), magnitude(x)); }

/* factor·Φ(-size), for a `tail_distance`. Far out its relative error grows to 1e-5. */
INLINE floats normal_tail(floats size, floats factor) {
    /* Least-squares fits: to Φ(-size)·exp(size²/2) / t, and to 2^r for |r| <= ½. */
    floats t = 4 / (4 + size);
    floats fit = POLYNOMIAL(t, 0.0256156046f, -0.152171224f, 0.294550449f, -0.203674018f,
                            0.200069547f, 0.0337534286f, 0.103506297f, 0.0985549316f,
                            0.099794969f);
    const floats rounder = splat(0x1.8p23f), square = size * size, rate = splat((float)(-M_LOG2E / 2));
    floats shifted = multiply_add(square, rate, rounder), r = multiply_add(square, rate, rounder - shifted);
    floats power = POLYNOMIAL(r, 0.00132669706f, 0.00967545994f, 0.0555074252f, 0.240221217f, 0.693146944f, 1.00000012f);
    return times_power_of_two(power * (factor * t) * fit, (ints)((words)shifted - (words)rounder));
}

INLINE floats normal_cdf(floats x) {
    floats tail = normal_tail(tail_distance(x), splat(1));
    return choose(x < 0, tail, 1 - tail);
}

INLINE floats error_function(floats x) {
    /* Near zero 1 - erfc would cancel, so the Taylor series takes over. */
    floats series = POLYNOMIAL(x * x, -1.f / 6894720, 1.f / 685440, -1.f / 75600, 1.f / 9360,
                               -1.f / 1320, 1.f / 216, -1.f / 42, 1.f / 10, -1.f / 3, 1);
    floats far = 1 - 2 * normal_cdf(magnitude(x) * (float)-M_SQRT2);
    return choose(magnitude(x) < 1, x * series * (float)M_2_SQRTPI, choose(x < 0, -far, far));
}

/* sin(x + quarters·π/2), for |x| below 2^20. */
INLINE floats turned_sine(floats x, int quarters) {
    const floats rounder = splat(0x1.8p23f);
    floats shifted = multiply_add(x, splat((float)M_2_PI), rounder);
    words quadrant = (words)shifted + quarters;
    /* Near a multiple of π/2 most digits cancel. The first part's product is exact. */
    doubles n = __builtin_convertvector(shifted - rounder, doubles);
    doubles rest = __builtin_convertvector(x, doubles) - n * 0x1.921fb544p0;
    floats r = __builtin_convertvector(rest - n * 0x1.0b4611a626331p-34, floats);
    floats odd = r * POLYNOMIAL(r * r, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6, 1);
    floats even = POLYNOMIAL(r * r, -1.f / 3628800, 1.f / 40320, -1.f / 720, 1.f / 24, -.5f, 1);
    return (floats)((words)choose((quadrant & 1) != 0, even, odd) ^ (quadrant & 2) << 30);
}

/* `y`, with the C library's `exact` in the rare lanes where x is beyond `turned_sine`. */
INLINE floats mended_far_out(floats y, floats x, float (*exact)(float)) {
    floats size = above(magnitude(x), splat(0)); /* a NaN must not hide another lane */
    if (fold_lanes(size, above) >= 0x1p20f)
        for (int lane = 0; lane < LANES; lane++)
            if (size[lane] >= 0x1p20f) y[lane] = exact(x[lane]);
    return y;
}

INLINE floats sine(floats x) { return mended_far_out(turned_sine(x, 0), x, sinf); }
INLINE floats cosine(floats x) { return mended_far_out(turned_sine(x, 1), x, cosf); }
