/* Copies of elements that lie in short runs, or none. */
#include "fused_ops.h"
#include "kernels/patterns.h"

#define MOST_ROW_BYTES 2048
EXPORT(patterns, SCATTERED, MOST_ROW_BYTES)

/* Where a vector's elements are near each other, two loads and a shuffle fetch them all. */
#if defined(__clang__) || !(defined(__AVX2__) || defined(__aarch64__))
#define TAKE_WINDOW(type, lanes) (void)lows, (void)last
#else
#define TAKE_WINDOW(type, lanes)                                                           \
    typedef type items __attribute__((vector_size(lanes * sizeof(type))));                 \
    typedef int32_t places __attribute__((vector_size(lanes * 4)));                        \
    if (lows[i] != SCATTERED && lows[i] + (int64_t)2 * lanes - 1 <= last) {                \
        items low, high;                                                                   \
        places wanted;                                                                     \
        memcpy(&low, x + lows[i], sizeof low), memcpy(&high, x + lows[i] + lanes, sizeof high); \
        memcpy(&wanted, offsets + i, sizeof wanted);                                       \
        low = __builtin_shuffle(low, high, __builtin_convertvector(wanted - lows[i], items)); \
        memcpy(out + i, &low, sizeof low);                                                 \
        continue;                                                                          \
    }
#endif

#define GATHER(type, lanes)                                                                \
    if (p->itemsize == sizeof(type)) {                                                     \
        typedef type item __attribute__((aligned(1), may_alias));                          \
        const item *x = (const item *)base + at;                                           \
        item *out = to;                                                                    \
        int64_t i = 0;                                                                     \
        for (; i + lanes <= count; i += lanes) {                                           \
            TAKE_WINDOW(type, lanes);                                                      \
            UNROLL for (int k = 0; k < lanes; k++) out[i + k] = x[offsets[i + k]];         \
        }                                                                                  \
        for (; i < count; i++) out[i] = x[offsets[i]];                                     \
        return;                                                                            \
    }

void gather_pattern(void *to, const void *base, int64_t at, const pattern *p, int64_t first, int64_t count) {
    const int32_t *offsets = p->offsets + first % p->period, *lows = offsets + p->period + BLOCK;
    at += first / p->period * p->leap;
    const int64_t last = p->highest - at;
    GATHER(uint32_t, LANES) GATHER(uint16_t, LANES) GATHER(uint64_t, LANES / 2) GATHER(uint8_t, LANES)
}

/* The output's rows, of `length` elements, are copied in pieces of `width`. The operands of `pieces`
 * are the row in the input, the piece in the output, and the piece in its row. A task is `chunk` pieces. */
PLAN(pattern_plan, const char *x; char *out; const pattern *row; int64_t length, width, chunk; nest pieces;);

KERNEL(copy_pattern, pattern_plan) {
    FOR_SPANS(s, &p->pieces, task * p->chunk, p->chunk, 1)
        gather_pattern(p->out + s.at[1] * p->row->itemsize, p->x, s.at[0], p->row, s.at[2],
                       least(p->width, p->length - s.at[2]));
}

/* Moves of a known size, of which the last may overlap the one before. */
#define COPY_ROWS(size)                                                                    \
    if (bytes >= size) {                                                                   \
        for (; rows--; to += to_pitch, from += from_pitch) {                               \
            if (size == 32) for (int64_t i = size; i + size < bytes; i += size) memcpy(to + i, from + i, size); \
            memcpy(to, from, size), memcpy(to + bytes - size, from + bytes - size, size);  \
        }                                                                                  \
        return;                                                                            \
    }

static void copy_rows(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int64_t rows,
                      int64_t bytes) {
    COPY_ROWS(32) COPY_ROWS(16) COPY_ROWS(8) COPY_ROWS(4) COPY_ROWS(2) COPY_ROWS(1)
}

/* Where both operands lie in short runs of `bytes`. The nest is over the runs, `chunk` to a task. */
PLAN(short_runs_plan, const char *x; char *out; int64_t chunk, bytes, itemsize; nest loops;);

KERNEL(copy_short_runs, short_runs_plan) {
    const int64_t size = p->itemsize, *steps = p->loops.strides[0];
    if (p->x == p->out) return;
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk)
        copy_rows(p->out + s.at[1] * size, steps[1] * size, p->x + s.at[0] * size, steps[0] * size, s.length,
                  p->bytes);
}

/* One input's share of each row. If it `repeats`, it is one element. All are counted in bytes. */
typedef struct {
    int64_t bytes, pitch, repeats;
} row_part;

/* Joins the rows of `count` inputs, which are the first arrays of `operands`. The output is the next.
 * A task is `chunk` rows, taken a few at a time so that each cache line is written to memory once. */
PLAN(join_plan, fused_ops operands; const row_part *parts; int64_t count, rows, row_bytes, itemsize, chunk;);

KERNEL(join_rows, join_plan) {
    char repeated[MOST_ROW_BYTES];
    const int64_t end = least((task + 1) * p->chunk, p->rows), height = 4 * MOST_ROW_BYTES / p->row_bytes;
    for (int64_t row = task * p->chunk; row < end; row += height) {
        char *to = (char *)p->operands.arrays[p->count] + row * p->row_bytes;
        for (int64_t k = 0; k < p->count; to += p->parts[k++].bytes) {
            const row_part part = p->parts[k];
            const char *from = (const char *)p->operands.arrays[k] + row * part.pitch;
            if (part.repeats) copy_rows(repeated, p->itemsize, from, 0, part.bytes / p->itemsize, p->itemsize);
            copy_rows(to, p->row_bytes, part.repeats ? repeated : from, part.pitch, least(height, end - row),
                      part.bytes);
        }
    }
}
