/* Contiguous draws with the values of NumPy's Philox, which is Philox 4×64 of 10 rounds.
 * Element i takes word i of the stream. A task is `chunk` elements, a multiple of 4. */
#define DOUBLE_PRECISION
#include "nest.h"
#include "vector_math.h"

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

/* `out` has the `element_type` FLOAT32, FLOAT64 or BOOL. */
PLAN(draw_plan, const void *key; const double *numbers; void *out; int64_t type, size, chunk;);

#define RUN 256

/* `shape` turns a whole run of fractions into draws, given the distribution's numbers. */
INLINE void draw(const draw_plan *p, int64_t task, void (*shape)(double *run, const double *numbers)) {
    uint64_t key[2];
    memcpy(key, p->key, sizeof key);
    const int64_t end = least((task + 1) * p->chunk, p->size);
    for (int64_t first = task * p->chunk; first < end; first += RUN) {
        _Alignas(64) double run[RUN];
        const int64_t count = least(RUN, end - first);
        for (int64_t k = 0; k < RUN; k += 4 * BLOCKS) fractions(run + k, key, first + k);
        shape(run, p->numbers);
        if (p->type == FLOAT32) for (int64_t k = 0; k < count; k++) ((float *)p->out)[first + k] = run[k];
        else scatter_floats(run, p->out, p->type, first, 1, count);
    }
}

/* The numbers are the span and the start of the range, and the least and most that may be drawn. */
INLINE void to_range(double *run, const double *numbers) {
    const floats span = splat(numbers[0]), start = splat(numbers[1]);
    const floats lowest = splat(numbers[2]), highest = splat(numbers[3]);
    for (int k = 0; k < RUN; k += LANES)
        store(run + k, below(highest, above(lowest, load(run + k) * span + start)));
}

/* The number is a probability. */
INLINE void to_outcomes(double *run, const double *numbers) {
    const double chance = numbers[0];
    for (int k = 0; k < RUN; k++) run[k] = run[k] < chance;
}

/* The number is the mean. */
INLINE void to_exponential(double *run, const double *numbers) {
    const floats mean = splat(numbers[0]);
    for (int k = 0; k < RUN; k += LANES) store(run + k, (0 - logarithm(1 - load(run + k))) * mean);
}

/* Box and Muller's method, on each pair. The numbers are the mean and the standard deviation. */
INLINE void to_normal(double *run, const double *numbers) {
    const double mean = numbers[0], deviation = numbers[1];
    for (double *pairs = run; pairs < run + RUN; pairs += 2 * LANES) {
        floats first, second;
        UNROLL for (int k = 0; k < LANES; k++) first[k] = pairs[2 * k], second[k] = pairs[2 * k + 1];
        const floats radius = square_root(-2 * logarithm(1 - first)), angle = 2 * M_PI * second;
        first = radius * turned_sine(angle, 1) * deviation + mean;
        second = radius * turned_sine(angle, 0) * deviation + mean;
        UNROLL for (int k = 0; k < LANES; k++) pairs[2 * k] = first[k], pairs[2 * k + 1] = second[k];
    }
}

KERNEL(uniform, draw_plan) { draw(p, task, to_range); }
KERNEL(bernoulli, draw_plan) { draw(p, task, to_outcomes); }
KERNEL(exponential, draw_plan) { draw(p, task, to_exponential); }
KERNEL(normal, draw_plan) { draw(p, task, to_normal); }
