/* Copies between layouts. The nest's operands are the input, then the output. */
#include "nest.h"

enum { X, OUT };

/* Where both operands lie side by side in the innermost loop. A task is `chunk` elements.
 * The output may be the very same view as the input. */
PLAN(runs_plan, const char *x; char *out; int64_t chunk, itemsize; nest loops;);

KERNEL(copy_runs, runs_plan) {
    if (p->x == p->out) return;
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk)
        memcpy(p->out + s.at[OUT] * p->itemsize, p->x + s.at[X] * p->itemsize, s.length * p->itemsize);
}

/* For each position of `outer`, `rows` lines of the input, `x_pitch` apart, become `columns` lines
 * of the output, `out_pitch` apart, converted as a nest converts. A task is `chunk` tiles. */
PLAN(transpose_plan, const void *x; void *out;
     int64_t chunk, rows, columns, x_pitch, out_pitch; nest outer;);

/* A tile of each operand fits the first-level cache. */
#define TILE 64
EXPORT(copying, TILE)

static void transpose_floats(float *to, int64_t to_pitch, const float *from, int64_t from_pitch,
                             int64_t rows, int64_t columns) {
    FOR_VECTORS(c, width, columns, FOR_VECTORS(r, height, rows,
        transpose_block(to + c * to_pitch + r, to_pitch, height, from + r * from_pitch + c,
                        from_pitch, height, width)));
}

INLINE void prefetch_line(const void *base, int64_t type, int64_t at, int64_t count) {
    const int64_t size = type == FLOAT32 || type == INT32 ? 4 : type == INT8 || type == UINT8 || type == BOOL ? 1 : 2;
    for (int64_t byte = 0; byte < count * size; byte += 64) prefetch(base, at * size + byte);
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
        int64_t to_next = column + TILE < p->columns ? TILE : TILE * p->x_pitch - column;
        /* Reading whole lines first keeps pitches that are powers of two from sharing cache sets. */
        for (int64_t r = 0; r < most(rows, columns); r++) {
            /* The lines are too many and too short for the processor to see where they lead. */
            if (r < columns) prefetch_line(p->out, out_type, to + r * p->out_pitch, rows);
            if (r >= rows) continue;
            prefetch_line(p->x, x_type, from + r * p->x_pitch + to_next, TILE);
            gather_floats(input + r * TILE, p->x, x_type, from + r * p->x_pitch, 1, columns);
        }
        if (out_type == FLOAT32) {
            transpose_floats((float *)p->out + to, p->out_pitch, input, TILE, rows, columns);
            continue;
        }
        transpose_floats(output, TILE, input, TILE, rows, columns);
        for (int64_t c = 0; c < columns; c++)
            scatter_floats(output + c * TILE, p->out, out_type, to + c * p->out_pitch, 1, rows);
    }
}

/* Each element of the input fills `times` adjacent ones of the output. The nest is over the input,
 * and a task is `chunk` of its elements, which need not be aligned. */
PLAN(repeat_plan, const void *x; void *out; int64_t chunk, times; nest loops;);

/* Known counts let the compiler use vectors. */
#define REPEAT_SPAN(times, x_step, out_step) \
    for (int64_t i = 0; i < s.length; i++)   \
        for (int64_t k = 0; k < times; k++) out[i * out_step + k] = x[i * x_step]

#define REPEAT(bytes, type)                                                                    \
    KERNEL(copy_repeating_##bytes, repeat_plan) {                                              \
        typedef type item __attribute__((aligned(1)));                                         \
        const int64_t x_step = p->loops.strides[0][X], out_step = p->loops.strides[0][OUT];    \
        const int64_t times = p->times, packed = x_step == 1 && out_step == times ? times : 0; \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk) {                         \
            const item *restrict x = (const item *)p->x + s.at[X];                             \
            item *restrict out = (item *)p->out + s.at[OUT];                                   \
            if (packed == 2) REPEAT_SPAN(2, 1, 2);                                             \
            else if (packed == 3) REPEAT_SPAN(3, 1, 3);                                        \
            else if (packed == 4) REPEAT_SPAN(4, 1, 4);                                        \
            else REPEAT_SPAN(times, x_step, out_step);                                         \
        }                                                                                      \
    }

REPEAT(1, uint8_t) REPEAT(2, uint16_t) REPEAT(4, uint32_t) REPEAT(8, uint64_t)
