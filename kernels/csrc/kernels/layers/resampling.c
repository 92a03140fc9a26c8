/* A sparse matrix applied along each spatial axis of contiguous planes.
 *
 * `passes` has a `pass` for each axis, in the order of their use. Row o of its matrix has the terms
 * from starts[first + o] up to starts[first + o + 1]: `weights` times the inputs at `sources`.
 * A task is `chunk` planes, taken `group` at a time so that the steps between passes stay in
 * the cache. Those use two halves of the thread's scratch in turn, each of `half` reals. */
#include "kernels/polling.h"
#include "vector.h"

PLAN(separable_plan, const real *x; real *out, *scratch;
     const int64_t *passes, *starts, *sources; const real *weights;
     int64_t pass_count, planes, chunk, group, half, plane_inputs, plane_outputs;);

/* Takes a plane from (outer, inputs, inner) to (outer, outputs, inner). */
typedef struct {
    int64_t outer, inputs, outputs, inner, first;
} pass;

/* Rows that share each load of a weight, when the axis is the innermost. */
#define ROWS 8
EXPORT(resampling, ROWS)

/* Sums start from -0, which leaves a lone term exactly as it is. */
INLINE real empty_sum(const int64_t *starts) { return starts[0] < starts[1] ? -0.0f : 0.0f; }

INLINE void mix_elements(const separable_plan *p, pass a, const real *x, real *out, const int rows) {
    const int64_t *starts = p->starts + a.first, *sources = p->sources;
    const real *weights = p->weights;
    for (int64_t o = 0; o < a.outputs; o++) {
        if (cancelled_before(starts[o + 1] - starts[o])) return;
        real sums[ROWS];
        UNROLL for (int r = 0; r < rows; r++) sums[r] = empty_sum(starts + o);
        for (int64_t k = starts[o]; k < starts[o + 1]; k++)
            UNROLL for (int r = 0; r < rows; r++) sums[r] += weights[k] * x[r * a.inputs + sources[k]];
        UNROLL for (int r = 0; r < rows; r++) out[r * a.outputs + o] = sums[r];
    }
}

INLINE void mix_lines(const separable_plan *p, pass a, const real *x, real *out) {
    const int64_t *starts = p->starts + a.first, *sources = p->sources;
    const real *weights = p->weights;
    for (int64_t o = 0; o < a.outputs; o++) {
        const int64_t begin = starts[o], end = starts[o + 1];
        if (cancelled_before(end - begin)) return;
        const floats empty = splat(empty_sum(starts + o));
        FOR_VECTORS(i, n, a.inner, {
            floats sum = empty;
            for (int64_t k = begin; k < end; k++)
                sum = multiply_add(splat(weights[k]), load_first(x + sources[k] * a.inner + i, n), sum);
            store_first(out + o * a.inner + i, sum, n);
        });
    }
}

static void run_pass(const separable_plan *p, pass a, int64_t count, const real *x, real *out) {
    for (int64_t at = 0; at < count;) {
        const real *from = x + at * a.inputs * a.inner;
        real *to = out + at * a.outputs * a.inner;
        if (a.inner > 1) mix_lines(p, a, from, to), at++;
        else if (at + ROWS <= count) mix_elements(p, a, from, to, ROWS), at += ROWS;
        else mix_elements(p, a, from, to, 1), at++;
    }
}

KERNEL(separable, separable_plan) {
    const int64_t end = least((task + 1) * p->chunk, p->planes);
    for (int64_t plane = task * p->chunk; plane < end; plane += p->group) {
        const real *from = p->x + plane * p->plane_inputs;
        for (int64_t k = 0; k < p->pass_count; k++) {
            const pass a = ((const pass *)p->passes)[k];
            real *to = k + 1 == p->pass_count ? p->out + plane * p->plane_outputs
                                               : p->scratch + (2 * thread + k % 2) * p->half;
            run_pass(p, a, least(p->group, end - plane) * a.outer, from, to);
            from = to;
        }
    }
}
