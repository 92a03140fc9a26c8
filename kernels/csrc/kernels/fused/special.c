/* Special and trigonometric functions. */
#include "op.h"
#include "vector_math.h"

INLINE floats complementary_error(floats x) {
    floats tail = error_tail(x);
    return choose(x == 0, splat(1), choose(x < 0, 2 - tail, tail));
}

OP(erf, error_function(a))
OP(erfc, complementary_error(a))
OP(copysign, with_sign_of(b, magnitude(a)))
OP(sin, sine(a))
OP(cos, cosine(a))

INLINE floats exponential_minus_one(floats x) {
    floats near = negative_expm1(below(splat(DWARFING), x));
    return choose(x == 0, x, choose(x > DWARFING, exponential(x), near));
}

INLINE floats logarithm_of_one_plus(floats x) {
    /* The second part makes up for the sum's rounding. */
    floats sum = 1 + x, lost = choose((sum > 0) & (sum < INFINITY), (x - (sum - 1)) / sum, splat(0));
    return choose(sum == 1, x, logarithm(sum) + lost);
}

OP(expm1, exponential_minus_one(a))
OP(log1p, logarithm_of_one_plus(a))

INLINE floats hypotenuse(floats a, floats b) {
    /* A power of two keeps the squares in range. */
    const real far = BY_PRECISION(0x1p50, 0x1p500), shift = BY_PRECISION(0x1p90, 0x1p600);
    ints large = above(a, b) > far, small = above(a, b) < 1 / far;
    floats scale = choose(large, splat(1 / shift), choose(small, splat(shift), splat(1)));
    floats back = choose(large, splat(shift), choose(small, splat(1 / shift), splat(1)));
    floats x = a * scale, y = b * scale, result = back * square_root(x * x + y * y);
    return choose((a == INFINITY) | (b == INFINITY), splat(INFINITY), result);
}

OP(hypot, hypotenuse(magnitude(a), magnitude(b)))
/* Equal infinities have no difference. */
OP(logaddexp, maximum(a, b) + softplus(choose(a == b, splat(0), -magnitude(a - b))))
