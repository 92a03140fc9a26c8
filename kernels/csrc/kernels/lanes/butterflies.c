#include "fourier.h"

EXPORT(fourier, LARGEST_RADIX, REALS, COMPLEX, HALF_SPECTRUM)

/* A block of up to this many rows stays in the first-level cache. */
#define CACHED_ROWS (32768 / (int64_t)sizeof(pair))

INLINE void of_four(pair *v, int step) {
    const pair a = sum(v[0], v[2 * step]), b = difference(v[0], v[2 * step]);
    const pair c = sum(v[step], v[3 * step]), d = turned(difference(v[step], v[3 * step]));
    v[0] = sum(a, c), v[step] = sum(b, d), v[2 * step] = difference(a, c), v[3 * step] = difference(b, d);
}

INLINE void of_eight(pair *v) {
    const real root = 0.70710678118654752440;
    of_four(v, 2), of_four(v + 1, 2);
    const pair even[4] = {v[0], v[2], v[4], v[6]};
    const pair odd[4] = {v[1], scaled(sum(v[3], turned(v[3])), root, root), turned(v[5]),
                         scaled(difference(turned(v[7]), v[7]), root, root)};
    UNROLL for (int k = 0; k < 4; k++) v[k] = sum(even[k], odd[k]), v[k + 4] = difference(even[k], odd[k]);
}

/* Terms q and radix - q share a cosine, and have opposite sines. */
INLINE void of_odd(pair *v, int radix, const real *roots) {
    pair sums[LARGEST_RADIX / 2 + 1], gaps[LARGEST_RADIX / 2 + 1];
    const pair first = v[0];
    for (int q = 1; 2 * q < radix; q++) {
        sums[q] = sum(v[q], v[radix - q]), gaps[q] = difference(v[q], v[radix - q]);
        v[0] = sum(v[0], sums[q]);
    }
    _Pragma("GCC unroll 3") for (int k = 1; 2 * k < radix; k++) {
        pair even = first, odd = {{0}, {0}};
        int power = k;
        _Pragma("GCC unroll 3") for (int q = 1; 2 * q < radix; q++) {
            const pair root = everywhere(roots + 2 * power);
            even = (pair){multiply_add(sums[q].re, root.re, even.re), multiply_add(sums[q].im, root.re, even.im)};
            odd = (pair){multiply_add(gaps[q].re, root.im, odd.re), multiply_add(gaps[q].im, root.im, odd.im)};
            power += power + k < radix ? k : k - radix;
        }
        v[k] = difference(even, turned(odd)), v[radix - k] = sum(even, turned(odd));
    }
}

#define FOR_RADIX(q) _Pragma("GCC unroll 8") for (int q = 0; q < radix; q++)

INLINE void butterflies(pair *rows, int radix, int is_odd, int64_t part, const real *roots, int64_t blocks,
                        int64_t begin, int64_t end, int scrambled) {
    for (; blocks--; rows += radix * part)
        for (int64_t j = begin; j < end; j++) {
            const real *factors = roots + 2 * (radix + j * (radix - 1) - 1);
            pair v[LARGEST_RADIX];
            FOR_RADIX(q) v[q] = rows[j + q * part];
            if (j && scrambled) FOR_RADIX(q) if (q) v[q] = product(v[q], everywhere(factors + 2 * q));
            if (is_odd) of_odd(v, radix, roots);
            else if (radix == 8) of_eight(v);
            else if (radix == 4) of_four(v, 1);
            else v[2] = v[0], v[0] = sum(v[2], v[1]), v[1] = difference(v[2], v[1]);
            if (j && !scrambled) FOR_RADIX(q) if (q) v[q] = product(v[q], everywhere(factors + 2 * q));
            FOR_RADIX(q) rows[j + q * part] = v[q];
        }
}

void run_level(pair *rows, const level *at, const real *twiddles, int64_t blocks, int64_t begin,
               int64_t end, int scrambled) {
#define WITH(radix, is_odd) butterflies(rows, radix, is_odd, at->part, twiddles + at->at, blocks, begin, end, scrambled)
    switch (at->radix) {
    case 1: return;
    case 2: return WITH(2, 0);
    case 3: return WITH(3, 1);
    case 4: return WITH(4, 0);
    case 5: return WITH(5, 1);
    case 7: return WITH(7, 1);
    case 8: return WITH(8, 0);
    default: return WITH(at->radix, 1);
    }
}

static void transform_blocks(pair *rows, const level *at, const real *twiddles, int64_t blocks, int scrambled) {
    const int64_t radix = at->radix, part = at->part;
    if (!scrambled) run_level(rows, at, twiddles, blocks, 0, part, 0);
    if (part > 1) {
        const int64_t parts = blocks * radix, together = most(CACHED_ROWS / part, 1);
        for (int64_t q = 0; q < parts; q += together)
            transform_blocks(rows + q * part, at + 1, twiddles, least(together, parts - q), scrambled);
    }
    if (scrambled) run_level(rows, at, twiddles, blocks, 0, part, 1);
}

void transform(pair *rows, const level *levels, const real *twiddles, int scrambled) {
    transform_blocks(rows, levels, twiddles, 1, scrambled);
}
