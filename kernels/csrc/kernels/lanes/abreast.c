#include "abreast.h"

/* Fewer elements than this are moved one by one, in place of a transpose. */
#define LEAST_TRANSPOSED (LANES / 4)

/* Keeps the compiler from setting up a pointer for each lane, which few rows would not repay. */
#define ANEW(x) (*(const volatile int64_t *)&(x))

/* Fills in LANES starts, and returns the next. */
INLINE int64_t count_off(int64_t *at, int64_t start, int64_t stride) {
    UNROLL for (int i = 0; i < LANES; i++, start += stride) at[i] = start;
    return start;
}

int next_groups(const nest *lanes, span *s, lane_group *groups, int limit) {
    /* Part of a vector is then quicker to load than a whole one from several places. */
    const int in_runs = lanes->strides[0][0] == 1 && lanes->extents[0] >= LANES / 2;
    int made = 0;
    for (; s->left && made < (in_runs ? limit : 1); made++) {
        lane_starts *of = groups[made].of;
        int64_t count = 0, runs = 0;
        if (s->left > LANES && s->index[0] + LANES < lanes->extents[0]) {
            UNROLL for (int k = 0; k < GROUP_OPERANDS; k++) {
                const int64_t stride = lanes->strides[0][k];
                of[k].count = LANES, of[k].adjacent = stride == 1;
                s->at[k] = count_off(of[k].at, s->at[k], stride);
            }
            s->left -= LANES, s->index[0] += LANES;
            continue;
        }
        do {
            measure_span(lanes, s, LANES - count);
            for (int k = 0; k < GROUP_OPERANDS; k++) count_off(of[k].at + count, s->at[k], lanes->strides[0][k]);
            count += s->length, runs++;
            next_span(lanes, s, LANES);
        } while (count < LANES && s->left && !in_runs);
        for (int k = 0; k < GROUP_OPERANDS; k++) {
            const int64_t start = of[k].at[0];
            of[k].count = count, of[k].adjacent = runs == 1 && lanes->strides[0][k] == 1;
            for (int i = 0; i < LANES; i++) of[k].at[count + i] = start;
        }
    }
    return made;
}

INLINE void load_as(floats *rows, int type, const char *base, const lane_starts *lanes, int64_t step,
                    int64_t count) {
    const int64_t *at = lanes->at, width = width_of(type);
    if (lanes->adjacent) {
        for (int64_t i = 0; i < count; i++) {
            prefetch(base, (at[0] + i * step + 2 * LANES) * width);
            rows[i] = load_data(type, base, at[0] + i * step, lanes->count);
        }
    } else if (step == 1 && count >= LEAST_TRANSPOSED) {
        FOR_VECTORS(i, n, count,
            floats square[LANES];
            UNROLL for (int k = 0; k < LANES; k++) {
                prefetch(base, (at[k] + i) * width + 256);
                square[k] = load_data(type, base, at[k] + i, n);
            }
            transpose_square(square);
            UNROLL for (int k = 0; k < LANES; k++) if (k < n) rows[i + k] = square[k]);
    } else {
        /* A vector that is read straight after its elements are written would wait for them. */
        for (int64_t i = 0; i < count; i++, base += step * width)
            UNROLL for (int k = 0; k < LANES; k++) move_element(type, rows + i, k, base, ANEW(at[k]));
        for (int64_t i = 0; type != REAL && i < count; i++) rows[i] = load_data(type, rows + i, 0, LANES);
    }
}

INLINE void store_as(const floats *rows, int type, char *base, const lane_starts *lanes, int64_t step,
                     int64_t count) {
    const int64_t *at = lanes->at, width = width_of(type), present = lanes->count;
    if (lanes->adjacent) {
        for (int64_t i = 0; i < count; i++) {
            prefetch(base, (at[0] + i * step + 2 * LANES) * width);
            store_data(type, base, at[0] + i * step, rows[i], present);
        }
    } else if (step == 1 && count >= LEAST_TRANSPOSED) {
        FOR_VECTORS(i, n, count,
            floats square[LANES];
            UNROLL for (int k = 0; k < LANES; k++) square[k] = rows[i + (k < n ? k : 0)];
            transpose_square(square);
            UNROLL for (int k = 0; k < LANES; k++) if (k < present) {
                prefetch(base, (at[k] + i) * width + 256);
                store_data(type, base, at[k] + i, square[k], n);
            });
    } else {
        for (int64_t i = 0; i < count; i++, base += step * width) {
            floats row;
            store_data(type, &row, 0, rows[i], LANES);
            /* Backwards, so that the first lane has the last word over those that repeat it. */
            UNROLL for (int k = LANES - 1; k >= 0; k--) move_element(type, base, ANEW(at[k]), &row, k);
        }
    }
}

void load_rows(floats *rows, int type, const void *base, const lane_starts *lanes, int64_t step,
               int64_t first, int64_t count) {
    BY_TYPE(type, load_as(rows, known, (const char *)base + first * step * width_of(known), lanes, step, count))
}

void store_rows(const floats *rows, int type, void *base, const lane_starts *lanes, int64_t step,
                int64_t first, int64_t count) {
    BY_TYPE(type, store_as(rows, known, (char *)base + first * step * width_of(known), lanes, step, count))
}
