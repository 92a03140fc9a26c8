/* Powers with one exponent for all elements. Special values follow C's `pow`. */
#include "op.h"
#include "vector_math.h"

#if defined(DOUBLE_PRECISION)
INLINE floats cube(floats x) { return x * x * x; }

/* No wider type is at hand, so these are NumPy's. */
static void other_powers(const op_call *call, double exponent) {
    const value x = call->operands[0];
    const intptr_t count = call->length, steps[] = {x.mask & sizeof(double), 0, sizeof(double)};
    for (int64_t row = 0; row < call->rows; row++) {
        char *operands[] = {(char *)(x.floats + row * x.pitch), (char *)&exponent,
                            (char *)(call->to + row * call->pitch)};
        call->borrowed->loop(operands, &count, steps, call->borrowed->data);
    }
}
#else
/* Floats' powers are worked out in double where that matters. */
#define WIDE(x) __builtin_convertvector(x, doubles)
#define NARROW(x) __builtin_convertvector(x, floats)

INLINE floats cube(floats x) { return NARROW(WIDE(x) * WIDE(x) * WIDE(x)); }

INLINE floats whole_power(floats x, int exponent) {
    doubles base = WIDE(x), result = WIDE(splat(1));
    for (int bits = exponent < 0 ? -exponent : exponent; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return NARROW(exponent < 0 ? 1 / result : result);
}

/* For a finite exponent other than 0, and an x that is not negative. */
INLINE floats positive_power(floats x, float exponent) {
    floats n, m = split_exponent(x, &n);
    doubles s = WIDE(m - 1) / (WIDE(m) + 1), series = WIDE(splat(0));
    UNROLL for (int k = 13; k > 0; k -= 2) series = series * (s * s) + 2 * M_LOG2E / k;
    /* The result is 2^y. Beyond 200 either way it is 0 or infinite. */
    doubles y = (WIDE(n) + s * series) * (double)exponent;
    floats rough = NARROW(y), whole = nearest_whole(below(splat(200), above(splat(-200), rough)));
    doubles r = (y - WIDE(whole)) * M_LN2, fraction = WIDE(splat(1));
    UNROLL for (int k = 9; k > 0; k--) fraction = fraction * (r * (1.0 / k)) + 1;
    ints scale = __builtin_convertvector(whole, ints);
    floats result = NARROW(fraction) * power_of_two(scale >> 1) * power_of_two(scale - (scale >> 1));
    result = choose(rough > 200, splat(INFINITY), choose(rough < -200, splat(0), result));
    result = choose(x == 0, splat(exponent < 0 ? INFINITY : 0), result);
    return choose(x < INFINITY, result, exponent < 0 ? 1 / x : x);
}

INLINE floats any_power(floats x, float exponent, int is_whole, int is_odd) {
    floats size = positive_power(magnitude(x), exponent);
    if (is_whole) return is_odd ? with_sign_of(x, size) : size;
    return choose((x < 0) & (x > -INFINITY), splat(NAN), size);
}

INLINE floats library_power(floats x, float exponent) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = powf(x[lane], exponent);
    return x;
}

static void other_powers(const op_call *call, float exponent) {
    const int is_whole = exponent == rintf(exponent), is_odd = exponent / 2 != rintf(exponent / 2);
    if (is_whole && fabsf(exponent) <= 64) EVALUATE(whole_power(a, (int)exponent));
    else if (isfinite(exponent)) EVALUATE(any_power(a, exponent, is_whole, is_odd));
    else EVALUATE(library_power(a, exponent));
}
#endif

OP_FUNCTION(pow) {
    const real exponent = call->operands[1].floats[0];
    if (exponent == 2) EVALUATE(a * a);
    else if (exponent == 3) EVALUATE(cube(a));
    else if (exponent == -1) EVALUATE(1 / a);
    else if (exponent == 0.5) EVALUATE(choose(a == -INFINITY, -a, square_root(a) + 0));
    else other_powers(call, exponent);
}
