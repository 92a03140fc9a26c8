/* Elementwise arithmetic and activations, in float32, rounded once to the output's type.
 * The nest's operands are the inputs, then the output. A task is `chunk` elements. */
#include "unary.h"
#include "vector_math.h"

PLAN(binary_plan, const void *x1, *x2; void *out; int64_t chunk; nest loops;);
PLAN(ternary_plan, const void *x1, *x2, *x3; void *out; int64_t chunk; nest loops;);

#define BINARY(name, formula)                                                        \
    KERNEL(map_##name, binary_plan) {                                                \
        BUFFER(first);                                                               \
        BUFFER(second);                                                              \
        BUFFER(output);                                                              \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {                  \
            operand left = fetch_operand(&p->loops, &s, 0, p->x1, first);            \
            operand right = fetch_operand(&p->loops, &s, 1, p->x2, second);          \
            float *to = place(&p->loops, &s, 2, p->out, output);                     \
            FOR_VECTORS(i, n, s.length, {                                            \
                floats a = load_operand(left, i, n), b = load_operand(right, i, n);  \
                store_first(to + i, formula, n);                                     \
            });                                                                      \
            put(&p->loops, &s, 2, p->out, output);                                   \
        }                                                                            \
    }

#define TERNARY_KERNEL(name, formula)                                                \
    KERNEL(name, ternary_plan) {                                                     \
        BUFFER(first);                                                               \
        BUFFER(second);                                                              \
        BUFFER(third);                                                               \
        BUFFER(output);                                                              \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {                  \
            operand x1 = fetch_operand(&p->loops, &s, 0, p->x1, first);              \
            operand x2 = fetch_operand(&p->loops, &s, 1, p->x2, second);             \
            operand x3 = fetch_operand(&p->loops, &s, 2, p->x3, third);              \
            float *to = place(&p->loops, &s, 3, p->out, output);                     \
            FOR_VECTORS(i, n, s.length, {                                            \
                floats a = load_operand(x1, i, n), b = load_operand(x2, i, n);       \
                floats c __attribute__((unused)) = load_operand(x3, i, n);           \
                store_first(to + i, formula, n);                                     \
            });                                                                      \
            put(&p->loops, &s, 3, p->out, output);                                   \
        }                                                                            \
    }

/* The tangent times an activation's slope at b, with the parameter c. */
#define JACOBIAN(name, slope) TERNARY_KERNEL(name##_slope, a * (slope))

INLINE floats truth(ints mask) { return (floats)(mask & (ints)splat(1)); }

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
    const float scale = (float)(M_2_SQRTPI * M_SQRT2); /* 2·sqrt(2/π) */
    return x * multiply_add(x * x, splat(0.044715f * scale), splat(scale));
}

UNARY_KERNEL(convert, x)
UNARY(round, nearest_whole(x))
UNARY(log, logarithm(x))
UNARY(abs, magnitude(x))
UNARY(negative, -x)
UNARY(square, x * x)
UNARY(reciprocal, 1 / x)
UNARY(sqrt, square_root(x))
UNARY(rsqrt, 1 / square_root(x))
UNARY(exp, exponential(x))
UNARY(tanh, hyperbolic_tangent(x))
UNARY(relu, above(splat(0), x))
UNARY(sigmoid, sigmoid(x))
UNARY(softplus, softplus(x))
UNARY(silu, gated(x, sigmoid(x)))
UNARY(mish, gated(x, tanh_of_softplus(x)))
UNARY(gelu, gated(x, normal_cdf(x)))
UNARY(gelu_tanh, gated(x, sigmoid(twice_gelu_angle(x))))

BINARY(add, a + b)
BINARY(subtract, a - b)
BINARY(multiply, a * b)
BINARY(divide, a / b)
BINARY(maximum, maximum(a, b))
BINARY(minimum, minimum(a, b))
BINARY(leaky_relu, choose(a > 0, a, a * b))
BINARY(elu, choose(a > 0, a, b * negative_expm1(below(splat(0), a))))
BINARY(equal, truth(a == b))
BINARY(not_equal, truth(a != b))
BINARY(less, truth(a < b))
BINARY(less_equal, truth(a <= b))
BINARY(greater, truth(a > b))
BINARY(greater_equal, truth(a >= b))

TERNARY_KERNEL(map_where, choose(a != 0, b, c))

JACOBIAN(abs, choose(b != b, b, truth(b > 0) - truth(b < 0)))
JACOBIAN(exp, exponential(b))
JACOBIAN(log, 1 / b)
JACOBIAN(sqrt, 0.5f / square_root(b))
JACOBIAN(tanh, 4 * sigmoid_slope_at(2 * b))
JACOBIAN(sigmoid, sigmoid_slope_at(b))
JACOBIAN(leaky_relu, choose(b > 0, splat(1), c))
JACOBIAN(elu, choose(b > 0, splat(1), c * exponential(b)))
