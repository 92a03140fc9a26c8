/* Winograd's F(side × side, 3 × 3), for a side of 2 or 4, with a channel or a filter in each lane.
 *
 * A tile of outputs is Aᵀ((G g Gᵀ) ⊙ (Bᵀ d B))A, for weights g and inputs d. These are the transforms
 * along one axis, each from every `step`th vector of `x` to every `pitch`th of `y`. A side of 2
 * interpolates at 0, ±1 and infinity, and one of 4 at 0, ±NEAR, ±FAR and infinity. */
#pragma once
#include "vector.h"

/* Few bits each, so that the constants of A and B are exact; and nearly reciprocal, which loses least. */
#define NEAR 0.6875f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)
/* What G's rows for 0, ±NEAR and ±FAR are scaled by. */
#define SCALE_0 (1 / (NEAR2 * FAR2))
#define SCALE_NEAR (1 / (2 * NEAR2 * (NEAR2 - FAR2)))
#define SCALE_FAR (1 / (2 * FAR2 * (FAR2 - NEAR2)))

#define X(i) x[(i) * step]
#define Y(i) y[(i) * pitch]
#define TRANSFORM(name) \
    INLINE void name(floats *y, int64_t pitch, const floats *x, int64_t step, const int side)

INLINE floats add_scaled(floats sum, float scale, floats x) { return multiply_add(splat(scale), x, sum); }

/* Bᵀ: side + 2 inputs to as many points. */
TRANSFORM(inputs_to_points) {
    if (side == 2) {
        Y(0) = X(0) - X(2), Y(1) = X(1) + X(2), Y(2) = X(2) - X(1), Y(3) = X(3) - X(1);
        return;
    }
    const floats x1 = X(1), x2 = X(2), x3 = X(3), x4 = X(4);
    floats even = add_scaled(x4, -FAR2, x2), odd = add_scaled(x3, -FAR2, x1);
    Y(0) = add_scaled(add_scaled(x4, -NEAR2 - FAR2, x2), NEAR2 * FAR2, X(0));
    Y(1) = add_scaled(even, NEAR, odd), Y(2) = add_scaled(even, -NEAR, odd);
    even = add_scaled(x4, -NEAR2, x2), odd = add_scaled(x3, -NEAR2, x1);
    Y(3) = add_scaled(even, FAR, odd), Y(4) = add_scaled(even, -FAR, odd);
    Y(5) = add_scaled(add_scaled(X(5), -NEAR2 - FAR2, x3), NEAR2 * FAR2, x1);
}

/* G: 3 weights to the points. */
TRANSFORM(weights_to_points) {
    const floats x0 = X(0), x1 = X(1), x2 = X(2);
    Y(side + 1) = x2;
    if (side == 2) {
        Y(0) = x0, Y(1) = 0.5f * (x0 + x2 + x1), Y(2) = 0.5f * (x0 + x2 - x1);
        return;
    }
    const floats near = add_scaled(x0, NEAR2, x2), far = add_scaled(x0, FAR2, x2);
    Y(0) = SCALE_0 * x0;
    Y(1) = SCALE_NEAR * add_scaled(near, NEAR, x1), Y(2) = SCALE_NEAR * add_scaled(near, -NEAR, x1);
    Y(3) = SCALE_FAR * add_scaled(far, FAR, x1), Y(4) = SCALE_FAR * add_scaled(far, -FAR, x1);
}

/* Aᵀ: the points to `side` outputs. */
TRANSFORM(points_to_outputs) {
    const floats near_even = X(1) + X(2), near_odd = X(1) - X(2);
    if (side == 2) {
        Y(0) = X(0) + near_even, Y(1) = near_odd + X(3);
        return;
    }
    const floats far_even = X(3) + X(4), far_odd = X(3) - X(4);
    Y(0) = X(0) + near_even + far_even;
    Y(1) = add_scaled(NEAR * near_odd, FAR, far_odd);
    Y(2) = add_scaled(NEAR2 * near_even, FAR2, far_even);
    Y(3) = add_scaled(add_scaled(X(5), FAR2 * FAR, far_odd), NEAR2 * NEAR, near_odd);
}

/* A, for the weights' gradient. */
TRANSFORM(outputs_to_points) {
    const floats x0 = X(0), x1 = X(1);
    Y(0) = x0, Y(side + 1) = X(side - 1);
    if (side == 2) {
        Y(1) = x0 + x1, Y(2) = x0 - x1;
        return;
    }
    floats even = add_scaled(x0, NEAR2, X(2)), odd = add_scaled(x1, NEAR2, X(3));
    Y(1) = add_scaled(even, NEAR, odd), Y(2) = add_scaled(even, -NEAR, odd);
    even = add_scaled(x0, FAR2, X(2)), odd = add_scaled(x1, FAR2, X(3));
    Y(3) = add_scaled(even, FAR, odd), Y(4) = add_scaled(even, -FAR, odd);
}

/* Gᵀ, likewise. */
TRANSFORM(points_to_weights) {
    const float scale = side == 2 ? 0.5f : SCALE_NEAR;
    const floats near_even = scale * (X(1) + X(2)), near_odd = scale * (X(1) - X(2));
    if (side == 2) {
        Y(0) = X(0) + near_even, Y(1) = near_odd, Y(2) = near_even + X(3);
        return;
    }
    const floats far_even = SCALE_FAR * (X(3) + X(4)), far_odd = SCALE_FAR * (X(3) - X(4));
    Y(0) = add_scaled(near_even + far_even, SCALE_0, X(0));
    Y(1) = add_scaled(NEAR * near_odd, FAR, far_odd);
    Y(2) = add_scaled(add_scaled(X(5), FAR2, far_even), NEAR2, near_even);
}

#undef X
#undef Y

/* Along both axes, from a square of `from` vectors a side to one of `to`. Each square's rows and
 * columns are the given numbers of vectors apart. */
#define ON_SQUARE(transform, side, y, y_row, y_column, to, x, x_row, x_column, from)             \
    do {                                                                                         \
        floats half_[6][6];                                                                      \
        UNROLL for (int j_ = 0; j_ < (from); j_++)                                               \
            transform(&half_[0][0] + j_, 6, (x) + j_ * (x_column), x_row, side);                 \
        UNROLL for (int i_ = 0; i_ < (to); i_++)                                                 \
            transform((y) + i_ * (y_row), y_column, half_[i_], 1, side);                         \
    } while (0)
