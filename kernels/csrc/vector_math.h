/* Elementary functions of vectors. Each is within 4 units in the last place unless it says
 * otherwise, passes NaN on, and gives its limit at the infinities. */
#pragma once
#include "vector.h"

typedef double doubles __attribute__((vector_size(8 * LANES)));

/* Of the last `count` coefficients. */
#define LAST_TERMS(count, x, ...)                                                     \
    ({                                                                                \
        static const real highest_first[] = {__VA_ARGS__};                            \
        const int64_t all = sizeof highest_first / sizeof(real), first = all - (count); \
        floats x_ = (x), value = splat(highest_first[first]);                         \
        _Pragma("GCC unroll 32") for (int64_t k = first + 1; k < all; k++)            \
            value = multiply_add(value, x_, splat(highest_first[k]));                 \
        value;                                                                        \
    })
#define POLYNOMIAL(x, ...) LAST_TERMS(all, x, __VA_ARGS__)
/* A power series, of which float needs only `float_terms`. */
#define SERIES(float_terms, x, ...) LAST_TERMS(BY_PRECISION(float_terms, all), x, __VA_ARGS__)

/* Sums near this are whole numbers. */
#define ROUNDER splat(1.5 * ALL_WHOLE)
/* ln 2 in two parts, the first short enough for its product with an exponent to be exact. */
#define LN2_HIGH BY_PRECISION(0x1.62e4p-1f, 0x1.62e42feep-1)
#define LN2_LOW BY_PRECISION((float)(M_LN2 - LN2_HIGH), 0x1.a39ef35793c76p-33)
/* Beside exp of this, 1 is lost. */
#define DWARFING BY_PRECISION(20, 40)

/* For a `size` that is not negative. */
INLINE floats with_sign_of(floats x, floats size) {
    return (floats)((words)size | ((words)x & SIGN_BIT));
}

INLINE floats power_of_two(ints n) { return (floats)(((words)n << FRACTION_BITS) + (words)splat(1)); }

/* Writes x as n·ln 2 + r with |r| <= (ln 2)/2, and returns exp(r) - 1 + `one`, which is 0 or 1. */
INLINE floats reduced_exp(floats x, const real one, ints *n) {
    floats shifted = multiply_add(x, splat(M_LOG2E), ROUNDER), whole = shifted - ROUNDER;
    *n = (ints)((words)shifted - (words)ROUNDER);
    floats exact = multiply_add(whole, splat(-LN2_HIGH), x), r = multiply_add(whole, splat(-LN2_LOW), exact);
    floats series = SERIES(6, r, 1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                           1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2);
#if defined(DOUBLE_PRECISION)
    /* Only the last sum's rounding counts, so most results are the nearest double. */
    floats head = one + exact, rest = multiply_add(series, r * r, whole * -LN2_LOW);
    return head + (one ? one - head + exact + rest : rest);
#else
    floats rest = multiply_add(series, r * r, r);
    return one ? rest + one : rest;
#endif
}

/* For n up to twice the exponent of a normal number, either way. */
INLINE floats times_power_of_two(floats fraction, ints n) {
#if defined(__AVX512F__)
    return PACKED(_mm512_scalef)(fraction, __builtin_convertvector(n, floats));
#else
    /* In two steps, since neither end of the range has a power of two of its own. */
    ints half = (ints)((words)n >> 1); /* its wrong top bit is shifted out */
    return fraction * power_of_two(half) * power_of_two((ints)((words)n - (words)half));
#endif
}

INLINE floats exponential(floats x) {
    ints n;
    x = below(splat(BY_PRECISION(89, 710)), above(splat(BY_PRECISION(-105, -746)), x));
    floats fraction = reduced_exp(x, 1, &n);
    return times_power_of_two(fraction, n);
}

/* exp(x) - 1, for x up to 88. */
INLINE floats negative_expm1(floats x) {
    ints n;
    floats fraction = reduced_exp(above(splat(-DWARFING), x), 0, &n), scale = power_of_two(n);
    return multiply_add(scale, fraction, scale - 1);
}

/* Writes a positive x as m·2^n with m between sqrt(½) and sqrt(2), and returns m. */
INLINE floats split_exponent(floats x, floats *n) {
    const words root = (words)splat(M_SQRT1_2);
    ints subnormal = x < BY_PRECISION(0x1p-126f, 0x1p-1022);
    words bits = (words)choose(subnormal, x * ALL_WHOLE, x) - root;
    ints exponent = ((ints)bits >> FRACTION_BITS) - (subnormal & FRACTION_BITS);
    /* Before AVX-512, x86 cannot convert 64-bit integers in vectors. */
    *n = BY_PRECISION(__builtin_convertvector(exponent, floats), (floats)(exponent + (ints)ROUNDER) - ROUNDER);
    return (floats)((bits & BY_PRECISION(0x7fffff, 0xfffffffffffff)) + root);
}

/* (2·atanh(s) - 2s) / s³, in its first terms. */
#define ATANH_TAIL(terms, s)                                                                         \
    LAST_TERMS(terms, (s) * (s), 2. / 31, 2. / 29, 2. / 27, 2. / 25, 2. / 23, 2. / 21, 2. / 19, 2. / 17, \
               2. / 15, 2. / 13, 2. / 11, 2. / 9, 2. / 7, 2. / 5, 2. / 3)

INLINE floats logarithm(floats x) {
    /* log m is 2·atanh(s), whose first term 2s is f - s·f. That f is exact. */
    floats n, m = split_exponent(x, &n), f = m - 1, s = f / (m + 1);
    floats rest = multiply_add(s, multiply_add(s * s, ATANH_TAIL(BY_PRECISION(4, 10), s), -f), f);
    rest = BY_PRECISION(rest, multiply_add(n, splat(LN2_LOW), rest));
    floats result = choose(x < INFINITY, multiply_add(n, splat(BY_PRECISION(M_LN2, LN2_HIGH)), rest), x);
    return choose(x > 0, result, choose(x == 0, splat(-INFINITY), splat(NAN)));
}

INLINE floats hyperbolic_tangent(floats x) {
    ints n;
    floats fraction = reduced_exp(2 * below(splat(DWARFING / 2), magnitude(x)), 0, &n);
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
    floats series = multiply_add(ATANH_TAIL(BY_PRECISION(6, 15), s), s * s, splat(2));
    return multiply_add(s, series, above(splat(0), x));
}

/* |x|, up to where `normal_tail` is 0. */
INLINE floats tail_distance(floats x, const double variance) {
    return below(splat(BY_PRECISION(15, 39) * sqrt(variance)), magnitude(x));
}

/* For a standard score z, exp(-z²/2) is power·2^n, and Φ(-z) is that times t·fit. */
typedef struct {
    floats power, t, fit;
    ints n;
} tail_factors;

INLINE tail_factors factor_tail(floats size, const double variance) {
    const real knee = 4 * sqrt(variance), rate = -0.5 / variance;
#if defined(DOUBLE_PRECISION)
    floats t = 1 / (knee + size);
    floats fit = sqrt(variance) * POLYNOMIAL(
        (size - knee) * t, -9.672072314723818e-10, 6.807114044908349e-11, 1.3926808156832403e-08,
        1.4593199747719632e-08, -7.637864060808101e-08, -1.5428276758987616e-07, 2.636744364581511e-07,
        1.0198193268975915e-06, -6.251240946790689e-07, -5.9188991961216765e-06, 7.150014059090325e-07,
        3.5144182945622336e-05, -1.9078652457519383e-06, -0.00023109481862191396, 0.00013334425378507325,
        0.0016308184419202166, -0.00347969236221845, -0.007540188965594619, 0.06039657489069822,
        -0.18652185795969412, 0.3871374007422189, -0.6078966419718917, 0.7552851304157515);
    /* exp would magnify the rounding of the square. That of the first 26 bits is exact. */
    floats high = (floats)((words)size >> 27 << 27), low = rate * (size - high) * (size + high);
    ints n;
    floats fraction = reduced_exp(rate * high * high, 0, &n);
    floats power = 1 + multiply_add(low * POLYNOMIAL(low, 1. / 6, 1. / 2, 1), 1 + fraction, fraction);
#else
    floats t = knee / (knee + size);
    floats fit = POLYNOMIAL(t, 0.0256156046f, -0.152171224f, 0.294550449f, -0.203674018f,
                            0.200069547f, 0.0337534286f, 0.103506297f, 0.0985549316f,
                            0.099794969f);
    const floats square = size * size, binary_rate = splat(rate * M_LOG2E);
    floats shifted = multiply_add(square, binary_rate, ROUNDER);
    ints n = (ints)((words)shifted - (words)ROUNDER);
    /* A fit to 2^r for |r| <= ½. */
    floats power = POLYNOMIAL(multiply_add(square, binary_rate, ROUNDER - shifted), 0.00132669706f,
                              0.00967545994f, 0.0555074252f, 0.240221217f, 0.693146944f, 1.00000012f);
#endif
    return (tail_factors){power, t, fit, n};
}

/* `factor` times the chance that a normal variable exceeds `size`, which is a `tail_distance`.
 * Its `variance` is 1 or ½. Far out the relative error grows to 1e-5 for float. */
INLINE floats normal_tail(floats size, const double variance, floats factor) {
    const tail_factors f = factor_tail(size, variance);
    return times_power_of_two(f.power * (factor * f.t) * f.fit, f.n);
}

/* erfc |x|. */
INLINE floats error_tail(floats x) { return normal_tail(tail_distance(x, 0.5), 0.5, splat(2)); }

INLINE floats error_function(floats x) {
    /* Near zero 1 - erfc would cancel, so the Taylor series takes over. */
    floats series = SERIES(10, x * x, -1. / 12449059983360000, 1. / 690452066304000, -1. / 40537905408000,
                           1. / 2528170444800, -1. / 168129561600, 1. / 11975040000, -1. / 918086400,
                           1. / 76204800, -1. / 6894720, 1. / 685440, -1. / 75600, 1. / 9360, -1. / 1320,
                           1. / 216, -1. / 42, 1. / 10, -1. / 3, 1);
    return choose(magnitude(x) < 1, x * series * (real)M_2_SQRTPI, with_sign_of(x, 1 - error_tail(x)));
}

/* x - quarters·π/2. Near a multiple most digits cancel, so all products but the last are exact. */
INLINE floats less_quarter_turns(floats x, floats quarters) {
    doubles n = __builtin_convertvector(quarters, doubles);
    doubles rest = __builtin_convertvector(x, doubles) - n * 0x1.921fb544p0;
    return __builtin_convertvector(
        BY_PRECISION(rest - n * 0x1.0b4611a626331p-34,
                     rest - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2ep-69 - n * 0x1.b839a252049c1p-104),
        floats);
}

/* sin(x + quarters·π/2), for |x| below 2^20. */
INLINE floats turned_sine(floats x, int quarters) {
    floats shifted = multiply_add(x, splat(M_2_PI), ROUNDER), r = less_quarter_turns(x, shifted - ROUNDER);
    words quadrant = (words)shifted + quarters;
    floats odd = r * SERIES(5, r * r, 1. / 355687428096000, -1. / 1307674368000, 1. / 6227020800,
                            -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1);
    floats even = SERIES(6, r * r, 1. / 20922789888000, -1. / 87178291200, 1. / 479001600, -1. / 3628800,
                         1. / 40320, -1. / 720, 1. / 24, -1. / 2, 1);
    words sign = (quadrant & 2) << (8 * sizeof(real) - 2);
    return (floats)((words)choose((quadrant & 1) != 0, even, odd) ^ sign);
}

/* `y`, with the C library's `exact` in the rare lanes where x is beyond `turned_sine`. */
INLINE floats mended_far_out(floats y, floats x, real (*exact)(real)) {
    floats size = above(magnitude(x), splat(0)); /* a NaN must not hide another lane */
    if (fold_lanes(size, above) >= 0x1p20f)
        for (int lane = 0; lane < LANES; lane++)
            if (size[lane] >= 0x1p20f) y[lane] = exact(x[lane]);
    return y;
}

INLINE floats sine(floats x) { return mended_far_out(turned_sine(x, 0), x, LIBRARY(sin)); }
INLINE floats cosine(floats x) { return mended_far_out(turned_sine(x, 1), x, LIBRARY(cos)); }
