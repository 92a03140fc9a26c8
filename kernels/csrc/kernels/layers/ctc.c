/* The recurrence of the CTC loss, over contiguous (frames, batch, states) arrays, of which `out` has
 * one frame more, and `skips` only one. A task is `chunk` sequences. */
#include "vector_math.h"

PLAN(ctc_plan, const real *emitted, *skips; real *out; int64_t frames, batch, states, chunk;);

/* The `n` states from `i - back` on. None comes before the first. */
INLINE floats earlier(const real *states, int64_t i, int64_t n, int back) {
    if (i) return load_first(states + i - back, n);
    const ints from = lane_numbers() - back;
    return choose(from < 0, splat(-INFINITY), shuffled(load_first(states, n), from & (LANES - 1)));
}

INLINE floats log_sum(floats a, floats b, floats c) {
    floats top = above(above(a, b), c);
    top = choose(magnitude(top) < INFINITY, top, splat(0));
    return top + logarithm(exponential(a - top) + exponential(b - top) + exponential(c - top));
}

KERNEL(ctc_paths, ctc_plan) {
    const int64_t states = p->states, pitch = p->batch * states;
    FOR_SHARE(sequence, p->chunk, p->batch) {
        fill_floats(p->out + sequence * states, -INFINITY, states);
        p->out[sequence * states] = 0;
    }
    /* Each frame waits for the one before it, so the sequences take turns. */
    for (int64_t frame = 0; frame < p->frames; frame++)
        FOR_SHARE(sequence, p->chunk, p->batch) {
            const int64_t at = frame * pitch + sequence * states;
            const real *before = p->out + at, *skips = p->skips + sequence * states;
            FOR_VECTORS(i, n, states, {
                floats skipping = earlier(before, i, n, 2) + load_first(skips + i, n);
                floats arriving = log_sum(load_first(before + i, n), earlier(before, i, n, 1), skipping);
                store_first(p->out + at + pitch + i, arriving + load_first(p->emitted + at + i, n), n);
            });
        }
}
