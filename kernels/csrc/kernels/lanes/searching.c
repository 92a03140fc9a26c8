/* Searches in sorted rows. NaN counts as the largest value. */
#include "kernels/along.h"

#define PRECEDES(a, b) (!((a) >= (b)) & ((a) == (a)))
#define FOLLOWS(a, b) PRECEDES(b, a)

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
    SEARCH(search_left_##dtype, type, PRECEDES(probe, value))      \
    SEARCH(search_right_##dtype, type, !FOLLOWS(probe, value))

ORDERED(float32, float)
ORDERED(float64, double)
ORDERED(int32, int32_t)
ORDERED(int64, int64_t)
