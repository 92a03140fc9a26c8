/* Windows of images laid out as columns, and summed back.
 *
 * The columns are contiguous: a plane of height.outputs x width.outputs for each sample, channel
 * and tap. im2col moves elements of `size` bytes unchanged from an image of any strides, and a task
 * is `chunk` planes. col2im sums float32 into contiguous images, and a task is `chunk` channels. */
#include "vector.h"
#include "kernels/window.h"

PLAN(im2col_plan, const char *x; char *out;
     int64_t size, planes, chunk, channels, sample_stride, channel_stride;
     window_axis height, width;);
PLAN(col2im_plan, const float *columns; float *out; int64_t channels, chunk;
     window_axis height, width;);

/* The outputs that one tap takes from inside the image, and the input that the first one reads. */
typedef struct {
    int64_t begin, count, source;
} reach;

INLINE reach reach_of(window_axis axis, int64_t tap) {
    int64_t start = tap * axis.gap - axis.pad;
    range r = inside(start, axis.step, axis.outputs, axis.inputs);
    return (reach){r.begin, r.end - r.begin, start + r.begin * axis.step};
}

INLINE void move_row(char *restrict to, const char *restrict from, int64_t step, int64_t count,
                     int64_t size) {
    if (size == 4 && (step == 1 || step == 2))
        copy_every((float *)to, (const float *)from, step, count);
    else if (step == 1) memcpy(to, from, count * size);
    else for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * step * size, size);
}

/* Down the columns, since the padding is narrow and a call for each row would cost more. */
INLINE void clear_columns(char *to, int64_t count, int64_t rows, int64_t pitch, int64_t size) {
    for (int64_t column = 0; column < count; column++)
        for (int64_t row = 0; row < rows; row++) memset(to + row * pitch + column * size, 0, size);
}

INLINE void unfold(const im2col_plan *p, int64_t task, int64_t size, int64_t step) {
    const window_axis h = p->height, w = p->width;
    const int64_t pitch = w.outputs * size, row_step = h.step * h.input_stride * size;
    FOR_SHARE(plane, p->chunk, p->planes) {
        char *to = p->out + plane * h.outputs * pitch;
        reach rows = reach_of(h, plane / w.taps % h.taps), run = reach_of(w, plane % w.taps);
        if (rows.count <= 0 || run.count <= 0) {
            memset(to, 0, h.outputs * pitch);
            continue;
        }
        int64_t channel = plane / (h.taps * w.taps);
        const char *from = p->x + size * (channel / p->channels * p->sample_stride +
                                          channel % p->channels * p->channel_stride +
                                          rows.source * h.input_stride + run.source * w.input_stride);
        memset(to, 0, rows.begin * pitch);
        to += rows.begin * pitch;
        char *first = to + run.begin * size;
        /* Rows as far apart in the image as in the plane move as one run, margins and all. */
        if (step == 1 && row_step == pitch)
            memcpy(first, from, (rows.count - 1) * pitch + run.count * size);
        else
            for (int64_t row = 0; row < rows.count; row++)
                move_row(first + row * pitch, from + row * row_step, step, run.count, size);
        clear_columns(to, run.begin, rows.count, pitch, size);
        clear_columns(first + run.count * size, w.outputs - run.begin - run.count, rows.count,
                      pitch, size);
        memset(to + rows.count * pitch, 0, (h.outputs - rows.begin - rows.count) * pitch);
    }
}

INLINE void unfold_elements(const im2col_plan *p, int64_t task, int64_t size) {
    int64_t step = p->width.step * p->width.input_stride;
    if (step == 1) unfold(p, task, size, 1);
    else if (step == 2) unfold(p, task, size, 2);
    else unfold(p, task, size, step);
}

KERNEL(im2col, im2col_plan) {
    if (p->size == 1) unfold_elements(p, task, 1);
    else if (p->size == 2) unfold_elements(p, task, 2);
    else if (p->size == 4) unfold_elements(p, task, 4);
    else if (p->size == 8) unfold_elements(p, task, 8);
    else unfold_elements(p, task, 16);
}

KERNEL(col2im, col2im_plan) {
    const window_axis h = p->height, w = p->width;
    const int64_t taps = h.taps * w.taps;
    FOR_SHARE(channel, p->chunk, p->channels) {
        float *image = p->out + channel * h.inputs * w.inputs;
        fill_floats(image, 0, h.inputs * w.inputs);
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *plane = p->columns + (channel * taps + tap) * h.outputs * w.outputs;
            reach rows = reach_of(h, tap / w.taps), run = reach_of(w, tap % w.taps);
            for (int64_t row = 0; row < rows.count && run.count > 0; row++) {
                const float *from = plane + (rows.begin + row) * w.outputs + run.begin;
                float *to = image + (rows.source + row * h.step) * w.inputs + run.source;
                if (w.step == 1)
                    FOR_VECTORS(i, n, run.count,
                                store_first(to + i, load_first(to + i, n) + load_first(from + i, n), n));
                else for (int64_t i = 0; i < run.count; i++) to[i * w.step] += from[i];
            }
        }
    }
}
