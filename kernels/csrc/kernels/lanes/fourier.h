/* Fourier transforms of rows in place, one transform in each of a vector's lanes. */
#pragma once
#include "abreast.h"

#define LARGEST_RADIX 127

/* What a side holds: reals, complex numbers, or the first half of the spectrum of reals. */
enum side { REALS, COMPLEX, HALF_SPECTRUM };

typedef struct {
    floats re, im;
} pair;

/* One round of butterflies, on blocks of `radix` parts of `part` rows. Its reals start at `at` in
 * the twiddles: the radix's roots of unity, then `radix - 1` factors for each row of a part. */
typedef struct {
    int64_t radix, part, at;
} level;

INLINE pair sum(pair a, pair b) { return (pair){a.re + b.re, a.im + b.im}; }
INLINE pair difference(pair a, pair b) { return (pair){a.re - b.re, a.im - b.im}; }
INLINE pair conjugate(pair a) { return (pair){a.re, -a.im}; }
INLINE pair scaled(pair a, real re, real im) { return (pair){a.re * re, a.im * im}; }
/* Times -i. */
INLINE pair turned(pair a) { return (pair){a.im, -a.re}; }
INLINE pair everywhere(const real *number) { return (pair){splat(number[0]), splat(number[1])}; }

INLINE pair product(pair a, pair b) {
    return (pair){multiply_add(a.re, b.re, -(a.im * b.im)), multiply_add(a.re, b.im, a.im * b.re)};
}

/* `count` complex numbers, `step` of them apart. */
INLINE pair load_complex(const real *from, int64_t step, int64_t count) {
    return (pair){load_every(from, 2 * step, count), load_every(from + 1, 2 * step, count)};
}

INLINE void store_complex(real *to, int64_t step, pair v, int64_t count) {
    if (step == 1 && count == LANES) {
        const ints half = lane_numbers() >> 1, odd = (lane_numbers() & 1) != 0;
        store(to, choose(odd, shuffled(v.im, half), shuffled(v.re, half)));
        store(to + LANES, choose(odd, shuffled(v.im, half + LANES / 2), shuffled(v.re, half + LANES / 2)));
    } else {
        for (int k = 0; k < count; k++) to[2 * k * step] = v.re[k], to[2 * k * step + 1] = v.im[k];
    }
}

#define run_level BY_PRECISION(run_level, run_level_of_doubles)
#define transform BY_PRECISION(transform, transform_doubles)

/* The butterflies from `begin` to `end` of each of `blocks` blocks. */
void run_level(pair *rows, const level *at, const real *twiddles, int64_t blocks, int64_t begin,
               int64_t end, int scrambled);
/* The forward transform of one block, by this level and those after it. Rows in order come out
 * with their digits reversed, and rows that are so `scrambled` come out in order. */
void transform(pair *rows, const level *levels, const real *twiddles, int scrambled);
