/* The gated delta rule, as `prims.gated_delta` has it. Every operand is contiguous float32.
 *
 * `cuts` has 0 and then each sequence's end, which the caller has checked. A task is one head of
 * one sequence. Tokens after the last sequence are left to the caller. */
#include "kernels/polling.h"
#include "vector.h"

PLAN(gated_delta_plan, const float *query, *key, *value, *rates, *decays, *states;
     const int64_t *cuts; float *out, *kept; int64_t shared, heads, width, depth, keeps_all;);

KERNEL(gated_delta, gated_delta_plan) {
    const int64_t sequence = task / p->heads, head = task % p->heads, depth = p->depth;
    const int64_t size = p->width * depth, key_head = head / (p->heads / p->shared);
    const float *from = p->states + task * size;
    if (!p->keeps_all) from = memcpy(p->kept + task * size, from, size * sizeof(float));
    for (int64_t t = p->cuts[sequence]; t < p->cuts[sequence + 1]; t++) {
        if (cancelled_before(size)) return;
        const int64_t own = t * p->heads + head, shared = (t * p->shared + key_head) * depth;
        const float *query = p->query + shared, *key = p->key + shared;
        const float *decay = p->decays + own * depth, *value = p->value + own * p->width;
        float *to = p->kept + (p->keeps_all ? own : task) * size, *out = p->out + own * p->width;
        /* All the rows are read before any is updated, so that their sums overlap in time. */
        for (int64_t row = 0; row < p->width; row++) {
            floats sum = {0};
            FOR_VECTORS(i, n, depth, {
                floats faded = load_first(from + row * depth + i, n) * load_first(decay + i, n);
                sum = multiply_add(faded, load_first(key + i, n), sum);
            });
            out[row] = p->rates[own] * (value[row] - fold_lanes(sum, plus));
        }
        for (int64_t row = 0; row < p->width; row++) {
            floats sum = {0}, step = splat(out[row]);
            FOR_VECTORS(i, n, depth, {
                floats faded = load_first(from + row * depth + i, n) * load_first(decay + i, n);
                floats state = multiply_add(step, load_first(key + i, n), faded);
                store_first(to + row * depth + i, state, n);
                sum = multiply_add(padded(state, n, 0), load_first(query + i, n), sum);
            });
            out[row] = fold_lanes(sum, plus);
        }
        from = to;
    }
}
