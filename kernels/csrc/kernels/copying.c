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

/* Two rows of 16-bit elements as one of words. In that form they are transposed with half the work. */
static void pair_rows(float *to, const uint16_t *first, const uint16_t *second, int64_t count) {
    FOR_VECTORS(i, n, count, store(to + i, (floats)((words)load_data(BFLOAT16, first, i, n) >> 16 |
                                                    (words)load_data(BFLOAT16, second, i, n))));
}

/* With up to this many rows, tiles go down before they go across, so that the output is written in order. */
#define FEW_ROWS (4 * TILE)

KERNEL(transpose, transpose_plan) {
    _Alignas(64) float input[TILE * TILE], output[TILE * TILE];
    const int64_t across = ceil_div(p->columns, TILE), down = ceil_div(p->rows, TILE), tiles = across * down;
    const int64_t x_type = p->outer.types[X], out_type = p->outer.types[OUT];
    const int in_pairs = x_type == UINT16 && out_type == UINT16;
    /* Short rows that lie close together are one stretch of memory, which needs no copy. */
    const int in_place = x_type == FLOAT32 && p->x_pitch > 0 && p->x_pitch <= TILE;
    FOR_SHARE(tile, p->chunk, tiles * p->outer.size) {
        span s = first_span(&p->outer, tile / tiles, 1, 1);
        int64_t row = TILE * (p->rows <= FEW_ROWS ? tile % down : tile % tiles / across);
        int64_t column = TILE * (p->rows <= FEW_ROWS ? tile % tiles / down : tile % across);
        int64_t rows = least(TILE, p->rows - row), columns = least(TILE, p->columns - column);
        int64_t from = s.at[X] + row * p->x_pitch + column;
        int64_t to = s.at[OUT] + column * p->out_pitch + row;
        int64_t to_next = column + TILE < p->columns ? TILE : TILE * p->x_pitch - column;
        /* Reading whole lines first keeps pitches that are powers of two from sharing cache sets. */
        for (int64_t r = 0; r < most(in_place ? 0 : rows, columns); r++) {
            /* The lines are too many and too short for the processor to see where they lead. */
            if (r < columns) prefetch_line(p->out, out_type, to + r * p->out_pitch, rows);
            if (r >= rows || in_place) continue;
            const int64_t line = from + r * p->x_pitch;
            prefetch_line(p->x, x_type, line + to_next, least(TILE, p->columns));
            if (!in_pairs) gather_floats(input + r * TILE, p->x, x_type, line, 1, columns);
            else if (r % 2 == 0) {
                const uint16_t *first = (const uint16_t *)p->x + line;
                pair_rows(input + r / 2 * TILE, first, r + 1 < rows ? first + p->x_pitch : first, columns);
            }
        }
        const float *source = in_place ? (const float *)p->x + from : input;
        const int64_t pitch = in_place ? p->x_pitch : TILE;
        if (out_type == FLOAT32) {
            transpose_floats((float *)p->out + to, p->out_pitch, source, pitch, rows, columns);
            continue;
        }
        transpose_floats(output, TILE, source, pitch, in_pairs ? ceil_div(rows, 2) : rows, columns);
        for (int64_t c = 0; c < columns; c++, to += p->out_pitch)
            if (in_pairs) memcpy((uint16_t *)p->out + to, output + c * TILE, 2 * rows);
            else scatter_floats(output + c * TILE, p->out, out_type, to, 1, rows);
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
