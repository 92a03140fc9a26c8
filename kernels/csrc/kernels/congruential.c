/* A congruential generator in float32. A task walks `chunk` lanes of one row of the state.
 * Both arrays are contiguous. Nothing is fused, so the bits are the same on every CPU. */
#include "vector.h"

PLAN(walk_plan, const float *state; float *out; int64_t lanes, steps, chunk, parts;
     double factor, increment, modulus;);

INLINE floats rounded_down(floats x) {
    const ints small = magnitude(x) < 0x1p23f; /* larger floats are whole already */
    const ints truncated = __builtin_convertvector(choose(small, x, splat(0)), ints);
    const floats whole = __builtin_convertvector(truncated, floats);
    return choose(small, choose(whole > x, whole - 1, whole), x);
}

KERNEL(congruential_walk, walk_plan) {
    const int64_t row = task / p->parts, first = task % p->parts * p->chunk;
    const float factor = p->factor, increment = p->increment, modulus = p->modulus;
    const float ratio = p->factor / p->modulus, *from = p->state + row * p->lanes + first;
    float *to = p->out + row * p->steps * p->lanes + first;
    for (int64_t step = 0; step < p->steps; step++, from = to, to += p->lanes)
        FOR_VECTORS(i, n, least(p->chunk, p->lanes - first), {
            floats s = load_first(from + i, n);
            s = factor * s + increment - modulus * rounded_down(s * ratio);
            store_first(to + i, magnitude(s), n);
        });
}
