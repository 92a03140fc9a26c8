/* Selections and searches in order. NaN counts as the largest value. */
#include "along.h"

#define PRECEDES(a, b) (!((a) >= (b)) & ((a) == (a)))
#define FOLLOWS(a, b) PRECEDES(b, a)

#define MOST_KEPT 32
EXPORT(sorting, MOST_KEPT)

/* As `along_plan`, for the places of the first `count` elements in order. Of equals, the earlier
 * goes first. */
PLAN(selection_plan, const void *x; void *out; int64_t chunk, length, x_step, out_step, count; nest lanes;);

#define SELECTION(name, type, beats)                                                    \
    KERNEL(name, selection_plan) {                                                      \
        const int64_t length = p->length, x_step = p->x_step, last = p->count - 1;      \
        FOR_SPANS(s, &p->lanes, task * p->chunk, p->chunk, 1) {                         \
            const type *x = (const type *)p->x + s.at[0];                               \
            type kept[MOST_KEPT], worst = 0;                                            \
            int64_t places[MOST_KEPT];                                                  \
            FOR_POLLED(i, 0, length) {                                                  \
                const type term = x[i * x_step];                                        \
                if (__builtin_expect(!beats(term, worst) && i > last, 1)) continue;     \
                int64_t k = least(i, last);                                             \
                for (; k && beats(term, kept[k - 1]); k--) kept[k] = kept[k - 1], places[k] = places[k - 1]; \
                kept[k] = term, places[k] = i, worst = kept[least(i, last)];            \
            }                                                                           \
            for (int64_t k = 0; k <= last; k++) ((int64_t *)p->out)[s.at[1] + k * p->out_step] = places[k]; \
        }                                                                               \
    }

/* All are contiguous. Each `width` of the `size` wanted values are looked for in a row of `length`.
 * A task is `chunk` of them. */
PLAN(search_plan, const void *rows, *wanted; int64_t *out; int64_t length, width, size, chunk;);

#define SEARCH(name, type, goes_after)                                                  \
    KERNEL(name, search_plan) {                                                         \
        const int64_t end = least((task + 1) * p->chunk, p->size);                      \
        for (int64_t first = task * p->chunk, count; first < end; first += count) {     \
            const type *row = (const type *)p->rows + first / p->width * p->length;     \
            const type *wanted = (const type *)p->wanted + first;                       \
            int64_t *restrict places = p->out + first;                                  \
            count = least(least(end - first, p->width - first % p->width), WIDE);       \
            memset(places, 0, count * sizeof *places);                                  \
            /* All take each step together, so that none waits for its own last load. */ \
            for (int64_t left = p->length, half; left; left = left > 1 ? left - half : 0) { \
                half = most(left / 2, 1);                                               \
                for (int64_t k = 0; k < count; k++) {                                   \
                    const type probe = row[places[k] + half - 1], value = wanted[k];    \
                    places[k] += half & -(int64_t)(goes_after);                         \
                }                                                                       \
            }                                                                           \
        }                                                                               \
    }

#define ORDERED(dtype, type)                                       \
    SELECTION(smallest_##dtype, type, PRECEDES)                    \
    SELECTION(largest_##dtype, type, FOLLOWS)                      \
    SEARCH(search_left_##dtype, type, PRECEDES(probe, value))      \
    SEARCH(search_right_##dtype, type, !FOLLOWS(probe, value))

ORDERED(float32, float)
ORDERED(float64, double)
ORDERED(int32, int32_t)
ORDERED(int64, int64_t)
