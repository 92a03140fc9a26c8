/* Convolution in float32, as a product of the weights with shifted copies of the input.
 *
 * A task takes one sample, one group, `block` output positions and `filter_block` filters. It
 * stages `planes` copies of each input channel in its scratch, `pitch` floats apart: plane k holds,
 * for each output position, the input that lies origins[3k..3k+2] from its window's corner. Term j
 * of the sum then reads the run of positions at offsets[j], so taps that differ by whole output
 * rows share a plane, which goes `overhang` positions past the block for them.
 *
 * `x` and `weight` may have any strides: term j of a filter lies at weight_offsets[j], and that
 * table runs on for AHEAD more. `bias` and `out` are contiguous. With `paired`, the elements of `x`
 * and `weight` are pairs of bfloat16s. Terms are summed in order, whatever the blocking. */
#include "blas.h"
#include "vector.h"
#include "window.h"

PLAN(conv_plan, const float *x, *weight, *bias; float *out, *scratch;
     const int64_t *origins, *offsets, *weight_offsets; int64_t group_stride, filter_stride, paired;
     int64_t has_bias, groups, channels, filters, terms, positions, sample_stride, channel_stride;
     int64_t block, filter_block, planes, overhang, pitch, thread_scratch;
     window_axis depth, height, width;);

/* The tile of sums that is held in registers: filters by vectors of positions. */
#define TILE_FILTERS 6
#define TILE_VECTORS (REGISTERS / 8)
/* How many terms ahead the weights are fetched. cpu/convolution.py has the same number. */
#define AHEAD 48

INLINE void stage_plane(const conv_plan *p, const float *x, const int64_t *origin, int64_t first,
                        int64_t count, float *plane, int64_t step) {
    const window_axis d = p->depth, h = p->height, w = p->width;
    const int64_t channel_pitch = p->planes * p->pitch, channel_stride = p->channel_stride;
    const range valid = inside(origin[2] - w.pad, w.step, w.outputs, w.inputs);
    int64_t row = first / w.outputs, column = first % w.outputs;
    /* The overhang runs on past the end of the outermost axis. */
    int flat = d.outputs == 1 && d.taps == 1;
    int64_t od = flat ? 0 : row / h.outputs, oh = flat ? row : row % h.outputs;
    for (int64_t at = 0; at < count; at += w.outputs - column, column = 0) {
        int64_t z = od * d.step + origin[0] - d.pad, y = oh * h.step + origin[1] - h.pad;
        int64_t begin = most(column, valid.begin), end = least(column + count - at, valid.end);
        if (z >= 0 && z < d.inputs && y >= 0 && y < h.inputs && begin < end) {
            const float *from = x + z * d.input_stride + y * h.input_stride +
                                (begin * w.step + origin[2] - w.pad) * w.input_stride;
            float *to = plane + at + begin - column;
            for (int64_t c = 0; c < p->channels; c++)
                copy_every(to + c * channel_pitch, from + c * channel_stride, step, end - begin);
        }
        if (++oh == h.outputs && !flat) oh = 0, od++;
    }
}

static void stage(const conv_plan *p, const float *x, int64_t first, int64_t count, float *staged) {
    int64_t step = p->width.step * p->width.input_stride;
    memset(staged, 0, sizeof(float) * p->channels * p->planes * p->pitch);
    for (int64_t k = 0; k < p->planes; k++) {
        const int64_t *origin = p->origins + 3 * k;
        float *plane = staged + k * p->pitch;
        if (step == 1) stage_plane(p, x, origin, first, count, plane, 1);
        else if (step == 2) stage_plane(p, x, origin, first, count, plane, 2);
        else stage_plane(p, x, origin, first, count, plane, step);
    }
}

/* `filters` of the tile's `rows` are real, and `count` of its positions. */
INLINE void tile(const conv_plan *p, const float *weight, const float *bias, const float *staged,
                 float *out, int64_t filters, int64_t count, const int rows, const int vectors,
                 const int paired) {
    floats sums[TILE_FILTERS][TILE_VECTORS];
    const float *weights[TILE_FILTERS];
    const int64_t terms = p->terms, *offsets = p->offsets, *places = p->weight_offsets;
    UNROLL for (int r = 0; r < rows; r++) {
        weights[r] = weight + least(r, filters - 1) * p->filter_stride;
        UNROLL for (int v = 0; v < vectors; v++)
            sums[r][v] = splat(bias ? bias[least(r, filters - 1)] : 0);
    }
    for (int64_t j = 0; j < terms; j++) {
        floats inputs[TILE_VECTORS];
        __builtin_prefetch(weights[0] + places[j + AHEAD]);
        __builtin_prefetch(weights[rows - 1] + places[j + AHEAD]);
        UNROLL for (int v = 0; v < vectors; v++) inputs[v] = load(staged + offsets[j] + v * LANES);
        UNROLL for (int r = 0; r < rows; r++) {
            floats w = splat(weights[r][places[j]]);
            UNROLL for (int v = 0; v < vectors; v++)
                sums[r][v] = add_products(w, inputs[v], sums[r][v], paired);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
            if (r < filters)
                store_first(out + r * p->positions + v * LANES, sums[r][v],
                            v + 1 < vectors ? LANES : count - v * LANES);
}

INLINE void tile_row(const conv_plan *p, const float *weight, const float *bias, const float *staged,
                     float *out, int64_t filters, int64_t count, const int rows, const int paired) {
    for (int64_t at = 0; at < count;) {
        /* Tiles of even width, since a narrow one leaves the multipliers idle. */
        int64_t left = ceil_div(count - at, LANES);
        int64_t vectors = left >= 2 * TILE_VECTORS ? TILE_VECTORS
                          : left > TILE_VECTORS    ? (left + 1) / 2
                                                   : left;
        int64_t width = least(vectors * LANES, count - at);
        UNROLL for (int v = 1; v <= TILE_VECTORS; v++)
            if (v == vectors)
                tile(p, weight, bias, staged + at, out + at, filters, width, rows, v, paired);
        at += width;
    }
}

KERNEL(conv, conv_plan) {
    int64_t filter_blocks = ceil_div(p->filters, p->filter_block);
    int64_t blocks = ceil_div(p->positions, p->block);
    int64_t filter = task % filter_blocks * p->filter_block;
    int64_t first = task / filter_blocks % blocks * p->block;
    int64_t image = task / filter_blocks / blocks, group = image % p->groups;
    int64_t count = least(p->block, p->positions - first);
    float *staged = p->scratch + thread * p->thread_scratch;
    stage(p, p->x + image / p->groups * p->sample_stride + group * p->channels * p->channel_stride,
          first, count + p->overhang, staged);
    for (int64_t end = least(filter + p->filter_block, p->filters); filter < end; filter += TILE_FILTERS) {
        const float *weight = p->weight + group * p->group_stride + filter * p->filter_stride;
        const float *bias = p->has_bias ? p->bias + group * p->filters + filter : NULL;
        float *out = p->out + (image * p->filters + filter) * p->positions + first;
        int64_t filters = least(end - filter, TILE_FILTERS);
        if (LANES == 16 && p->paired) tile_row(p, weight, bias, staged, out, filters, count, TILE_FILTERS, 1);
        else if (filters == 1) tile_row(p, weight, bias, staged, out, filters, count, 1, 0);
        else if (filters <= 4) tile_row(p, weight, bias, staged, out, filters, count, 4, 0);
        else tile_row(p, weight, bias, staged, out, filters, count, TILE_FILTERS, 0);
    }
}

/* The weight gradient: `y` times the transpose of the staged input.
 *
 * A task takes `channel_block` channels of one group, and `part` of the samples' blocks of
 * positions. Each part has a whole weight of its own in `out`, and the caller adds those up.
 * Long blocks are multiplied where they lie. For short ones, `gemm` is the address of CBLAS's
 * function, and each tap has a plane. `y` and `out` are contiguous. */
PLAN(weight_gradient_plan, const float *x, *y; float *out, *scratch; const int64_t *origins, *offsets;
     int64_t gemm, paired, samples, groups, channels, filters, taps, positions;
     int64_t sample_stride, channel_stride, block, channel_block, part, planes, overhang, pitch;
     window_axis depth, height, width;);

#define DOT_FILTERS (REGISTERS / 8)
#define DOT_TERMS 6

/* Adds the dot products of `filters` rows of `y` with `terms` staged runs to `out`. */
INLINE void dots(const float *y, int64_t y_pitch, const float *staged, const int64_t *offsets, float *out,
                 int64_t out_pitch, int64_t filters, int64_t terms, int64_t count, const int rows,
                 const int paired) {
    floats sums[DOT_FILTERS][DOT_TERMS] = {0};
    const float *lines[DOT_FILTERS], *runs[DOT_TERMS];
    UNROLL for (int r = 0; r < rows; r++) lines[r] = y + least(r, filters - 1) * y_pitch;
    UNROLL for (int j = 0; j < DOT_TERMS; j++) runs[j] = staged + offsets[least(j, terms - 1)];
    FOR_VECTORS(i, n, count, {
        floats factors[DOT_FILTERS];
        UNROLL for (int r = 0; r < rows; r++) factors[r] = load_first(lines[r] + i, n);
        UNROLL for (int j = 0; j < DOT_TERMS; j++) {
            floats v = load_first(runs[j] + i, n);
            UNROLL for (int r = 0; r < rows; r++) sums[r][j] = add_products(factors[r], v, sums[r][j], paired);
        }
    });
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int j = 0; j < DOT_TERMS; j++)
            if (r < filters && j < terms) out[r * out_pitch + j] += fold_lanes(sums[r][j], plus);
}

INLINE void all_dots(const weight_gradient_plan *p, const float *y, const float *staged, float *out,
                     int64_t terms, int64_t count, const int rows, const int paired) {
    const int64_t pitch = p->channels * p->taps;
    for (int64_t j = 0; j < terms; j += DOT_TERMS)
        for (int64_t f = 0; f < p->filters; f += rows)
            dots(y + f * p->positions, p->positions, staged, p->offsets + j, out + f * pitch + j, pitch,
                 p->filters - f, terms - j, count, rows, paired);
}

KERNEL(conv_weight_gradient, weight_gradient_plan) {
    void (*gemm)(int, int, int, int, int, int, float, const float *, int, const float *, int, float,
                 float *, int) = (void *)p->gemm;
    const int64_t cuts = ceil_div(p->channels, p->channel_block), terms = p->channels * p->taps;
    const int64_t channel = task % cuts * p->channel_block, group = task / cuts % p->groups;
    const int64_t part = task / cuts / p->groups, blocks = ceil_div(p->positions, p->block);
    const conv_plan staging = {
        .origins = p->origins, .channels = least(p->channel_block, p->channels - channel),
        .channel_stride = p->channel_stride, .planes = p->planes, .pitch = p->pitch,
        .depth = p->depth, .height = p->height, .width = p->width};
    const int64_t rows = staging.channels * p->taps;
    float *staged = p->scratch + thread * p->channel_block * p->planes * p->pitch;
    float *out = p->out + (part * p->groups + group) * p->filters * terms + channel * p->taps;
    for (int64_t filter = 0; filter < p->filters; filter++) fill_floats(out + filter * terms, 0, rows);
    for (int64_t item = part * p->part; item < least((part + 1) * p->part, p->samples * blocks); item++) {
        int64_t sample = item / blocks, first = item % blocks * p->block;
        int64_t count = least(p->block, p->positions - first);
        const float *y = p->y + (sample * p->groups + group) * p->filters * p->positions + first;
        stage(&staging,
              p->x + sample * p->sample_stride + (group * p->channels + channel) * p->channel_stride,
              first, count + p->overhang, staged);
        if (gemm)
            gemm(ROW_MAJOR, AS_IS, TRANSPOSED, p->filters, rows, count, 1, y, p->positions, staged, p->pitch,
                 1, out, terms);
        else if (LANES == 16 && p->paired) all_dots(p, y, staged, out, rows, count, DOT_FILTERS, 1);
        else if (p->filters == 1) all_dots(p, y, staged, out, rows, count, 1, 0);
        else all_dots(p, y, staged, out, rows, count, DOT_FILTERS, 0);
    }
}
