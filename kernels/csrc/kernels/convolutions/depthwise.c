/* Convolution in two dimensions, in which each filter sees one channel of its own.
 *
 * A strip is HEIGHT rows of the result, by `column_block` columns, by `channel_block` channels. The
 * inputs that it reads are staged as float32 inside their zeros, so no whole image is ever copied. A
 * tile is one vector in each of its rows. It slides down a column of taps, so that a vector that is
 * loaded serves every row whose window holds it.
 *
 * With `channels_last` the lanes hold channels, and else pixels of a row. Those are adjacent in `x`
 * and `out`, and channels are in the float32 `weight` too. Rows have 3, 5 or 7 taps, a step of 1 or 2
 * and no gaps. A task is `chunk` strips. */
#include "kernels/products/results.h"
#include "kernels/window.h"

#define HEIGHT 7
#define MOST_TAPS 7
EXPORT(depthwise, HEIGHT)

/* Staged rows are `pitch` floats apart, and the first tile reads its columns of taps at `tap_at`.
 * Where the lanes hold pixels and step over some, each remainder of the step is then moved to a
 * copy of its own, `staged_floats` / step long. A row of sums is `sums_pitch` floats. */
PLAN(depthwise_plan, const void *x; const float *weight, *bias; void *out; float *scratch;
     const int64_t *tap_at; window_axis rows, columns;
     int64_t type, channels_last, has_bias, channels, x_sample, x_channel;
     int64_t out_sample, out_channel, out_row, out_column;
     int64_t weight_start, weight_channel, weight_row, weight_column;
     int64_t channel_block, column_block, pitch, staged_floats, sums_pitch, thread_scratch, strips, chunk;
     fused_ops epilogue;);

typedef struct {
    int64_t sample, channel, row, column, channels, rows, columns;
} strip;

/* Removes the innermost of a number's digits, and gives the start of the block that it stands for. */
INLINE int64_t take_block(int64_t *number, int64_t extent, int64_t block) {
    if (extent <= block) return 0;
    const int64_t blocks = ceil_div(extent, block), start = *number % blocks * block;
    *number /= blocks;
    return start;
}

/* Strips are numbered in the order of memory. */
INLINE strip strip_at(const depthwise_plan *p, int64_t number) {
    strip s = {0};
    if (p->channels_last) s.channel = take_block(&number, p->channels, p->channel_block);
    s.column = take_block(&number, p->columns.outputs, p->column_block);
    s.row = take_block(&number, p->rows.outputs, HEIGHT);
    if (!p->channels_last) s.channel = take_block(&number, p->channels, 1);
    s.sample = number;
    s.channels = least(p->channel_block, p->channels - s.channel);
    s.rows = least(HEIGHT, p->rows.outputs - s.row);
    s.columns = least(p->column_block, p->columns.outputs - s.column);
    return s;
}

/* These two write whole vectors. What lies past their end is written later, or is spare. */
INLINE void clear(float *to, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        store(to + i, splat(0));
        /* Else the compiler calls memset, which takes longer than a short row does. */
        __asm__ volatile("" : "+r"(i));
    }
}

INLINE void widen(const int type, float *to, const void *x, int64_t at, int64_t count) {
    FOR_VECTORS(i, n, count, store(to + i, load_data(type, x, at + i, n)));
}

INLINE void stage_as(const int type, const depthwise_plan *p, const strip s, float *to) {
    const window_axis down = p->rows, across = p->columns;
    const void *x = p->x;
    const int64_t top = s.row * down.step - down.pad, left = s.column * across.step - across.pad;
    const int64_t width = (s.columns - 1) * across.step + (across.taps - 1) * across.gap + 1;
    const int64_t begin = least(most(-left, 0), width), end = most(least(across.inputs - left, width), begin);
    const int64_t pixel = p->channel_block, pitch = p->pitch, channels_last = p->channels_last;
    const int64_t first = s.sample * p->x_sample + s.channel * p->x_channel + left * across.input_stride;
    for (int64_t row = top; row < top + (HEIGHT - 1) * down.step + down.taps; row++, to += pitch) {
        if (row < 0 || row >= down.inputs) {
            clear(to, width * pixel);
            continue;
        }
        const int64_t at = first + row * down.input_stride;
        clear(to, begin * pixel);
        if (!channels_last) widen(type, to + begin, x, at + begin, end - begin);
        else for (int64_t i = begin; i < end; i++)
            widen(type, to + i * pixel, x, at + i * across.input_stride, s.channels);
        clear(to + end * pixel, (width - end) * pixel);
    }
}

static void stage(const depthwise_plan *p, strip s, float *to) {
    if (p->type == FLOAT32) stage_as(FLOAT32, p, s, to);
    else if (p->type == FLOAT16) stage_as(FLOAT16, p, s, to);
    else stage_as(BFLOAT16, p, s, to);
}

/* `count` tiles, `x_step` floats apart in the inputs and `sums_step` in the sums. Weights are those
 * of a column of taps, then of the next: vectors if `lanewise`, and else scalars. */
typedef struct {
    const float *x, *weights;
    const int64_t *tap_at;
    float *sums;
    int64_t columns_of_taps, pitch, sums_pitch, count, x_step, sums_step;
    floats bias;
} tiles;

INLINE void slide(tiles t, const int taps, const int step, const int lanewise) {
    for (; t.count--; t.x += t.x_step, t.sums += t.sums_step) {
        floats sums[HEIGHT], factors[MOST_TAPS];
        const float *weights = t.weights;
        UNROLL for (int r = 0; r < HEIGHT; r++) sums[r] = t.bias;
        for (int64_t column = 0; column < t.columns_of_taps; column++, weights += taps * (lanewise ? LANES : 1)) {
            UNROLL for (int k = 0; k < taps; k++) factors[k] = lanewise ? load(weights + k * LANES) : splat(weights[k]);
            const float *x = t.x + t.tap_at[column];
            _Pragma("GCC unroll 32") for (int i = 0; i < (HEIGHT - 1) * step + taps; i++, x += t.pitch) {
                /* Else the compiler keeps every row's offset, and runs out of registers. */
                __asm__("" : "+r"(x));
                floats input = load(x);
#if defined(__AVX2__)
                /* Else the compiler loads it again for each product. */
                __asm__("" : "+v"(input));
#endif
                UNROLL for (int r = 0; r < HEIGHT; r++)
                    if (i >= r * step && i < r * step + taps)
                        sums[r] = multiply_add(factors[i - r * step], input, sums[r]);
            }
        }
        UNROLL for (int r = 0; r < HEIGHT; r++) store(t.sums + r * t.sums_pitch, sums[r]);
    }
}

#define EACH_STEP(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__)
#define EACH_WINDOW(X, lanewise) EACH_STEP(X, 3, lanewise) EACH_STEP(X, 5, lanewise) EACH_STEP(X, 7, lanewise)
#define EACH_SLIDE(X) EACH_WINDOW(X, 0) EACH_WINDOW(X, 1)
#define DEFINE(step, taps, lanewise) \
    static void slide_##taps##_##step##_##lanewise(const tiles *t) { slide(*t, taps, step, lanewise); }
#define LIST(step, taps, lanewise) [lanewise][taps][step] = slide_##taps##_##step##_##lanewise,

EACH_SLIDE(DEFINE)
static void (*const slides[2][MOST_TAPS + 1][3])(const tiles *) = {EACH_SLIDE(LIST)};

#define FOR_TAPS(p, at, channel)                                                                         \
    for (int64_t column_ = 0; column_ < p->columns.taps; column_++)                                      \
        for (int64_t row_ = 0, at = p->weight_start + (channel) * p->weight_channel + column_ * p->weight_column; \
             row_ < p->rows.taps; row_++, at += p->weight_row)

static void across_channels(const depthwise_plan *p, strip s, tiles *t, float *weights, result_runs to) {
    float *const sums = t->sums;
    t->count = s.columns, t->x_step = p->columns.step * p->channel_block, t->sums_step = p->channel_block;
    FOR_VECTORS(c, n, s.channels, {
        float *next = weights;
        FOR_TAPS(p, at, s.channel + c) store(next, load_first(p->weight + at, n)), next += LANES;
        if (p->has_bias) t->bias = load_first(p->bias + s.channel + c, n);
        slides[1][p->rows.taps][p->rows.step](t);
        t->x += LANES, t->sums += LANES;
    });
    to.pitch = p->out_column, to.count = s.columns, to.length = s.channels;
    if (p->out_row == s.columns * p->out_column) to.count *= s.rows, s.rows = 1;
    for (int64_t r = 0; r < s.rows; r++, to.at += p->out_row)
        store_results(&p->epilogue, to, sums + r * p->sums_pitch, p->channel_block);
}

static void across_pixels(const depthwise_plan *p, strip s, tiles *t, float *weights, result_runs to,
                          result_runs *waiting) {
    const int64_t step = p->columns.step, each = p->staged_floats / step;
    if (step > 1) {
        float *parted = (float *)t->x + p->staged_floats;
        for (int64_t i = 0; i < step; i++) {
            /* A step that is known is a shuffle. */
            if (step == 2) copy_every(parted + i * each, t->x + i, 2, each);
            else copy_every(parted + i * each, t->x + i, step, each);
        }
        t->x = parted, t->pitch /= step;
    }
    FOR_TAPS(p, at, s.channel) *weights++ = p->weight[at];
    if (p->has_bias) t->bias = splat(p->bias[s.channel]);
    t->count = ceil_div(s.columns, LANES), t->x_step = t->sums_step = LANES;
    slides[0][p->rows.taps][p->rows.step](t);
    to.pitch = p->out_row, to.count = s.rows, to.length = s.columns;
    store_results(NULL, to, t->sums, p->sums_pitch);
    apply_later(&p->epilogue, waiting, to);
}

KERNEL(depthwise, depthwise_plan) {
    float *sums = p->scratch + thread * p->thread_scratch, *weights = sums + HEIGHT * p->sums_pitch;
    float *staged = weights + p->rows.taps * p->columns.taps * LANES;
    result_runs waiting = {0};
    FOR_SHARE(number, p->chunk, p->strips) {
        const strip s = strip_at(p, number);
        stage(p, s, staged);
        tiles t = {staged, weights, p->tap_at, sums, p->columns.taps, p->pitch, p->sums_pitch};
        const int64_t at = s.sample * p->out_sample + s.channel * p->out_channel + s.row * p->out_row;
        const result_runs to = {p->out, p->type, at + s.column * p->out_column};
        if (p->channels_last) across_channels(p, s, &t, weights, to);
        else across_pixels(p, s, &t, weights, to, &waiting);
    }
    apply_to_results(&p->epilogue, waiting);
}
