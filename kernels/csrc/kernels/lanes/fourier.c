/* Fourier transforms of lanes abreast. A length with a large prime factor is transformed by a
 * convolution with a chirp, after Bluestein. */
#include "fourier.h"

/* The operands of `lanes` are the input and the output, which may be the same. A task is `chunk`
 * lanes, and a thread has `size` rows of the scratch.
 *
 * The transform is of `points` rows: the length, or half of it if reals are taken two at a time,
 * with `untangling` to part their spectra. Its first `wanted` frequencies are computed. If `size`
 * is `points`, they lie at `places`. Otherwise they come from `chirp` and its scrambled `spectrum`. */
PLAN(fourier_plan, const real *x; real *out; void *scratch; const level *levels; const int32_t *places;
     const real *twiddles, *chirp, *spectrum, *untangling;
     int64_t chunk, length, points, wanted, size, x_step, out_step, source, target, inverse; double scale; nest lanes;);

static lane_starts doubled(const lane_starts *lanes) {
    lane_starts result = *lanes;
    for (int k = 0; k < LANES; k++) result.at[k] *= 2;
    return result;
}

static void load_pairs(pair *rows, const real *x, const lane_starts *lanes, int64_t step, int64_t count) {
    if (lanes->adjacent) {
        for (int64_t i = 0; i < count; i++) {
            const real *from = x + 2 * (lanes->at[0] + i * step);
            prefetch(from, 8 * step * 2 * sizeof(real)), prefetch(from + LANES, 8 * step * 2 * sizeof(real));
            rows[i] = lanes->count == LANES ? load_complex(from, 1, LANES) : load_complex(from, 1, lanes->count);
        }
    } else if (step == 1) {
        const lane_starts reals = doubled(lanes);
        load_rows((floats *)rows, REAL, x, &reals, 1, 0, 2 * count);
    } else {
        for (int64_t i = 0; i < count; i++)
            for (int k = 0; k < LANES; k++) {
                const real *from = x + 2 * (lanes->at[k] + i * step);
                rows[i].re[k] = from[0], rows[i].im[k] = from[1];
            }
    }
}

/* `reals` is `lanes`, doubled. */
static void store_pairs(const pair *rows, real *out, const lane_starts *lanes, const lane_starts *reals,
                        int64_t step, int64_t first, int64_t count) {
    if (lanes->adjacent) {
        for (int64_t i = 0; i < count; i++) {
            real *to = out + 2 * (lanes->at[0] + (first + i) * step);
            prefetch(to, 8 * step * 2 * sizeof(real)), prefetch(to + LANES, 8 * step * 2 * sizeof(real));
            store_complex(to, 1, rows[i], lanes->count);
        }
    } else if (step == 1) {
        store_rows((const floats *)rows, REAL, out, reals, 1, 2 * first, 2 * count);
    } else {
        for (int k = 0; k < lanes->count; k++)
            for (int64_t i = 0; i < count; i++) {
                real *to = out + reals->at[k] + 2 * (first + i) * step;
                to[0] = rows[i].re[k], to[1] = rows[i].im[k];
            }
    }
}

/* An inverse transform is the forward one between two conjugations. */
static void load_signal(const fourier_plan *p, pair *rows, const lane_starts *lanes) {
    const int64_t length = p->length;
    if (p->source == REALS) {
        load_rows((floats *)rows, REAL, p->x, lanes, p->x_step, 0, length);
        for (int64_t i = length; p->points == length && i--;) rows[i] = (pair){((floats *)rows)[i], {0}};
    } else if (p->source == COMPLEX) {
        load_pairs(rows, p->x, lanes, p->x_step, length);
        for (int64_t i = 0; p->inverse && i < length; i++) rows[i] = conjugate(rows[i]);
    } else {
        load_pairs(rows, p->x, lanes, p->x_step, length / 2 + 1);
        for (int64_t i = 1; 2 * i < length; i++) rows[length - i] = rows[i], rows[i] = conjugate(rows[i]);
        rows[0].im = rows[length % 2 ? 0 : length / 2].im = splat(0);
    }
}

static void convolve(const fourier_plan *p, pair *rows) {
    for (int64_t i = 0; i < p->points; i++) rows[i] = product(rows[i], everywhere(p->chirp + 2 * i));
    memset(rows + p->points, 0, (p->size - p->points) * sizeof *rows);
    transform(rows, p->levels, p->twiddles, 0);
    for (int64_t i = 0; i < p->size; i++) rows[i] = conjugate(product(rows[i], everywhere(p->spectrum + 2 * i)));
    transform(rows, p->levels, p->twiddles, 1);
    for (int64_t i = 0; i < p->wanted; i++) rows[i] = product(conjugate(rows[i]), everywhere(p->chirp + 2 * i));
}

INLINE pair frequency(const fourier_plan *p, const pair *rows, int64_t k) {
    const int64_t points = p->points;
    if (p->source != REALS) return rows[p->places[k]];
    const int64_t own = least(k, p->length - k);
    pair v = rows[p->places[own == points ? 0 : own]];
    if (points < p->length) {
        const pair a = scaled(v, 0.5, 0.5), b = scaled(rows[p->places[own ? points - own : 0]], 0.5, -0.5);
        v = sum(sum(a, b), product(turned(difference(a, b)), everywhere(p->untangling + 2 * own)));
    }
    if (!own || 2 * own == p->length) v.im = splat(0);
    return own == k ? v : conjugate(v);
}

KERNEL(fourier_abreast, fourier_plan) {
    pair *rows = (pair *)p->scratch + thread * p->size, block[ROWS];
    const int64_t total = p->target == HALF_SPECTRUM ? p->length / 2 + 1 : p->length;
    const real scale = p->scale, imaginary_scale = p->inverse ? -scale : scale;
    span s = first_span(&p->lanes, task * p->chunk, p->chunk, LANES);
    for (lane_group group; next_groups(&p->lanes, &s, &group, 1) && !cancelled_before(p->size);) {
        const lane_starts *results = group.of + 1, reals = doubled(results);
        load_signal(p, rows, group.of);
        if (p->size == p->points) transform(rows, p->levels, p->twiddles, 0);
        else convolve(p, rows);
        for (int64_t first = 0; first < total; first += ROWS) {
            const int64_t count = least(ROWS, total - first);
            if (p->target == REALS) {
                for (int64_t i = 0; i < count; i++) ((floats *)block)[i] = rows[p->places[first + i]].re * scale;
                store_rows((floats *)block, REAL, p->out, results, p->out_step, first, count);
            } else {
                for (int64_t i = 0; i < count; i++) block[i] = scaled(frequency(p, rows, first + i), scale, imaginary_scale);
                store_pairs(block, p->out, results, &reals, p->out_step, first, count);
            }
        }
    }
}
