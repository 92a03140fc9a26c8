/* Elementwise arithmetic and activations, as ops of fused kernels. */
#include "fused_ops.h"
#include "op.h"
#include "vector_math.h"

/* The fused kernel's arrays are the inputs, then the output. A task is `chunk` elements. */
PLAN(map_plan, fused_ops ops; int64_t chunk;);

KERNEL(map, map_plan) {
    int64_t first = task * p->chunk;
    store_ops(&p->ops, first, least(p->chunk, p->ops.table->size - first));
}

#if !defined(DOUBLE_PRECISION)
/* From any element type to any other, in the nest's order. */
PLAN(convert_plan, const void *x; void *out; int64_t chunk; nest loops;);

KERNEL(convert, convert_plan) {
    BUFFER(input);
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {
        const float *from = fetch(&p->loops, &s, 0, p->x, input);
        if (is_plain(&p->loops, 1)) copy_every((float *)p->out + s.at[1], from, 1, s.length);
        else put(&p->loops, &s, 1, p->out, from);
    }
}

OP(as_float16, from_float16(to_float16(a)))

/* As `from_bfloat16(to_bfloat16(x))`, but the lanes stay wide. */
INLINE floats nearest_bfloat16(floats x) {
    const words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (floats)((words)choose(x != x, (floats)(bits | 0x400000), (floats)rounded) & 0xffff0000);
}

OP(as_bfloat16, nearest_bfloat16(a))
#endif

INLINE floats truth(ints mask) { return (floats)(mask & (ints)splat(1)); }

INLINE floats sign_of(floats x) { return choose(x != x, x, truth(x > 0) - truth(x < 0)); }

INLINE floats whole_below(floats x) {
    floats whole = nearest_whole(x);
    return choose(whole > x, whole - 1, whole);
}

/* a - times·b, whose product is exact. */
INLINE floats left_over(floats a, floats b, floats times) {
#if defined(DOUBLE_PRECISION)
    for (int lane = 0; lane < LANES; lane++) a[lane] = fma(-times[lane], b[lane], a[lane]);
    return a;
#else
    doubles product = __builtin_convertvector(times, doubles) * __builtin_convertvector(b, doubles);
    return __builtin_convertvector(__builtin_convertvector(a, doubles) - product, floats);
#endif
}

/* The quotient may have been rounded up to a whole number, which the remainder's sign shows. */
INLINE floats floored_quotient(floats a, floats b) {
    floats whole = whole_below(a / b), rest = left_over(a, b, whole);
    ints too_high = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0));
    return choose(too_high & (magnitude(whole) < 2 * ALL_WHOLE), whole - 1, whole);
}

INLINE floats floored_remainder(floats a, floats b) {
    floats whole = floored_quotient(a, b), rest = left_over(a, b, whole);
    /* Quotients too large to be exact, and an infinite b, are left to the C library. */
    floats rare = truth((magnitude(whole) >= 2 * ALL_WHOLE) | (magnitude(b) == INFINITY));
    if (fold_lanes(rare, above))
        for (int lane = 0; lane < LANES; lane++) {
            if (!rare[lane]) continue;
            const real cut = LIBRARY(fmod)(a[lane], b[lane]);
            rest[lane] = cut && (cut < 0) != (b[lane] < 0) ? cut + b[lane] : cut;
        }
    return with_sign_of(b, magnitude(rest));
}

INLINE floats sigmoid_slope_at(floats x) {
    floats small = exponential(-magnitude(x));
    return small / ((1 + small) * (1 + small));
}

/* x·gate, with the limit 0 at -inf in place of inf·0. */
INLINE floats gated(floats x, floats gate) { return choose(gate == 0, gate, x * gate); }

INLINE floats tanh_of_softplus(floats x) {
    floats e = exponential(below(splat(20), x)), t = e * (e + 2);
    return t / (t + 2);
}

INLINE floats twice_gelu_angle(floats x) {
    const real scale = M_2_SQRTPI * M_SQRT2; /* 2·sqrt(2/π) */
    return x * multiply_add(x * x, splat(0.044715 * scale), splat(scale));
}

/* Φ(x) + x·φ(x), whose terms share an exponential. As in that formula, an infinity gives NaN. */
INLINE floats gelu_slope_at(floats x) {
    const floats size = tail_distance(x, 1);
    const tail_factors f = factor_tail(size, 1);
    const floats both = multiply_add(f.t, f.fit, size * (real)(-M_2_SQRTPI * M_SQRT1_2 / 2));
    const floats on_the_left = times_power_of_two(f.power * both, f.n);
    return choose(x < 0, on_the_left, 1 - on_the_left) + (x - x);
}

OP(copy, a)
OP(round, nearest_whole(a))
OP(floor, whole_below(a))
OP(ceil, -whole_below(-a))
OP(trunc, with_sign_of(a, whole_below(magnitude(a))))
OP(sign, sign_of(a))
OP(isnan, truth(a != a))
OP(isinf, truth(magnitude(a) == INFINITY))
OP(isfinite, truth(magnitude(a) < INFINITY))
OP(log, logarithm(a))
CHEAP_OP(abs, magnitude(a))
CHEAP_OP(negative, -a)
OP(square, a * a)
OP(reciprocal, 1 / a)
OP(sqrt, square_root(a))
OP(rsqrt, 1 / square_root(a))
OP(exp, exponential(a))
OP(tanh, hyperbolic_tangent(a))
CHEAP_OP(relu, above(splat(0), a))
OP(sigmoid, sigmoid(a))
OP(softplus, softplus(a))
OP(silu, gated(a, sigmoid(a)))
OP(mish, gated(a, tanh_of_softplus(a)))
OP(gelu, above(splat(0), a) - normal_tail(tail_distance(a, 1), 1, tail_distance(a, 1)))
OP(gelu_tanh, gated(a, sigmoid(twice_gelu_angle(a))))

CHEAP_OP(add, a + b)
CHEAP_OP(subtract, a - b)
CHEAP_OP(multiply, a * b)
CHEAP_OP(divide, a / b)
OP(floor_divide, floored_quotient(a, b))
OP(remainder, floored_remainder(a, b))
CHEAP_OP(maximum, maximum(a, b))
CHEAP_OP(minimum, minimum(a, b))
CHEAP_OP(leaky_relu, choose(a > 0, a, a * b))
OP(elu, choose(a > 0, a, b * negative_expm1(below(splat(0), a))))
OP(equal, truth(a == b))
OP(not_equal, truth(a != b))
OP(less, truth(a < b))
OP(less_equal, truth(a <= b))
OP(greater, truth(a > b))
OP(greater_equal, truth(a >= b))

OP(where, choose(a != 0, b, c))

/* Two ops in one pass, with the same bits. The first one's value is the second's first operand. */
OP(minimum_of_maximum, minimum(maximum(a, b), c))
OP(relu_of_add, above(splat(0), a + b))
OP(add_of_multiply, a * b + c)

/* `standardize` is in parts, since its factor c is seldom needed for every element. */
OP(inverse_deviation, 1 / square_root(a + t.parameter))
OP(standardize, multiply_add(a - b, c, d))

/* The tangent times an activation's slope at b, with the parameter c. */
#define JACOBIAN(name, slope) OP(name##_slope, a * (slope))

JACOBIAN(abs, sign_of(b))
JACOBIAN(exp, exponential(b))
JACOBIAN(log, 1 / b)
JACOBIAN(sqrt, 0.5f / square_root(b))
JACOBIAN(tanh, 4 * sigmoid_slope_at(2 * b))
JACOBIAN(sigmoid, sigmoid_slope_at(b))
JACOBIAN(gelu, gelu_slope_at(b))
CHEAP_OP(leaky_relu_slope, a * choose(b > 0, splat(1), c))
JACOBIAN(elu, choose(b > 0, splat(1), c * exponential(b)))
