#include "winograd_tiles.h"

#include <float.h>

#include "kernels/channels.h"

/* Each lane of a tile's energy starts from this, so a window whose squares underflow spoils its tile. */
#define LEAST_ENERGY 1e-32f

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

void copy_tile(const winograd_plan *p, float *to, int64_t pitch, const void *base, const image *x,
               int64_t tile, int64_t size, int64_t channel, int64_t channels) {
    const segment s = segment_at(p, tile, 1, 0);
    floats patch[6 * PATCH_PITCH];
    for (int64_t c = 0; c < channels; c += LANES) {
        load_patch(patch, base, x, s, p->side, size, channel + c, least(LANES, channels - c));
        for (int64_t i = 0; i < size; i++)
            for (int64_t j = 0; j < size; j++) store(to + (i * size + j) * pitch + c, patch[i * PATCH_PITCH + j]);
    }
}

/* What the energies of `lanes` channels count by. Those of the weights follow them, a panel at a time. */
INLINE floats load_gains(const winograd_plan *p, int64_t channel, int64_t lanes, int weighted) {
    if (!weighted) return padded(splat(1), lanes, 0);
    const int64_t panels = ceil_div(p->filters, PANEL), points = (p->side + 2) * (p->side + 2);
    const float *from = (const float *)p->weights + panels * PANEL * points * p->channels + channel;
    floats gains = {0};
    for (int64_t panel = 0; panel < panels; panel++) gains += load_first(from + panel * p->channels, lanes);
    return gains;
}

/* A tile's energy, and that of each square of 2 × 2 pixels within its rim. Each window holds one such
 * square, so most tiles are cleared by these alone. Underflow only raises the first, and lowers the rest. */
typedef struct {
    floats whole, squares[4];
} energies;

INLINE void add_energies(energies *to, const floats *pixels, floats gains, const int side) {
    floats whole = plus_energy(splat(FLT_MIN), pixels, 1, side + 2) +
                   plus_energy(splat(0), pixels + (side + 1) * PATCH_PITCH, 1, side + 2) +
                   plus_energy(splat(0), pixels + PATCH_PITCH, PATCH_PITCH, side) +
                   plus_energy(splat(0), pixels + PATCH_PITCH + side + 1, PATCH_PITCH, side);
    UNROLL for (int i = 0; i < side * side / 4; i++) {
        const floats *corner = pixels + (1 + i / 2 * 2) * PATCH_PITCH + 1 + i % 2 * 2;
        const floats square = plus_energy(plus_energy(splat(0), corner, 1, 2), corner + PATCH_PITCH, 1, 2);
        to->squares[i] = multiply_add(square, gains, to->squares[i]);
        whole += square;
    }
    to->whole = multiply_add(whole, gains + FLT_MIN, to->whole);
}

/* How many rows and columns of results a segment's tile `t` has. */
INLINE int64_t rows_of(const winograd_plan *p, segment s) { return least(p->side, p->outputs->height - s.row); }
INLINE int64_t columns_of(const winograd_plan *p, segment s, int64_t t) {
    return least(p->side, p->outputs->width - s.column - t * p->side);
}

INLINE int is_clear(const winograd_plan *p, const energies *tile, int64_t rows, int64_t columns) {
    const float whole = fold_lanes(tile->whole, plus);
    int clear = isfinite(whole) != 0;
    UNROLL for (int i = 0; i < 4; i++)
        if (i / 2 * 2 < rows && i % 2 * 2 < columns)
            clear &= whole <= p->contrast * fold_lanes(tile->squares[i], plus);
    return clear;
}

/* The energy of each pixel under a segment, which is zero only if all of its channels are. */
static void measure_pixels(const winograd_plan *p, float *to, segment s, int64_t channel, int64_t channels,
                           int weighted) {
    const int64_t size = p->side + 2, width = s.tiles * p->side + 2;
    floats patch[6 * PATCH_PITCH], sums[6 * PATCH_PITCH];
    memset(sums, 0, size * width * sizeof *sums);
    for (int64_t c = 0; c < channels; c += LANES) {
        const int64_t lanes = least(LANES, channels - c);
        const floats gains = load_gains(p, channel + c, lanes, weighted), some = padded(splat(FLT_MIN), lanes, 0);
        load_patch(patch, p->x, p->inputs, s, p->side, size, channel + c, lanes);
        for (int64_t i = 0; i < size; i++)
            for (int64_t j = 0; j < width; j++) {
                const floats x = patch[i * PATCH_PITCH + j], sum = multiply_add(x * x, gains, sums[i * width + j]);
                sums[i * width + j] = above(choose(x != 0, some, splat(0)), sum);
            }
    }
    for (int64_t i = 0; i < size; i++)
        for (int64_t j = 0; j < width; j++) to[i * PATCH_PITCH + j] = fold_lanes(sums[i * width + j], plus);
}

static verdict judge_windows(const winograd_plan *p, const float *pixels, float whole, int64_t rows,
                             int64_t columns) {
    if (!isfinite(whole)) return SPOILT;
    verdict zeros = 0;
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++) {
            float window = 0;
            UNROLL for (int tap = 0; tap < 9; tap++) window += pixels[(i + tap / 3) * PATCH_PITCH + j + tap % 3];
            if (window == 0) zeros |= 1 << (i * p->side + j);
            else if (whole > p->contrast * window) return SPOILT;
        }
    return zeros;
}

/* Reads again each run of tiles that their squares do not clear. */
static void judge_tiles(const winograd_plan *p, verdict *verdicts, const energies *tiles, int64_t first,
                        int64_t count, int64_t channel, int64_t channels, int weighted) {
    FOR_SEGMENTS(s, first, count)
        for (int64_t t = 0, at = s.done; t < s.tiles; t++, at++)
            verdicts[at] = is_clear(p, tiles + at, rows_of(p, s), columns_of(p, s, t)) ? 0 : SPOILT;
    for (int64_t begin = 0, end; begin < count; begin = end + 1) {
        for (end = begin; end < count && verdicts[end];) end++;
        if (end == begin) continue;
        FOR_SEGMENTS(s, first + begin, end - begin) {
            float pixels[6 * PATCH_PITCH];
            measure_pixels(p, pixels, s, channel, channels, weighted);
            for (int64_t t = 0, at = begin + s.done; t < s.tiles; t++, at++)
                verdicts[at] = judge_windows(p, pixels + t * p->side, fold_lanes(tiles[at].whole, plus),
                                             rows_of(p, s), columns_of(p, s, t));
        }
    }
}

INLINE void inputs_as_points(const winograd_plan *p, float *points, energies *tiles, int64_t first,
                             int64_t count, int64_t channel, int64_t channels, int weighted, const int side) {
    const int64_t pitch = p->input_pitch / LANES, tile_pitch = p->tile_pitch / LANES;
    floats patch[6 * PATCH_PITCH];
    for (int64_t c = 0; c < channels; c += LANES) {
        const int64_t lanes = least(LANES, channels - c);
        const floats gains = load_gains(p, channel + c, lanes, weighted);
        FOR_SEGMENTS(s, first, count) {
            load_patch(patch, p->x, p->inputs, s, side, side + 2, channel + c, lanes);
            floats *to = (floats *)(points + c) + s.done * tile_pitch, *from = patch;
            for (int64_t t = 0; t < s.tiles; t++, to += tile_pitch, from += side) {
                add_energies(tiles + s.done + t, from, gains, side);
                ON_SQUARE(inputs_to_points, side, to, (side + 2) * pitch, pitch, side + 2, from, PATCH_PITCH, 1,
                          side + 2);
            }
        }
    }
}

void transform_inputs(const winograd_plan *p, float *points, verdict *verdicts, int64_t first, int64_t count,
                      int64_t channel, int64_t channels, int weighted) {
    energies tiles[MOST_TILES];
    for (int64_t t = 0; t < count; t++) tiles[t] = (energies){splat(LEAST_ENERGY)};
    if (p->side == 2) inputs_as_points(p, points, tiles, first, count, channel, channels, weighted, 2);
    else inputs_as_points(p, points, tiles, first, count, channel, channels, weighted, 4);
    judge_tiles(p, verdicts, tiles, first, count, channel, channels, weighted);
}

INLINE void gradients_as_points(const winograd_plan *p, float *points, const verdict *verdicts, int64_t first,
                                int64_t count, int64_t filter, int64_t filters, const int side) {
    const int64_t pitch = p->sum_pitch / LANES;
    floats patch[4 * PATCH_PITCH];
    for (int64_t f = 0; f < filters; f += LANES)
        FOR_SEGMENTS(s, first, count) {
            load_patch(patch, p->weights, p->outputs, s, side, side, filter + f, least(LANES, filters - f));
            floats *to = (floats *)(points + f) + s.done * PANEL_VECTORS, *from = patch;
            for (int64_t t = 0; t < s.tiles; t++, to += PANEL_VECTORS, from += side) {
                /* A product, so that what is not finite still shows. */
                if (verdicts[s.done + t])
                    for (int i = 0; i < side * side; i++)
                        if (verdicts[s.done + t] >> i & 1) from[i / side * PATCH_PITCH + i % side] *= 0;
                ON_SQUARE(outputs_to_points, side, to, (side + 2) * pitch, pitch, side + 2, from, PATCH_PITCH, 1,
                          side);
            }
        }
}

void transform_gradients(const winograd_plan *p, float *points, const verdict *verdicts, int64_t first,
                         int64_t count, int64_t filter, int64_t filters) {
    if (p->side == 2) gradients_as_points(p, points, verdicts, first, count, filter, filters, 2);
    else gradients_as_points(p, points, verdicts, first, count, filter, filters, 4);
}
