/* A copy of `x` inside a border of zeros, for a product to read.
 *
 * The axes run from the outermost of the contiguous `out`. Each has `inputs`, `outputs`, `pad` and
 * `input_stride`; a negative pad crops. A task is `chunk` lines of the innermost axis.
 *
 * Its words are float32. With `pairs` each is a bfloat16 and, above it, the one `gap` further on.
 * The last along any `odd_axis` has zero there. */
#include "nest.h"
#include "kernels/window.h"

PLAN(padding_plan, const void *x; float *out; const window_axis *axes;
     int64_t rank, type, pairs, gap, odd_axis, chunk, lines;);

INLINE void copy_widened(float *to, const padding_plan *p, int64_t at, int64_t step, int64_t count) {
    if (p->type == FLOAT32) return copy_every(to, (const float *)p->x + at, step, count);
    /* `gather_floats` may fill out its last vector, which belongs to another line. */
    _Alignas(64) float last[LANES];
    const int64_t whole = count / LANES * LANES;
    gather_floats(to, p->x, p->type, at, step, whole);
    gather_floats(last, p->x, p->type, at + whole * step, step, count - whole);
    copy_every(to + whole, last, 1, count - whole);
}

/* The first `whole` of `count` words have both halves. */
INLINE void copy_paired(uint32_t *restrict to, const uint16_t *restrict low, int64_t gap, int64_t step,
                        int64_t whole, int64_t count) {
    if (gap == 1 && step == 2) memcpy(to, low, 4 * whole);
    else if (step == 1)
        FOR_VECTORS(i, n, whole, {
            const words high = (words)load_data(BFLOAT16, low, i + gap, n);
            store_first((float *)to + i, (floats)(high | (words)load_data(BFLOAT16, low, i, n) >> 16), n);
        });
    else for (int64_t i = 0; i < whole; i++) to[i] = low[i * step] | (uint32_t)low[i * step + gap] << 16;
    for (int64_t i = whole; i < count; i++) to[i] = low[i * step];
}

INLINE int64_t whole_pairs(const padding_plan *p, const int64_t *index, int64_t count) {
    if (p->odd_axis == p->rank - 1) return count - 1;
    return p->odd_axis >= 0 && index[p->odd_axis] == p->axes[p->odd_axis].inputs - 1 ? 0 : count;
}

KERNEL(pad_with_zeros, padding_plan) {
    const window_axis w = p->axes[p->rank - 1];
    const int64_t begin = least(most(w.pad, 0), w.outputs), end = least(w.inputs + w.pad, w.outputs);
    int64_t index[NEST_RANK] = {0};
    for (int64_t axis = p->rank - 2, rest = task * p->chunk; axis >= 0; rest /= p->axes[axis--].outputs)
        index[axis] = rest % p->axes[axis].outputs;
    FOR_SHARE(line, p->chunk, p->lines) {
        int64_t at = (begin - w.pad) * w.input_stride, within = begin < end;
        for (int axis = 0; axis < p->rank - 1; axis++) {
            int64_t i = index[axis] - p->axes[axis].pad;
            within &= i >= 0 && i < p->axes[axis].inputs;
            at += i * p->axes[axis].input_stride;
        }
        float *to = p->out + line * w.outputs;
        fill_floats(to, 0, within ? begin : w.outputs);
        if (within) {
            if (!p->pairs) copy_widened(to + begin, p, at, w.input_stride, end - begin);
            else copy_paired((uint32_t *)to + begin, (const uint16_t *)p->x + at, p->gap, w.input_stride,
                             whole_pairs(p, index, end - begin), end - begin);
            fill_floats(to + end, 0, w.outputs - end);
        }
        for (int64_t axis = p->rank - 2; axis >= 0 && ++index[axis] == p->axes[axis].outputs; axis--)
            index[axis] = 0;
    }
}
