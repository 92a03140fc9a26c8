/* Special and trigonometric functions, in float32. */
#include "term.h"
#include "vector_math.h"

TERM(erf, error_function(a))
TERM(erfc, 2 * normal_cdf(a * (float)-M_SQRT2))
TERM(copysign, with_sign_of(b, magnitude(a)))
TERM(sin, sine(a))
TERM(cos, cosine(a))

INLINE floats exponential_minus_one(floats x) {
    floats near = negative_expm1(below(splat(20), x));
    return choose(x == 0, x, choose(x > 20, exponential(x), near));
}

INLINE floats logarithm_of_one_plus(floats x) {
    /* The second part makes up for the sum's rounding. */
    floats sum = 1 + x, lost = choose((sum > 0) & (sum < INFINITY), (x - (sum - 1)) / sum, splat(0));
    return choose(sum == 1, x, logarithm(sum) + lost);
}

TERM(expm1, exponential_minus_one(a))
TERM(log1p, logarithm_of_one_plus(a))

INLINE floats hypotenuse(floats a, floats b) {
    floats longer = maximum(a, b), ratio = minimum(a, b) / longer;
    floats result = choose(longer == 0, longer, longer * square_root(multiply_add(ratio, ratio, splat(1))));
    return choose((a == INFINITY) | (b == INFINITY), splat(INFINITY), result);
}

TERM(hypot, hypotenuse(magnitude(a), magnitude(b)))
/* Equal infinities have no difference. */
TERM(logaddexp, maximum(a, b) + softplus(choose(a == b, splat(0), -magnitude(a - b))))
