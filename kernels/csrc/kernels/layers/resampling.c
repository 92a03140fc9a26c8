/* A sparse matrix applied along each spatial axis of contiguous planes.
 *
 * `passes` has a `pass` for each axis, in the order of their use. Row o of its matrix has the terms
 * from starts[first + o] up to starts[first + o + 1]: `weights` times the inputs at `sources`.
 * A task is `chunk` planes, taken `group` at a time so that the steps between passes stay in
 * the cache. Those use two halves of the thread's scratch in turn, each of `half` reals, and
 * so do 16-bit floats on their way in and out. `columns` vectors follow the halves. */
#include "pooling.h"

PLAN(separable_plan, const void *x; void *out; real *scratch;
     const int64_t *passes, *starts, *sources; const real *weights;
     int64_t type, pass_count, planes, chunk, group, half, columns, plane_inputs, plane_outputs;);

/* Takes a plane from (outer, inputs, inner) to (outer, outputs, inner). */
typedef struct {
    int64_t outer, inputs, outputs, inner, first;
} pass;

/* Rows that share each load of a weight, when the axis is the innermost. */
#define ROWS 8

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

/* As `mix_elements`, and with the same bits, for up to LANES rows with one in each lane. */
static void mix_transposed(const separable_plan *p, pass a, const real *x, real *out, int64_t rows,
                           real *columns) {
    const int64_t *starts = p->starts + a.first, *sources = p->sources;
    const real *weights = p->weights;
    FOR_VECTORS(i, n, a.inputs, transpose_block(columns + i * LANES, LANES, LANES, x + i, a.inputs, rows, n));
    FOR_VECTORS(i, n, a.outputs, {
        floats sums[LANES];
        for (int64_t o = i; o < i + n; o++) {
            if (cancelled_before(starts[o + 1] - starts[o])) return;
            floats sum = splat(empty_sum(starts + o));
            for (int64_t k = starts[o]; k < starts[o + 1]; k++)
                sum += weights[k] * load(columns + sources[k] * LANES);
            sums[o - i] = sum;
        }
        transpose_block(out + i, a.outputs, n, (const real *)sums, LANES, n, rows);
    });
}

/* A line of at least a vector, from a constant number of `terms`. Its last vector overlaps the one before. */
INLINE void mix_few_lines(const real *x, real *out, int64_t inner, const int64_t *sources, const real *weights,
                          const int terms) {
    const real *first = x + sources[0] * inner, *last = x + sources[terms - 1] * inner;
    const floats first_weight = splat(weights[0]), last_weight = splat(weights[terms - 1]);
    for (int64_t next = 0; next < inner; next += LANES) {
        const int64_t i = least(next, inner - LANES);
        const floats term = first_weight * load(first + i);
        store(out + i, terms == 1 ? term : multiply_add(last_weight, load(last + i), term));
    }
}

INLINE void mix_lines(const separable_plan *p, pass a, const real *x, real *out) {
    const int64_t *starts = p->starts + a.first, *sources = p->sources;
    const real *weights = p->weights;
    for (int64_t o = 0; o < a.outputs; o++) {
        const int64_t begin = starts[o], end = starts[o + 1];
        if (cancelled_before(end - begin)) return;
        const floats empty = splat(empty_sum(starts + o));
        const int64_t terms = a.inner < LANES ? 0 : end - begin;
        if (terms == 1) mix_few_lines(x, out + o * a.inner, a.inner, sources + begin, weights + begin, 1);
        else if (terms == 2) mix_few_lines(x, out + o * a.inner, a.inner, sources + begin, weights + begin, 2);
        else FOR_VECTORS(i, n, a.inner, {
            floats sum = empty;
            for (int64_t k = begin; k < end; k++)
                sum = multiply_add(splat(weights[k]), load_first(x + sources[k] * a.inner + i, n), sum);
            store_first(out + o * a.inner + i, sum, n);
        });
    }
}

static void run_pass(const separable_plan *p, pass a, int64_t count, const real *x, real *out, real *columns) {
    for (int64_t at = 0; at < count;) {
        const real *from = x + at * a.inputs * a.inner;
        real *to = out + at * a.outputs * a.inner;
        if (a.inner > 1) mix_lines(p, a, from, to), at++;
        else if (a.inputs <= p->columns && count - at > LANES / 4)
            mix_transposed(p, a, from, to, least(LANES, count - at), columns), at += LANES;
        else if (at + ROWS <= count) mix_elements(p, a, from, to, ROWS), at += ROWS;
        else mix_elements(p, a, from, to, 1), at++;
    }
}

KERNEL(separable, separable_plan) {
    const int64_t end = least((task + 1) * p->chunk, p->planes);
    real *buffers = p->scratch + thread * (2 * p->half + p->columns * LANES);
    for (int64_t plane = task * p->chunk; plane < end; plane += p->group) {
        const int64_t planes = least(p->group, end - plane), converts = p->type != REAL;
        if (converts)
            gather_floats(buffers + p->half, p->x, p->type, plane * p->plane_inputs, 1, planes * p->plane_inputs);
        const real *from = converts ? buffers + p->half : (const real *)p->x + plane * p->plane_inputs;
        for (int64_t k = 0; k < p->pass_count; k++) {
            const pass a = ((const pass *)p->passes)[k];
            real *to = k + 1 == p->pass_count && !converts ? (real *)p->out + plane * p->plane_outputs
                                                           : buffers + k % 2 * p->half;
            run_pass(p, a, planes * a.outer, from, to, buffers + 2 * p->half);
            from = to;
        }
        if (converts) scatter_floats(from, p->out, p->type, plane * p->plane_outputs, 1, planes * p->plane_outputs);
    }
}

/* For images whose channels come last, with a channel in each lane. The matrix for the `height` outputs
 * is followed by that for the `width` ones, and `sources` are offsets in a sample. A task is `chunk`
 * rows of the output. */
PLAN(resample_pixels_plan, const void *x; void *out; const int64_t *starts, *sources; const real *weights;
     int64_t type, rows, chunk, height, width, channels, sample_stride;);

/* `down` and `across` point to the starts of the pixel's two rows of terms. */
INLINE void mix_pixel(int type, const resample_pixels_plan *p, const int64_t *down, const int64_t *across,
                      const void *x, void *out) {
    const int64_t *sources = p->sources;
    const real *weights = p->weights;
    FOR_GANGS(i, n, vectors, p->channels, {
        floats total[GANG], sum[GANG];
        FOR_GANG(v, vectors) total[v] = splat(empty_sum(down));
        for (int64_t j = down[0]; j < down[1]; j++) {
            if (cancelled_before(across[1] - across[0])) return;
            FOR_GANG(v, vectors) sum[v] = splat(empty_sum(across));
            for (int64_t k = across[0]; k < across[1]; k++) {
                const int64_t at = sources[j] + sources[k] + i;
                FOR_GANG(v, vectors)
                    sum[v] = multiply_add(splat(weights[k]), load_data(type, x, at + v * LANES, lanes_of(n, v)), sum[v]);
            }
            FOR_GANG(v, vectors) total[v] = multiply_add(splat(weights[j]), sum[v], total[v]);
        }
        FOR_GANG(v, vectors) store_data(type, out, i + v * LANES, total[v], lanes_of(n, v));
    });
}

KERNEL(resample_pixels, resample_pixels_plan) {
    WITH_TYPE(type, p->type, FOR_SHARE(row, p->chunk, p->rows) {
        const void *x = element_at(type, p->x, row / p->height * p->sample_stride);
        const int64_t *down = p->starts + row % p->height;
        if (pool_cancelled()) return;
        for (int64_t o = 0; o < p->width; o++)
            mix_pixel(type, p, down, p->starts + p->height + o, x,
                      element_at(type, p->out, (row * p->width + o) * p->channels));
    })
}
