/* The modified Bessel functions of the first kind, in float32, within 1e-6 of their values. */
#include "op.h"
#include "vector_math.h"

/* Of order 0 or 1, and times exp(-|x|) if `scaled`. */
INLINE floats bessel_i(floats x, const int order, const int scaled) {
    /* By 200 the plain function is infinite, and no infinity is yet multiplied by zero. */
    const floats size = scaled ? magnitude(x) : below(splat(200), magnitude(x));
    const floats square = 0.25f * size * size, inverse = 1 / size, one = splat(1);
    /* The power series serves up to 10, and the asymptotic one from there. */
    floats near = one, far = one;
    UNROLL for (int k = 16; k > 0; k--) near = multiply_add(square * (1.f / (k * (k + order))), near, one);
    UNROLL for (int k = 9; k > 0; k--)
        far = multiply_add(inverse * (((2 * k - 1) * (2 * k - 1) - 4 * order) / (8.f * k)), far, one);
    if (order) near *= 0.5f * size;
    far /= square_root(size) * 2.50662827f; /* sqrt(2π) */
    if (scaled) near *= exponential(-size);
    else {
        const floats root = exponential(0.5f * size); /* the whole would overflow too soon */
        far = far * root * root;
    }
    const floats result = choose(size < 10, near, far);
    return order ? (floats)((words)result | ((words)x & 0x80000000)) : result;
}

OP(bessel_i0, bessel_i(a, 0, 0))
OP(bessel_i0e, bessel_i(a, 0, 1))
OP(bessel_i1, bessel_i(a, 1, 0))
OP(bessel_i1e, bessel_i(a, 1, 1))
