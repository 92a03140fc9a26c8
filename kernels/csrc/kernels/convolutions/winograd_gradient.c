/* The gradient in its weights of a 3 × 3 convolution of stride 1, by Winograd's method. */
#include "kernels/channels.h"
#include "pool.h"
#include "winograd_tiles.h"

/* Adds one tile's terms to totals[tap][channel][PANEL], whose taps are `pitch` apart. */
static void add_tile_directly(const winograd_plan *p, float *totals, int64_t pitch, int64_t tile,
                              int64_t channel, int64_t channels, int64_t filter, int64_t filters) {
    const int64_t side = p->side, size = side + 2;
    _Alignas(64) float inputs[36 * GRADIENT_CHANNELS], gradients[16 * PANEL];
    term_place places[16];
    copy_tile(p, inputs, GRADIENT_CHANNELS, p->x, p->inputs, tile, size, channel, channels);
    copy_tile(p, gradients, PANEL, p->weights, p->outputs, tile, side, filter, filters);
    for (int64_t i = 0; i < side * side; i++)
        places[i] = (term_place){(i / side * size + i % side) * GRADIENT_CHANNELS, i * PANEL};
    for (int64_t tap = 0; tap < 9; tap++, totals += pitch) {
        product t = {.scalars = inputs + (tap / 3 * size + tap % 3) * GRADIENT_CHANNELS, .row_pitch = 1,
                     .vectors = gradients, .places = places, .terms = side * side,
                     .columns = ceil_div(filters, LANES) * LANES, .addend = totals, .addend_pitch = PANEL,
                     .out = totals, .out_pitch = PANEL, .ahead = (const char *)totals};
        FOR_TILES(height, channels) multiply_tile(&t, height);
    }
}

/* `totals` are by point, and `direct`, unless null, by tap. */
INLINE void store_weights(const winograd_plan *p, const float *totals, const float *direct, int64_t pitch,
                          float *out, int64_t channels, int64_t filters, const int side) {
    for (int64_t f = 0; f < filters; f += LANES) {
        const int64_t lanes = least(LANES, filters - f);
        floats zeros[9] = {0}, all = {0};
        for (int64_t c = 0; c < channels; c++) {
            const floats *from = (const floats *)(totals + c * PANEL + f);
            floats taps[9];
            ON_SQUARE(points_to_weights, side, taps, 3, 1, 3, from, (side + 2) * pitch, pitch, side + 2);
            UNROLL for (int tap = 0; tap < 9; tap++) {
                if (direct) taps[tap] += ((const floats *)(direct + c * PANEL + f))[tap * pitch];
                zeros[tap] = multiply_add(taps[tap], splat(0), zeros[tap]);
            }
            pixels_to_planes(out + (f * p->channels + c) * 9, (const float *)taps, p->channels * 9, lanes, 9);
        }
        for (int tap = 0; tap < 9; tap++) all += zeros[tap];
        if (isnan(fold_lanes(padded(all, lanes, 0), plus))) set_flag(p);
    }
}

/* `weights` is the outputs' gradient. A task is `channel_block` channels, one panel of filters and
 * `part` tiles. Each part has a whole contiguous weight in `out`, for the caller to add up.
 * `places` steps through a block's tiles. It sets the flag if a result is not finite. */
KERNEL(winograd_weight_gradient, winograd_plan) {
    const int64_t points = (p->side + 2) * (p->side + 2), cuts = ceil_div(p->channels, p->channel_block);
    const int64_t panels = ceil_div(p->filters, PANEL), part = task / cuts / panels, begin = part * p->part;
    const int64_t channel = task % cuts * p->channel_block;
    const int64_t channels = least(p->channel_block, p->channels - channel);
    const int64_t filter = task / cuts % panels * PANEL, filters = least(PANEL, p->filters - filter);
    const int64_t total_pitch = p->channel_block * PANEL + 16;
    float *inputs = own_scratch(p, thread), *gradients = inputs + points * p->input_pitch;
    float *totals = gradients + points * p->sum_pitch;
    float *direct = NULL;
    verdict verdicts[MOST_TILES];
    const int64_t end = least(begin + p->part, p->tiles);
    for (int64_t first = begin; first < end && !pool_cancelled(); first += p->tile_block) {
        const int64_t count = least(p->tile_block, end - first);
        transform_inputs(p, inputs, verdicts, first, count, channel, channels, 0);
        transform_gradients(p, gradients, verdicts, first, count, filter, filters);
        for (int64_t t = 0; t < count; t++) {
            if (verdicts[t] != SPOILT) continue;
            if (!direct) direct = memset(totals + points * total_pitch, 0, 9 * total_pitch * sizeof(float));
            add_tile_directly(p, direct, total_pitch, first + t, channel, channels, filter, filters);
        }
        for (int64_t point = 0; point < points; point++) {
            float *out = totals + point * total_pitch;
            product t = {.scalars = inputs + point * p->input_pitch, .row_pitch = 1,
                         .vectors = gradients + point * p->sum_pitch, .places = p->places, .terms = count,
                         .columns = ceil_div(filters, LANES) * LANES,
                         .addend = first > begin ? out : zero_row,
                         .addend_pitch = first > begin ? PANEL : 0, .out = out, .out_pitch = PANEL};
            t.ahead = (const char *)(out + total_pitch);
            t.ahead_step = sizeof(float) * TILE_ROWS * PANEL / count;
            FOR_TILES(height, channels) multiply_tile(&t, height);
        }
    }
    float *out = (float *)p->out + ((part * p->filters + filter) * p->channels + channel) * 9;
    if (p->side == 2) store_weights(p, totals, direct, total_pitch / LANES, out, channels, filters, 2);
    else store_weights(p, totals, direct, total_pitch / LANES, out, channels, filters, 4);
}
