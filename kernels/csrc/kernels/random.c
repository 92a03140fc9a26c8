/* Contiguous draws with the values of NumPy's Philox, which is Philox 4×64 of 10 rounds.
 * Element i takes word i of the stream. A task is `chunk` elements, a multiple of 4. */
#include <string.h>

#include "kernel.h"

/* Blocks of four words that are worked out side by side, so that no product waits for another. */
#define BLOCKS 2

/* Numbers from 0 up to 1, from word `first` on. */
INLINE void fractions(double to[4 * BLOCKS], const uint64_t key[2], int64_t first) {
    uint64_t words[BLOCKS][4] = {0}, key0 = key[0], key1 = key[1];
    UNROLL for (int b = 0; b < BLOCKS; b++) words[b][0] = first / 4 + b + 1;
    UNROLL for (int round = 0; round < 10; round++) {
        UNROLL for (int b = 0; b < BLOCKS; b++) {
            uint64_t *w = words[b];
            const __uint128_t even = (__uint128_t)w[0] * 0xD2E7470EE14C6C93;
            const __uint128_t odd = (__uint128_t)w[2] * 0xCA5A826395121157;
            w[0] = (uint64_t)(odd >> 64) ^ w[1] ^ key0, w[1] = odd;
            w[2] = (uint64_t)(even >> 64) ^ w[3] ^ key1, w[3] = even;
        }
        key0 += 0x9E3779B97F4A7C15, key1 += 0xBB67AE8584CAA73B;
    }
    UNROLL for (int k = 0; k < 4 * BLOCKS; k++) to[k] = (int64_t)(words[k / 4][k % 4] >> 11) * 0x1p-53;
}

PLAN(draw_plan, const void *key; const double *numbers; void *out; int64_t size, chunk;);

/* Each element is `value`, of its `fraction` and the `numbers`. */
#define DRAW(name, type, value)                                                        \
    KERNEL(name, draw_plan) {                                                          \
        uint64_t key[2];                                                               \
        memcpy(key, p->key, sizeof key);                                               \
        const double *numbers = p->numbers;                                            \
        type *restrict out = p->out;                                                   \
        const int64_t end = least((task + 1) * p->chunk, p->size);                     \
        for (int64_t first = task * p->chunk; first < end; first += RUN) {             \
            double drawn[RUN];                                                         \
            const int64_t count = least(RUN, end - first);                             \
            for (int64_t k = 0; k < count; k += 4 * BLOCKS) fractions(drawn + k, key, first + k); \
            for (int64_t k = 0; k < count; k++) {                                      \
                const double fraction = drawn[k];                                      \
                out[first + k] = (value);                                              \
            }                                                                          \
        }                                                                              \
    }

#define RUN 256

/* The numbers are the span and the start of the range, and the least and most that may be drawn. */
INLINE double in_range(double fraction, const double *numbers) {
    const double x = fraction * numbers[0] + numbers[1], raised = x < numbers[2] ? numbers[2] : x;
    return raised > numbers[3] ? numbers[3] : raised;
}

DRAW(uniform_float32, float, in_range(fraction, numbers))
DRAW(uniform_float64, double, in_range(fraction, numbers))
DRAW(bernoulli_bool, uint8_t, fraction < numbers[0])
