/* The first two derivatives of log Γ, in float32. They are worked out in double, because the first
 * has zeros, near which its terms cancel. */
#include "op.h"
#include "vector_math.h"

#define WIDE(x) __builtin_convertvector(x, doubles)
#define NARROW(x) __builtin_convertvector(x, floats)

/* The recurrence moves the argument up by this much, to where the asymptotic series serves. */
#define SHIFT 8

/* Of order 0 or 1. */
INLINE floats polygamma(floats x, const int order) {
    static const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730};
    /* A negative x is reflected to 1 - x. */
    doubles z = WIDE(magnitude(x)) + WIDE(choose(x < 0, splat(1), splat(0))), sum = {0}, series = {0};
    UNROLL for (int k = 0; k < SHIFT; k += 2, z += 2) {
        const doubles inverse = 1 / (z * (z + 1)), pair = (2 * z + 1) * inverse;
        sum += order ? pair * pair - 2 * inverse : -pair;
    }
    const doubles inverse = 1 / z, square = inverse * inverse;
    UNROLL for (int k = 6; k > 0; k--) series = (series + bernoulli[k - 1] / (order ? 1 : 2 * k)) * square;
    if (order) sum += inverse * (1 + inverse / 2 + series);
    else {
        floats n, near = NARROW(z), m = split_exponent(near, &n);
        const doubles fraction = z * WIDE(m) / WIDE(near), s = (fraction - 1) / (fraction + 1);
        doubles atanh = {0};
        UNROLL for (int k = 17; k > 0; k -= 2) atanh = atanh * (s * s) + 1. / k;
        sum += WIDE(n) * M_LN2 + 2 * s * atanh - inverse / 2 - series;
    }
    const floats offset = x - nearest_whole(x);
    const doubles angle = M_PI * WIDE(offset), squared = angle * angle;
    doubles sine = {0}, cosine = {0};
    UNROLL for (int k = 20; k > 0; k -= 2) {
        sine = 1 - sine * (squared * (1. / (k * (k + 1))));
        cosine = 1 - cosine * (squared * (1. / (k * (k - 1))));
    }
    const doubles cosecant = M_PI / (angle * sine);
    floats result = choose(x < 0, NARROW(order ? cosecant * cosecant - sum : sum - cosecant * cosine), NARROW(sum));
    if (order) return choose(x == 0, splat(INFINITY), choose(x == INFINITY, splat(0), result));
    result = choose((x < 0) & (offset == 0), splat(NAN), result);
    return choose(x == 0, -1 / x, choose(x == INFINITY, x, result));
}

OP(digamma, polygamma(a, 0))
OP(trigamma, polygamma(a, 1))
