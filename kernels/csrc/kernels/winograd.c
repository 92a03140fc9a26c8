/* 3 × 3 convolution of stride 1 by Winograd's method, and its gradient in the weights.
 *
 * Tiles are numbered along rows, then down, then by sample, and are taken `tile_block` at a time.
 * `x` and `y` have any strides and float type; a result has its channels or its columns adjacent.
 * The method spreads an infinity, or the rounding error of a huge value, over its tile. So scratch
 * starts with flags, and then `energies`, from which the caller knows to start again another way.
 * An energy is a sum of squares. */
#include "winograd.h"

#include "channels.h"
#include "formula.h"
#include "tile.h"

/* Its element type, extents and strides, and the zeros above it and to its left. */
typedef struct {
    int64_t type, height, width, sample_step, channel_step, row_step, column_step, top, left;
} image;

/* A point's inputs are `tile_pitch` floats to a tile. Its sums, or gradients, are PANEL to a tile. */
PLAN(winograd_plan, const void *x, *weights; const float *bias; void *out; float *scratch;
     const image *inputs, *outputs; const term_place *places;
     int64_t side, channels, filters, tiles, has_bias, run, tile_pitch, input_pitch, sum_pitch;
     int64_t tile_block, panel_block, channel_block, part, shared_scratch, thread_scratch;
     double contrast; formula epilogue;);

/* cpu/winograd.py has the same numbers. The flags have a cache line to themselves. */
enum { SPOILT = 1, BESIDE_ZEROS = 2, MOST_TILES = 96, FLAG_FLOATS = 16 };

static void set_flag(const winograd_plan *p, int32_t flag) {
    int32_t *flags = (int32_t *)p->scratch;
    if (!(__atomic_load_n(flags, __ATOMIC_RELAXED) & flag)) __atomic_fetch_or(flags, flag, __ATOMIC_RELAXED);
}

/* Tiles along one row of one sample, few enough for their pixels to stay in the first-level cache. */
typedef struct {
    int64_t done, sample, row, column, tiles;
} segment;

#define SEGMENT_COLUMNS 64
#define PATCH_PITCH (SEGMENT_COLUMNS + 2)

/* The segment that follows the `done` of `count` tiles from `first` on. */
INLINE segment segment_at(const winograd_plan *p, int64_t first, int64_t count, int64_t done) {
    const int64_t tile = first + done;
    const int64_t across = ceil_div(p->outputs->width, p->side);
    const int64_t down = ceil_div(p->outputs->height, p->side);
    return (segment){done, tile / across / down, tile / across % down * p->side, tile % across * p->side,
                     least(least(count - done, across - tile % across), SEGMENT_COLUMNS / p->side)};
}

#define FOR_SEGMENTS(s, first, count)                         \
    for (segment s = segment_at(p, first, count, 0); s.tiles; \
         s = segment_at(p, first, count, s.done + s.tiles))

/* `count` pixels of one row, with `lanes` channels each. */
INLINE void load_pixels(floats *to, const void *base, const image *x, int64_t at, int64_t lanes,
                        int64_t count) {
    const float *from = (const float *)base + at;
    int64_t channel_step = x->channel_step;
    _Alignas(64) float widened[LANES][PATCH_PITCH + LANES];
    if (x->column_step != 1) {
        for (int64_t i = 0; i < count; i++) {
            if (x->type == FLOAT32) to[i] = load_every(from + i * x->column_step, channel_step, lanes);
            else
                gather_floats((float *)(to + i), base, x->type, at + i * x->column_step, channel_step,
                              lanes);
        }
        return;
    }
    if (x->type != FLOAT32) {
        for (int64_t c = 0; c < lanes; c++)
            gather_floats(widened[c], base, x->type, at + c * channel_step, 1, count);
        from = widened[0], channel_step = PATCH_PITCH + LANES;
    }
    if (lanes == LANES) planes_to_pixels((float *)to, from, channel_step, LANES, count);
    else planes_to_pixels((float *)to, from, channel_step, lanes, count);
}

/* The pixels under a segment's tiles, each `size` a side, with zeros for those outside the image. */
static void load_patch(floats *patch, const void *base, const image *x, segment s, int64_t side,
                       int64_t size, int64_t channel, int64_t lanes) {
    const int64_t left = s.column - x->left, width = (s.tiles - 1) * side + size;
    const int64_t begin = least(most(-left, 0), width), end = most(least(x->width - left, width), begin);
    for (int64_t i = 0; i < size; i++, patch += PATCH_PITCH) {
        const int64_t row = s.row + i - x->top, within = row >= 0 && row < x->height && begin < end;
        for (int64_t j = 0; j < (within ? begin : end); j++) patch[j] = splat(0);
        for (int64_t j = end; j < width; j++) patch[j] = splat(0);
        if (within)
            load_pixels(patch + begin, base, x,
                        s.sample * x->sample_step + channel * x->channel_step + row * x->row_step +
                            (left + begin) * x->column_step,
                        lanes, end - begin);
    }
}

INLINE floats plus_energy(floats sum, const floats *x, int64_t step, const int count) {
    UNROLL for (int i = 0; i < count; i++) sum = multiply_add(x[i * step], x[i * step], sum);
    return sum;
}

/* The energies of the windows at a tile's four corners, which between them cover it. */
typedef floats corners[4];

INLINE void add_energies(corners to, const floats *pixels, floats gains, const int side) {
    UNROLL for (int corner = 0; corner < 4; corner++) {
        const floats *window = pixels + (corner / 2 * PATCH_PITCH + corner % 2) * (side - 1);
        floats energy = {0};
        UNROLL for (int row = 0; row < 3; row++) energy = plus_energy(energy, window + row * PATCH_PITCH, 1, 3);
        to[corner] = multiply_add(energy, gains, to[corner]);
    }
}

/* The energies of `lanes` channels' weights, which follow those weights a panel at a time. */
INLINE floats load_gains(const winograd_plan *p, int64_t channel, int64_t lanes) {
    const int64_t panels = ceil_div(p->filters, PANEL), points = (p->side + 2) * (p->side + 2);
    const float *from = (const float *)p->weights + panels * PANEL * points * p->channels + channel;
    floats gains = {0};
    for (int64_t panel = 0; panel < panels; panel++) gains += load_first(from + panel * p->channels, lanes);
    return gains;
}

/* Keeps each tile's energy. One with over `contrast` times that of a result's window is spoilt. */
static void judge_tiles(const winograd_plan *p, corners *tiles, int64_t first, int64_t count) {
    FOR_SEGMENTS(s, first, count)
        for (int64_t t = 0; t < s.tiles; t++) {
            float energies[4], total = 0;
            for (int i = 0; i < 4; i++) total += energies[i] = fold_lanes(tiles[s.done + t][i], plus);
            p->scratch[FLAG_FLOATS + first + s.done + t] = total;
            if (!isfinite(total)) set_flag(p, SPOILT);
            for (int i = 0; i < 4; i++)
                if (total > p->contrast * energies[i] && s.row + i / 2 * (p->side - 1) < p->outputs->height &&
                    s.column + t * p->side + i % 2 * (p->side - 1) < p->outputs->width)
                    set_flag(p, energies[i] ? SPOILT : BESIDE_ZEROS);
        }
}

/* Transforms `channels` of `count` tiles: inputs, or with `gradients` those of the outputs.
 * Adds to the tiles' `energies`, unless that is null. */
INLINE void tiles_to_points(const winograd_plan *p, float *points, corners *energies, int64_t first,
                            int64_t count, int64_t channel, int64_t channels, const int gradients,
                            const int side) {
    const int64_t pitch = (gradients ? p->sum_pitch : p->input_pitch) / LANES;
    const int64_t tile_pitch = (gradients ? PANEL : p->tile_pitch) / LANES;
    floats patch[6 * PATCH_PITCH];
    for (int64_t c = 0; c < channels; c += LANES) {
        const int64_t lanes = least(LANES, channels - c);
        const floats gains = energies ? load_gains(p, channel + c, lanes) : splat(0);
        FOR_SEGMENTS(s, first, count) {
            load_patch(patch, gradients ? p->weights : p->x, gradients ? p->outputs : p->inputs, s, side,
                       gradients ? side : side + 2, channel + c, lanes);
            floats *to = (floats *)(points + c) + s.done * tile_pitch, *from = patch;
            for (int64_t t = 0; t < s.tiles; t++, to += tile_pitch, from += side) {
                if (energies) add_energies(energies[s.done + t], from, gains, side);
                if (gradients)
                    ON_SQUARE(outputs_to_points, side, to, (side + 2) * pitch, pitch, side + 2, from,
                              PATCH_PITCH, 1, side);
                else
                    ON_SQUARE(inputs_to_points, side, to, (side + 2) * pitch, pitch, side + 2, from,
                              PATCH_PITCH, 1, side + 2);
            }
        }
    }
}

static void transform_inputs(const winograd_plan *p, float *points, corners *energies, int64_t first,
                             int64_t count, int64_t channel, int64_t channels) {
    if (energies) memset(energies, 0, count * sizeof *energies);
    if (p->side == 2) tiles_to_points(p, points, energies, first, count, channel, channels, 0, 2);
    else tiles_to_points(p, points, energies, first, count, channel, channels, 0, 4);
    if (energies) judge_tiles(p, energies, first, count);
}

static void store_pixels(const winograd_plan *p, const floats *pixels, int64_t at, int64_t lanes,
                         int64_t count) {
    const image *y = p->outputs;
    float *to = (float *)p->out + at;
    _Alignas(64) float planes[LANES][SEGMENT_COLUMNS];
    if (y->channel_step == 1) {
        for (int64_t i = 0; i < count; i++) {
            if (y->type == FLOAT32) store_first(to + i * y->column_step, pixels[i], lanes);
            else
                scatter_floats((const float *)(pixels + i), p->out, y->type, at + i * y->column_step, 1,
                               lanes);
        }
    } else if (y->type == FLOAT32 && lanes == LANES) {
        pixels_to_planes(to, (const float *)pixels, y->channel_step, LANES, count);
    } else {
        pixels_to_planes(planes[0], (const float *)pixels, SEGMENT_COLUMNS, LANES, count);
        for (int64_t c = 0; c < lanes; c++)
            scatter_floats(planes[c], p->out, y->type, at + c * y->channel_step, 1, count);
    }
}

static void apply_epilogue(const winograd_plan *p, int64_t at, int64_t filters, int64_t rows,
                           int64_t columns) {
    const image *y = p->outputs;
    if (y->row_step == columns * y->column_step) columns *= rows, rows = 1;
    for (float *out = p->out; rows--; at += y->row_step) {
        if (y->channel_step == 1)
            apply_formula(&p->epilogue, out + at, y->column_step, at, columns, y->column_step, filters);
        else apply_formula(&p->epilogue, out + at, y->channel_step, at, filters, y->channel_step, columns);
    }
}

INLINE void store_tiles(const winograd_plan *p, const float *sums, int64_t first, int64_t count,
                        int64_t filter, int64_t filters, const int side) {
    const image *y = p->outputs;
    const int64_t pitch = p->sum_pitch / LANES;
    floats patch[4 * SEGMENT_COLUMNS];
    FOR_SEGMENTS(s, first, count) {
        const int64_t rows = least(side, y->height - s.row);
        const int64_t columns = least(s.tiles * side, y->width - s.column);
        const int64_t at = s.sample * y->sample_step + filter * y->channel_step + s.row * y->row_step +
                           s.column * y->column_step;
        for (int64_t f = 0; f < filters; f += LANES) {
            const int64_t lanes = least(LANES, filters - f);
            const floats bias = p->has_bias ? load_first(p->bias + filter + f, lanes) : splat(0);
            for (int64_t t = 0; t < s.tiles; t++) {
                const floats *from = (const floats *)(sums + (s.done + t) * PANEL + f);
                floats results[4][4];
                ON_SQUARE(points_to_outputs, side, results[0], 4, 1, side, from, (side + 2) * pitch,
                          pitch, side + 2);
                UNROLL for (int i = 0; i < side; i++)
                    UNROLL for (int j = 0; j < side; j++)
                        patch[i * SEGMENT_COLUMNS + t * side + j] = results[i][j] + bias;
            }
            for (int64_t i = 0; i < rows; i++)
                store_pixels(p, patch + i * SEGMENT_COLUMNS, at + f * y->channel_step + i * y->row_step,
                             lanes, columns);
        }
        apply_epilogue(p, at, filters, rows, columns);
    }
}

INLINE float *own_scratch(const winograd_plan *p, int thread) {
    return p->scratch + p->shared_scratch + thread * p->thread_scratch;
}

/* `weights` are from `winograd_weights`. A task is one block of tiles and `panel_block` panels of
 * filters. Each `run` of channels is summed from zero, which keeps the rounding errors small. */
KERNEL(winograd, winograd_plan) {
    const int64_t points = (p->side + 2) * (p->side + 2);
    const int64_t cuts = ceil_div(p->filters, p->panel_block * PANEL);
    const int64_t first = task / cuts * p->tile_block, count = least(p->tile_block, p->tiles - first);
    const int64_t begin = task % cuts * p->panel_block * PANEL;
    float *inputs = own_scratch(p, thread), *sums = inputs + points * p->input_pitch;
    corners energies[MOST_TILES];
    transform_inputs(p, inputs, begin ? NULL : energies, first, count, 0, p->channels);
    const float *weights = (const float *)p->weights + begin * points * p->channels;
    const int64_t end = least(begin + p->panel_block * PANEL, p->filters);
    for (int64_t filter = begin; filter < end; filter += PANEL) {
        const int64_t filters = least(PANEL, p->filters - filter);
        for (int64_t point = 0; point < points; point++)
            for (int64_t c = 0; c < p->channels; c += p->run) {
                float *out = sums + point * p->sum_pitch;
                product t = {.scalars = inputs + point * p->input_pitch + c, .row_pitch = p->tile_pitch,
                             .vectors = weights, .places = terms_in_order,
                             .terms = least(p->run, p->channels - c),
                             .columns = ceil_div(filters, LANES) * LANES, .addend = c ? out : zero_row,
                             .addend_pitch = c ? PANEL : 0, .out = out, .out_pitch = PANEL};
                fetch_next_panel(&t, PANEL, count);
                FOR_TILES(height, count) multiply_tile(&t, height);
                weights += t.terms * PANEL;
            }
        if (p->side == 2) store_tiles(p, sums, first, count, filter, filters, 2);
        else store_tiles(p, sums, first, count, filter, filters, 4);
    }
}

/* Makes out[panel][point][channel][PANEL], and after it the energies [panel][channel]. A task is
 * WEIGHT_CHANNELS channels of one panel, whose taps lie at `term_at`. With `flipped`, those run from
 * the last to the first. */
PLAN(winograd_weights_plan, const void *weight; float *out; const int64_t *term_at;
     int64_t type, side, flipped, channels, filters, channel_step, filter_step;);

/* cpu/winograd.py has the same number. */
#define WEIGHT_CHANNELS 16

KERNEL(winograd_weights, winograd_weights_plan) {
    const int64_t cuts = ceil_div(p->channels, WEIGHT_CHANNELS), size = p->side + 2;
    const int64_t channel = task % cuts * WEIGHT_CHANNELS, filter = task / cuts * PANEL;
    const int64_t channels = least(WEIGHT_CHANNELS, p->channels - channel);
    const int64_t filters = least(PANEL, p->filters - filter);
    const int64_t pitch = p->channels * PANEL_VECTORS, step = p->flipped ? -PANEL_VECTORS : PANEL_VECTORS;
    floats taps[WEIGHT_CHANNELS][9][PANEL_VECTORS];
    pack_terms((float *)taps, PANEL, &(unpacked){p->weight, p->type, FLOATS, 0, p->filter_step},
               channel * p->channel_step + filter * p->filter_step, p->term_at, 9 * channels, filters);
    float *energies = p->out + (ceil_div(p->filters, PANEL) * PANEL * size * size + task / cuts) * p->channels;
    for (int64_t c = 0; c < channels; c++) {
        floats energy = {0};
        for (int64_t v = 0; v * LANES < filters; v++) {
            const floats *from = (const floats *)taps + (9 * c + 8 * p->flipped) * PANEL_VECTORS + v;
            floats *to =
                (floats *)(p->out + filter * size * size * p->channels + (channel + c) * PANEL) + v;
            if (p->side == 2)
                ON_SQUARE(weights_to_points, 2, to, 4 * pitch, pitch, 4, from, 3 * step, step, 3);
            else ON_SQUARE(weights_to_points, 4, to, 6 * pitch, pitch, 6, from, 3 * step, step, 3);
            energy += padded(plus_energy(splat(0), from, step, 9), least(LANES, filters - v * LANES), 0);
        }
        energies[channel + c] = fold_lanes(energy, plus);
    }
}

/* Also each filter's energy in each of the 9 taps, and then in the points that those came from. */
INLINE void store_weights(const winograd_plan *p, const float *totals, int64_t pitch, float *out,
                          float *energies, int64_t channels, int64_t filters, const int side) {
    for (int64_t f = 0; f < filters; f += LANES) {
        const int64_t lanes = least(LANES, filters - f);
        floats sums[10] = {0};
        for (int64_t c = 0; c < channels; c++) {
            const floats *from = (const floats *)(totals + c * PANEL + f);
            floats taps[9];
            ON_SQUARE(points_to_weights, side, taps, 3, 1, 3, from, (side + 2) * pitch, pitch, side + 2);
            UNROLL for (int tap = 0; tap < 9; tap++) sums[tap] = plus_energy(sums[tap], taps + tap, 0, 1);
            UNROLL for (int row = 0; row < side + 2; row++)
                sums[9] += plus_energy(splat(0), from + row * (side + 2) * pitch, pitch, side + 2);
            pixels_to_planes(out + (f * p->channels + c) * 9, (const float *)taps, p->channels * 9, lanes, 9);
        }
        for (int i = 0; i < 10; i++) store_first(energies + i * p->filters + f, sums[i], lanes);
    }
}

/* `weights` is the outputs' gradient. A task is `channel_block` channels, one panel of filters and
 * `part` tiles. Each part has a whole contiguous weight in `out`, for the caller to add up.
 * `places` steps through a block's tiles. The energies are [part][block of channels][10][filter]. */
KERNEL(winograd_weight_gradient, winograd_plan) {
    const int64_t points = (p->side + 2) * (p->side + 2), cuts = ceil_div(p->channels, p->channel_block);
    const int64_t panels = ceil_div(p->filters, PANEL), part = task / cuts / panels, begin = part * p->part;
    const int64_t channel = task % cuts * p->channel_block;
    const int64_t channels = least(p->channel_block, p->channels - channel);
    const int64_t filter = task / cuts % panels * PANEL, filters = least(PANEL, p->filters - filter);
    const int64_t total_pitch = p->channel_block * PANEL + 16;
    float *inputs = own_scratch(p, thread), *gradients = inputs + points * p->input_pitch;
    float *totals = gradients + points * p->sum_pitch;
    const int64_t end = least(begin + p->part, p->tiles);
    for (int64_t first = begin; first < end; first += p->tile_block) {
        const int64_t count = least(p->tile_block, end - first);
        transform_inputs(p, inputs, NULL, first, count, channel, channels);
        if (p->side == 2) tiles_to_points(p, gradients, NULL, first, count, filter, filters, 1, 2);
        else tiles_to_points(p, gradients, NULL, first, count, filter, filters, 1, 4);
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
    float *energies = p->scratch + FLAG_FLOATS + (part * cuts + task % cuts) * 10 * p->filters + filter;
    if (p->side == 2) store_weights(p, totals, total_pitch / LANES, out, energies, channels, filters, 2);
    else store_weights(p, totals, total_pitch / LANES, out, energies, channels, filters, 4);
}
