/* Copies between layouts. The nest's operands are the input, then the output. */
#include "nest.h"

enum { X, OUT };

/* Where both operands lie side by side in the innermost loop. A task is `chunk` elements. */
PLAN(runs_plan, const char *x; char *out; int64_t chunk, itemsize; nest loops;);

KERNEL(copy_runs, runs_plan) {
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk)
        memcpy(p->out + s.at[OUT] * p->itemsize, p->x + s.at[X] * p->itemsize, s.length * p->itemsize);
}

/* For each position of `outer`, `rows` lines of the input, `x_pitch` apart, become `columns` lines
 * of the output, `out_pitch` apart, converted as a nest converts. A task is `chunk` tiles. */
PLAN(transpose_plan, const void *x; void *out;
     int64_t chunk, rows, columns, x_pitch, out_pitch; nest outer;);

/* A tile of each operand fits the first-level cache. cpu/copying.py has the same number. */
#define TILE 64

static void transpose_floats(float *to, int64_t to_pitch, const float *from, int64_t from_pitch,
                             int64_t rows, int64_t columns) {
    FOR_VECTORS(c, width, columns, FOR_VECTORS(r, height, rows,
        transpose_block(to + c * to_pitch + r, to_pitch, height, from + r * from_pitch + c,
                        from_pitch, height, width)));
}

KERNEL(transpose, transpose_plan) {
    _Alignas(64) float input[TILE * TILE], output[TILE * TILE];
    const int64_t across = ceil_div(p->columns, TILE), tiles = across * ceil_div(p->rows, TILE);
    const int64_t x_type = p->outer.types[X], out_type = p->outer.types[OUT];
    FOR_SHARE(tile, p->chunk, tiles * p->outer.size) {
        span s = first_span(&p->outer, tile / tiles, 1, 1);
        int64_t row = tile % tiles / across * TILE, column = tile % across * TILE;
        int64_t rows = least(TILE, p->rows - row), columns = least(TILE, p->columns - column);
        int64_t from = s.at[X] + row * p->x_pitch + column;
        int64_t to = s.at[OUT] + column * p->out_pitch + row;
        /* Reading whole lines first keeps pitches that are powers of two from sharing cache sets. */
        for (int64_t r = 0; r < rows; r++)
            gather_floats(input + r * TILE, p->x, x_type, from + r * p->x_pitch, 1, columns);
        if (out_type == FLOAT32) {
            transpose_floats((float *)p->out + to, p->out_pitch, input, TILE, rows, columns);
            continue;
        }
        transpose_floats(output, TILE, input, TILE, rows, columns);
        for (int64_t c = 0; c < columns; c++)
            scatter_floats(output + c * TILE, p->out, out_type, to + c * p->out_pitch, 1, rows);
    }
}

/* Where both operands lie in short runs of `run` floats. The nest is over the runs. */
PLAN(short_runs_plan, const float *x; float *out; int64_t chunk, run; nest loops;);

KERNEL(copy_short_runs, short_runs_plan) {
    const int64_t x_step = p->loops.strides[0][X], out_step = p->loops.strides[0][OUT], run = p->run;
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk)
        for (int64_t i = 0; i < s.length; i++)
            store_first(p->out + s.at[OUT] + i * out_step, load_first(p->x + s.at[X] + i * x_step, run), run);
}

/* Each word of the contiguous output is an element and, above it, the one `gap` further on. */
PLAN(pair_plan, const uint16_t *x; uint32_t *out; int64_t chunk, gap; nest loops;);

KERNEL(pair_up, pair_plan) {
    const int64_t step = p->loops.strides[0][X];
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk) {
        const uint16_t *restrict low = p->x + s.at[X], *restrict high = low + p->gap;
        uint32_t *restrict out = p->out + s.at[OUT];
        if (step == 1) for (int64_t i = 0; i < s.length; i++) out[i] = low[i] | (uint32_t)high[i] << 16;
        else for (int64_t i = 0; i < s.length; i++) out[i] = low[i * step] | (uint32_t)high[i * step] << 16;
    }
}
