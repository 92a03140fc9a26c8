/* The samples of a deformable convolution in float64. All arrays are contiguous, and a task is `chunk`
 * rows of results. Each offset is read once and checked before it becomes an address. */
#include "deformable.h"

PLAN(samples_plan, const double *x, *offsets; double *samples;
     int64_t parts, runs, channels, rows, chunk; window_axis height, width;);

KERNEL(deformed_samples, samples_plan) {
    const window_axis h = p->height, w = p->width;
    const int64_t positions = h.outputs * w.outputs, part = p->runs * h.taps * w.taps * positions;
    const int64_t plane = h.inputs * w.inputs, channels = p->channels / p->runs;
    FOR_SHARE(row, p->chunk, p->rows)
        for (int64_t move = 0; move < p->runs * h.taps * w.taps; move++) {
            const int64_t n = row / h.outputs, oh = row % h.outputs;
            const int64_t first = move / w.taps / h.taps * channels, i = move / w.taps % h.taps, j = move % w.taps;
            const double *image = p->x + (n * p->channels + first) * plane;
            const double *moves = p->offsets + n * p->parts * part + move * positions + oh * w.outputs;
            double *to = p->samples + ((row * h.taps + i) * w.outputs * w.taps + j) * p->channels + first;
            for (int64_t ow = 0; ow < w.outputs; ow++, to += w.taps * p->channels) {
                double fx, fy, weights[4], factor = p->parts == 3 ? moves[2 * part + ow] : 1;
                const int64_t x = pixel_before(ow * w.step + j * w.gap - w.pad, moves[ow], w.inputs, &fx);
                const int64_t y = pixel_before(oh * h.step + i * h.gap - h.pad, moves[part + ow], h.inputs, &fy);
                int64_t at[4], within[4];
                UNROLL for (int k = 0; k < 4; k++) {
                    within[k] = ((uint64_t)(y + k / 2) < (uint64_t)h.inputs) &
                                ((uint64_t)(x + k % 2) < (uint64_t)w.inputs);
                    at[k] = within[k] * ((y + k / 2) * w.inputs + x + k % 2);
                    weights[k] = (k / 2 ? fy : 1 - fy) * (k % 2 ? fx : 1 - fx);
                }
                for (int64_t c = 0; c < channels; c++) {
                    double total = 0;
                    UNROLL for (int k = 0; k < 4; k++) total += within[k] ? image[c * plane + at[k]] * weights[k] : 0;
                    to[c] = total * factor;
                }
            }
        }
}
