/* Deformable convolution in float32, with the sampling and the product in one pass.
 *
 * `channels_last` first lays each image out pixel by pixel, and ends it with a pixel of zeros that
 * stands for everything outside. A task of `deform_conv` then takes one image, one group and PANEL
 * positions. It samples `staged_channels` at a time, a channel in each lane, and multiplies them by
 * the weights while they are in the cache. All arrays are contiguous. Each offset is read once and
 * checked as a double before it becomes an address. */
#include "kernels/channels.h"
#include "deformable.h"
#include "kernels/polling.h"
#include "kernels/products/tile.h"

PLAN(channels_last_plan, const float *x; float *out; int64_t channels, height, width, rows, chunk;);

KERNEL(channels_last, channels_last_plan) {
    const int64_t plane = p->height * p->width, channels = p->channels;
    for (int64_t row = task * p->chunk, end = least(row + p->chunk, p->rows), rows; row < end; row += rows) {
        int64_t n = row / p->height, first = row % p->height * p->width;
        float *image = p->out + n * (plane + 1) * channels;
        rows = least(end, (n + 1) * p->height) - row;
        if (!first) fill_floats(image + plane * channels, 0, channels);
        for (int64_t c = 0; c < channels; c += LANES) {
            const float *from = p->x + (n * channels + c) * plane + first;
            int64_t lanes = least(LANES, channels - c);
            FOR_VECTORS(i, count, rows * p->width,
                        transpose_block(image + (first + i) * channels + c, channels, lanes, from + i,
                                        plane, lanes, count));
        }
    }
}

PLAN(deform_plan, const float *pixels, *offsets, *weight, *bias; float *out, *samples; char *scratch;
     int64_t has_bias, parts, runs, groups, channels, filters, staged_channels, thread_scratch;
     window_axis height, width;);

/* The four pixels that one sample reads. */
typedef struct {
    int64_t at[4];
    float weight[4];
} neighbours;
enum { NEIGHBOURS_BYTES = sizeof(neighbours) };
EXPORT(deformable, NEIGHBOURS_BYTES)

/* Fills table[tap][position] for one run of channels. */
static void find_neighbours(const deform_plan *p, const float *offsets, int64_t first, int64_t count,
                            neighbours *table) {
    const window_axis h = p->height, w = p->width;
    const int64_t positions = h.outputs * w.outputs, part = p->runs * h.taps * w.taps * positions;
    for (int64_t tap = 0; tap < h.taps * w.taps; tap++) {
        int64_t oh = first / w.outputs, ow = first % w.outputs;
        int64_t top = tap / w.taps * h.gap - h.pad, left = tap % w.taps * w.gap - w.pad;
        for (int64_t i = 0; i < count; i++) {
            const float *move = offsets + tap * positions + first + i;
            const float factor = p->parts == 3 ? move[2 * part] : 1;
            double across, down;
            int64_t x = pixel_before(ow * w.step + left, move[0], w.inputs, &across);
            int64_t y = pixel_before(oh * h.step + top, move[part], h.inputs, &down);
            const float fx = across, fy = down;
            neighbours *found = table + tap * PANEL + i;
            UNROLL for (int k = 0; k < 4; k++) {
                int64_t row = y + k / 2, column = x + k % 2;
                int within = ((uint64_t)row < (uint64_t)h.inputs) & ((uint64_t)column < (uint64_t)w.inputs);
                found->at[k] = (within ? row * w.inputs + column : h.inputs * w.inputs) * p->channels;
                found->weight[k] = (k / 2 ? fy : 1 - fy) * (k % 2 ? fx : 1 - fx) * factor;
            }
            if (++ow == w.outputs) ow = 0, oh++;
        }
    }
}

/* One tap of `lanes` channels at `count` positions, up to LANES of each. It goes to
 * samples[places[position]], and transposed to staged[channel * pitch]. */
INLINE void sample_square(const float *image, const neighbours *table, float *samples,
                          const int64_t *places, float *staged, int64_t pitch, int64_t lanes,
                          int64_t count) {
    floats v[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
        v[i] = splat(0);
        if (i >= count) continue;
        UNROLL for (int k = 0; k < 4; k++)
            v[i] = multiply_add(splat(table[i].weight[k]), load_first(image + table[i].at[k], lanes), v[i]);
        store_past_cache(samples + places[i], v[i], lanes);
    }
    transpose_square(v);
    UNROLL for (int c = 0; c < LANES; c++) store(staged + c * pitch, v[c]);
}

static void sample(const deform_plan *p, const float *image, const neighbours *table, float *samples,
                   const int64_t *places, float *staged, int64_t channels, int64_t count) {
    const int64_t kw = p->width.taps, taps = p->height.taps * kw, pitch = taps * PANEL;
    for (int64_t tap = 0; tap < taps; tap++) {
        float *to = samples + (tap / kw * p->width.outputs * kw + tap % kw) * p->channels;
        for (int64_t i = 0; i < PANEL; i += LANES)
            for (int64_t c = 0; c < channels; c += LANES) {
                const neighbours *from = table + tap * PANEL + i;
                float *square = staged + c * pitch + tap * PANEL + i;
                if (c + LANES <= channels && i + LANES <= count)
                    sample_square(image + c, from, to + c, places + i, square, pitch, LANES, LANES);
                else
                    sample_square(image + c, from, to + c, places + i, square, pitch,
                                  least(LANES, channels - c), count - i);
            }
    }
}

KERNEL(deform_conv, deform_plan) {
    const window_axis h = p->height, w = p->width;
    const int64_t positions = h.outputs * w.outputs, taps = h.taps * w.taps;
    const int64_t blocks = ceil_div(positions, PANEL), depth = p->channels / p->groups;
    const int64_t n = task / blocks / p->groups, group = task / blocks % p->groups;
    const int64_t first = task % blocks * PANEL, count = least(PANEL, positions - first);
    const int64_t run_channels = p->channels / p->runs;
    const float *image = p->pixels + n * (h.inputs * w.inputs + 1) * p->channels;
    float *out = p->out + (n * p->groups + group) * p->filters * positions + first;
    float *staged = (float *)(p->scratch + thread * p->thread_scratch);
    neighbours *table = (neighbours *)(staged + p->staged_channels * taps * PANEL);

    int64_t places[PANEL];
    for (int64_t i = 0; i < PANEL; i++) {
        int64_t row = n * h.outputs + (first + i) / w.outputs;
        places[i] = (row * h.taps * w.outputs + (first + i) % w.outputs) * w.taps * p->channels;
    }
    for (int64_t f = 0; f < p->filters; f++)
        fill_floats(out + f * positions, p->has_bias ? p->bias[group * p->filters + f] : 0, count);
    for (int64_t done = 0, channels; done < depth && !pool_cancelled(); done += channels) {
        int64_t c = group * depth + done, run = c / run_channels;
        channels = least(least(p->staged_channels, depth - done), (run + 1) * run_channels - c);
        if (!done || c % run_channels == 0)
            find_neighbours(p, p->offsets + (n * p->parts * p->runs + run) * taps * positions, first,
                            count, table);
        sample(p, image + c, table, p->samples + c, places, staged, channels, count);
        multiply_by_panel((product){.scalars = p->weight + (group * p->filters * depth + done) * taps,
                                    .row_pitch = depth * taps, .vectors = staged, .terms = channels * taps,
                                    .columns = count, .addend = out, .addend_pitch = positions, .out = out,
                                    .out_pitch = positions},
                          p->filters, 0);
    }
    finish_stores();
}
