/* 3 × 3 convolution of stride 1 by Winograd's method, and directly for the tiles which that spoils. */
#include "kernels/channels.h"
#include "kernels/products/results.h"
#include "pool.h"
#include "winograd_tiles.h"

static void store_pixels(const winograd_plan *p, const floats *pixels, int64_t at, int64_t lanes,
                         int64_t count) {
    const image *y = p->outputs;
    float *to = (float *)p->out + at;
    _Alignas(64) float planes[LANES][SEGMENT_COLUMNS];
    if (y->channel_step == 1) {
        for (int64_t i = 0; i < count; i++) {
            if (y->type == FLOAT32) store_first(to + i * y->column_step, pixels[i], lanes);
            else store_data(y->type, p->out, at + i * y->column_step, pixels[i], lanes);
        }
    } else if (y->type == FLOAT32 && lanes == LANES) {
        pixels_to_planes(to, (const float *)pixels, y->channel_step, LANES, count);
    } else {
        pixels_to_planes((float *)planes, (const float *)pixels, SEGMENT_COLUMNS, LANES, count);
        for (int64_t c = 0; c < lanes; c++)
            scatter_floats(planes[c], p->out, y->type, at + c * y->channel_step, 1, count);
    }
}

static void apply_epilogue(const winograd_plan *p, int64_t at, int64_t filters, int64_t rows,
                           int64_t columns) {
    const image *y = p->outputs;
    if (y->row_step == columns * y->column_step) columns *= rows, rows = 1;
    result_runs to = {p->out, y->type, at, y->column_step, columns, filters};
    if (y->channel_step != 1) to.pitch = y->channel_step, to.count = filters, to.length = columns;
    for (; rows--; to.at += y->row_step) apply_to_results(&p->epilogue, to);
}

INLINE int64_t result_at(const image *y, segment s, int64_t filter) {
    return s.sample * y->sample_step + filter * y->channel_step + s.row * y->row_step + s.column * y->column_step;
}

INLINE void store_tiles(const winograd_plan *p, const float *sums, const verdict *verdicts, int64_t first,
                        int64_t count, int64_t filter, int64_t filters, const int side) {
    const image *y = p->outputs;
    const int64_t pitch = p->sum_pitch / LANES;
    floats patch[4 * SEGMENT_COLUMNS];
    FOR_SEGMENTS(s, first, count) {
        const int64_t rows = least(side, y->height - s.row);
        const int64_t columns = least(s.tiles * side, y->width - s.column);
        const int64_t at = result_at(y, s, filter);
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
                if (verdicts[s.done + t])
                    for (int i = 0; i < side * side; i++)
                        if (verdicts[s.done + t] >> i & 1)
                            patch[i / side * SEGMENT_COLUMNS + t * side + i % side] = bias;
            }
            for (int64_t i = 0; i < rows; i++)
                store_pixels(p, patch + i * SEGMENT_COLUMNS, at + f * y->channel_step + i * y->row_step,
                             lanes, columns);
        }
        apply_epilogue(p, at, filters, rows, columns);
    }
}

/* A task is one block of tiles and `panel_block` panels of filters. */
typedef struct {
    int64_t first, count, begin, end;
} block;

INLINE block block_of(const winograd_plan *p, int64_t task) {
    const int64_t filters = p->panel_block * PANEL, cuts = ceil_div(p->filters, filters);
    const int64_t first = task / cuts * p->tile_block, begin = task % cuts * filters;
    return (block){first, least(p->tile_block, p->tiles - first), begin, least(begin + filters, p->filters)};
}

/* A byte for each tile, after the flag: whether it is spoilt. */
INLINE uint8_t *marks(const winograd_plan *p) { return (uint8_t *)(p->scratch + FLAG_FLOATS); }

/* `weights` are from `winograd_weights`. Each `run` of channels is summed from zero, which keeps the
 * rounding errors small. It sets the flag if it leaves tiles to `winograd_redo`. */
KERNEL(winograd, winograd_plan) {
    const block b = block_of(p, task);
    const int64_t points = (p->side + 2) * (p->side + 2), first = b.first, count = b.count;
    float *inputs = own_scratch(p, thread), *sums = inputs + points * p->input_pitch;
    verdict verdicts[MOST_TILES];
    transform_inputs(p, inputs, verdicts, first, count, 0, p->channels, 1);
    int64_t spoilt = 0;
    for (int64_t t = 0; t < count; t++) {
        spoilt += verdicts[t] == SPOILT;
        if (!b.begin) marks(p)[first + t] = verdicts[t] == SPOILT;
    }
    if (spoilt) set_flag(p);
    if (spoilt == count) return;
    const float *weights = (const float *)p->weights + b.begin * points * p->channels;
    for (int64_t filter = b.begin; filter < b.end && !pool_cancelled(); filter += PANEL) {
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
        if (p->side == 2) store_tiles(p, sums, verdicts, first, count, filter, filters, 2);
        else store_tiles(p, sums, verdicts, first, count, filter, filters, 4);
    }
}

/* `pixels` are the tile's inputs, `tile_pitch` apart. */
static void redo_tile(const winograd_plan *p, const float *pixels, int64_t tile, int64_t filter) {
    const image *y = p->outputs;
    const segment s = segment_at(p, tile, 1, 0);
    const int64_t rows = least(p->side, y->height - s.row), columns = least(p->side, y->width - s.column);
    const int64_t size = p->side + 2, filters = least(PANEL, p->filters - filter), at = result_at(y, s, filter);
    int64_t row_at[16];
    floats sums[16][PANEL_VECTORS], line[4];
    for (int64_t i = 0; i < rows * columns; i++) row_at[i] = (i / columns * size + i % columns) * p->tile_pitch;
    for (int64_t tap = 0; tap < 9; tap++) {
        product t = {.scalars = pixels + (tap / 3 * size + tap % 3) * p->tile_pitch, .row_at = row_at,
                     .vectors = (const float *)p->weights + (9 * filter + tap * PANEL) * p->channels,
                     .terms = p->channels, .columns = ceil_div(filters, LANES) * LANES,
                     .addend = tap ? (float *)sums : zero_row, .addend_pitch = tap ? PANEL : 0,
                     .out = (float *)sums, .out_pitch = PANEL};
        multiply_by_panel(t, rows * columns, 1);
    }
    for (int64_t f = 0; f < filters; f += LANES) {
        const int64_t lanes = least(LANES, filters - f);
        const floats bias = p->has_bias ? load_first(p->bias + filter + f, lanes) : splat(0);
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = 0; j < columns; j++) line[j] = sums[i * columns + j][f / LANES] + bias;
            store_pixels(p, line, at + f * y->channel_step + i * y->row_step, lanes, columns);
        }
    }
    apply_epilogue(p, at, filters, rows, columns);
}

/* The tiles that `winograd` marked, by the direct method. `weights` are those for a side of 1. */
KERNEL(winograd_redo, winograd_plan) {
    const block b = block_of(p, task);
    const int64_t size = p->side + 2, tile_floats = size * size * p->tile_pitch;
    float *inputs = own_scratch(p, thread);
    int64_t spoilt[MOST_TILES], count = 0;
    for (int64_t tile = b.first; tile < b.first + b.count; tile++)
        if (marks(p)[tile]) spoilt[count++] = tile;
    for (int64_t t = 0; t < count; t++)
        copy_tile(p, inputs + t * tile_floats, p->tile_pitch, p->x, p->inputs, spoilt[t], size, 0, p->channels);
    for (int64_t filter = b.begin; filter < b.end && !pool_cancelled(); filter += PANEL)
        for (int64_t t = 0; t < count; t++) redo_tile(p, inputs + t * tile_floats, spoilt[t], filter);
}

/* Makes out[panel][point][channel][PANEL], and after it the energies [panel][channel]. A task is
 * WEIGHT_CHANNELS channels of one panel, whose taps lie at `term_at`. With `flipped`, those run from
 * the last to the first. A `side` of 1 is the direct method, whose points are the taps. */
PLAN(winograd_weights_plan, const void *weight; float *out; const int64_t *term_at;
     int64_t type, side, flipped, channels, filters, channel_step, filter_step;);

#define WEIGHT_CHANNELS 16
EXPORT(winograd, WEIGHT_CHANNELS, MOST_TILES, GRADIENT_CHANNELS, FLAG_FLOATS)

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
    floats by_tap[PANEL_VECTORS][9] = {0};
    for (int64_t c = 0; c < channels; c++) {
        floats energy = {0};
        for (int64_t v = 0; v * LANES < filters; v++) {
            const floats *from = (const floats *)taps + (9 * c + 8 * p->flipped) * PANEL_VECTORS + v;
            floats *to =
                (floats *)(p->out + filter * size * size * p->channels + (channel + c) * PANEL) + v;
            if (p->side == 1)
                for (int tap = 0; tap < 9; tap++) to[tap * pitch] = from[tap * step];
            else if (p->side == 2)
                ON_SQUARE(weights_to_points, 2, to, 4 * pitch, pitch, 4, from, 3 * step, step, 3);
            else ON_SQUARE(weights_to_points, 4, to, 6 * pitch, pitch, 6, from, 3 * step, step, 3);
            const int64_t lanes = least(LANES, filters - v * LANES);
            energy += padded(plus_energy(splat(0), from, step, 9), lanes, 0);
            UNROLL for (int tap = 0; tap < 9; tap++)
                by_tap[v][tap] = above(by_tap[v][tap], magnitude(from[tap * step]));
        }
        energies[channel + c] = fold_lanes(energy, plus);
    }
    /* A filter's tap that is zero in all these channels is masked. What it meets must not reach the
     * result, so such weights spoil every tile. */
    floats weakest = splat(1);
    for (int64_t v = 0; v * LANES < filters; v++)
        for (int tap = 0; tap < 9; tap++)
            weakest = below(weakest, padded(by_tap[v][tap], least(LANES, filters - v * LANES), 1));
    if (fold_lanes(weakest, below) == 0) energies[channel] = INFINITY;
}
