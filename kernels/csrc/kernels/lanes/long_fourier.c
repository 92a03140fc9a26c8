/* Fourier transforms of long signals, each of which fills the vectors and the threads by itself.
 *
 * A signal is cut into LANES segments of `size` points. A short transform across the segments, and
 * a twist, leave LANES signals that are transformed abreast. Row k then holds the frequencies from
 * k·LANES on. A convolution multiplies two such spectra, and takes the same steps backwards. */
#include "fourier.h"

/* Row r is twisted by the product of rows r % FINE and FINE + r / FINE of the twists. */
#define FINE 128
/* The chirp's roots of unity are split likewise. */
#define FINE_ROOTS 2048
EXPORT(long_fourier, FINE, FINE_ROOTS)

/* exp(-πi·j²/length) for each j. `roots` are the 2·length-th roots. A task is `chunk` of them. */
PLAN(chirp_plan, real *chirp; const double *roots; int64_t length, chunk;);

KERNEL(make_chirp, chirp_plan) {
    const int64_t period = 2 * p->length, first = task * p->chunk;
    int64_t power = (__int128)first * first % period;
    FOR_SHARE(j, p->chunk, p->length) {
        const double *a = p->roots + 2 * (power & (FINE_ROOTS - 1));
        const double *b = p->roots + 2 * (FINE_ROOTS + (uint64_t)power / FINE_ROOTS);
        p->chirp[2 * j] = a[0] * b[0] - a[1] * b[1], p->chirp[2 * j + 1] = a[0] * b[1] + a[1] * b[0];
        power += 2 * j + 1;
        power -= power >= period ? period : 0;
    }
}

/* Moves between signals, over which `lanes` steps, and their rows. A task is `chunk` of one's rows.
 *
 * A signal's first `direct` points are in memory, `step` apart. So are the last `mirrored` of its
 * `period`, which repeat points 1, 2 and on from the end, as conjugates if it is of a real signal's
 * spectrum. The rest are zero. `across` is the transform across segments. */
PLAN(signal_plan, real *signals; pair *rows; const real *chirp; const level *across;
     const int32_t *across_places, *places; const real *twiddles, *twists;
     int64_t chunk, size, step, side, direct, mirrored, period, chirps, inverse; double scale; nest lanes;);

INLINE pair twist(const signal_plan *p, int64_t row) {
    const real *a = p->twists + row % FINE * 2 * LANES, *b = p->twists + (FINE + row / FINE) * 2 * LANES;
    return product((pair){load(a), load(a + LANES)}, (pair){load(b), load(b + LANES)});
}

INLINE void transpose_pairs(pair *to, const pair *from, const int32_t *places) {
    floats v[LANES];
    UNROLL for (int k = 0; k < LANES; k++) v[k] = from[places ? places[k] : k].re;
    transpose_square(v);
    UNROLL for (int k = 0; k < LANES; k++) to[k].re = v[k];
    UNROLL for (int k = 0; k < LANES; k++) v[k] = from[places ? places[k] : k].im;
    transpose_square(v);
    UNROLL for (int k = 0; k < LANES; k++) to[k].im = v[k];
}

INLINE pair chirp_at(const signal_plan *p, int64_t j, int64_t count) {
    return count == LANES ? load_complex(p->chirp + 2 * j, 1, LANES) : load_complex(p->chirp + 2 * j, 1, count);
}

/* The vector of points from `j` on. */
INLINE pair read_points(const signal_plan *p, const real *x, int64_t j) {
    const int64_t step = p->step, turn = p->period - p->mirrored, halved = p->side == HALF_SPECTRUM;
    pair v = {{0}, {0}};
    if (j >= p->period || (j >= p->direct && j + LANES <= turn)) return v;
    if (p->side == REALS) {
        v.re = load_every(x + j * step, step, least(p->direct - j, LANES));
    } else if (j && j + LANES < p->direct) {
        v = load_complex(x + 2 * j * step, step, LANES);
    } else if (j >= turn && j + LANES <= p->period && step == 1) {
        const ints backwards = LANES - 1 - lane_numbers();
        v = load_complex(x + 2 * (p->period - j - LANES + 1), 1, LANES);
        v = (pair){shuffled(v.re, backwards), shuffled(halved ? -v.im : v.im, backwards)};
    } else {
        for (int64_t k = 0, at = j; k < LANES && at < p->period; k++, at++) {
            if (at >= p->direct && at < turn) continue;
            const real *from = x + 2 * (at < turn ? at : p->period - at) * step;
            v.re[k] = from[0], v.im[k] = halved && at >= turn ? -from[1] : from[1];
            if (halved && (!at || 2 * at == p->period)) v.im[k] = 0;
        }
    }
    if (p->inverse) v = conjugate(v);
    return p->chirps ? product(v, chirp_at(p, j, least(p->period - j, LANES))) : v;
}

INLINE void write_points(const signal_plan *p, real *out, int64_t j, pair v, int64_t count) {
    const int64_t step = p->step;
    const real scale = p->scale;
    if ((count = least(count, p->direct - j)) <= 0) return;
    if (p->chirps) v = product(conjugate(v), chirp_at(p, j, count));
    v = scaled(v, scale, p->inverse ? -scale : scale);
    if (p->side == REALS) {
        if (step == 1) store_first(out + j, v.re, count);
        else for (int k = 0; k < count; k++) out[(j + k) * step] = v.re[k];
        return;
    }
    if (p->side == HALF_SPECTRUM) {
        if (!j) v.im[0] = 0;
        if (2 * (j + count - 1) == p->period) v.im[count - 1] = 0;
    }
    store_complex(out + 2 * j * step, step, v, count);
    const int64_t skipped = !j, end = least(count, p->mirrored + 1 - j);
    if (!skipped && end == LANES) {
        const ints backwards = LANES - 1 - lane_numbers();
        v = (pair){shuffled(v.re, backwards), shuffled(-v.im, backwards)};
        return store_complex(out + 2 * (p->period - j - LANES + 1) * step, step, v, LANES);
    }
    for (int64_t k = skipped; k < end; k++) {
        real *to = out + 2 * (p->period - j - k) * step;
        to[0] = v.re[k], to[1] = -v.im[k];
    }
}

typedef struct {
    real *signal;
    pair *rows;
    int64_t begin, end;
} portion;

INLINE portion portion_of(const signal_plan *p, int64_t task) {
    const int64_t each = ceil_div(p->size, p->chunk), number = task / each, begin = task % each * p->chunk;
    const int64_t at = first_span(&p->lanes, number, 1, 1).at[0] * (p->side == REALS ? 1 : 2);
    return (portion){p->signals + at, p->rows + number * p->size, begin, least(begin + p->chunk, p->size)};
}

KERNEL(spread_signal, signal_plan) {
    const portion own = portion_of(p, task);
    for (int64_t row = own.begin; row < own.end; row += LANES) {
        pair segments[LANES], square[LANES];
        for (int k = 0; k < LANES; k++) segments[k] = read_points(p, own.signal, k * p->size + row);
        transform(segments, p->across, p->twiddles, 0);
        transpose_pairs(square, segments, p->across_places);
        for (int k = 0; k < least(LANES, own.end - row); k++) own.rows[row + k] = product(square[k], twist(p, row + k));
    }
}

KERNEL(collect_spectrum, signal_plan) {
    const portion own = portion_of(p, task);
    for (int64_t row = own.begin; row < own.end && row * LANES < p->direct; row++) {
        const pair *later = own.rows + p->places[least(row + 8, p->size - 1)];
        prefetch(&later->re, 0), prefetch(&later->im, 0);
        write_points(p, own.signal, row * LANES, own.rows[p->places[row]], LANES);
    }
}

KERNEL(collect_convolution, signal_plan) {
    const portion own = portion_of(p, task);
    for (int64_t row = own.begin; row < own.end; row += LANES) {
        const int64_t count = least(LANES, own.end - row);
        pair segments[LANES], square[LANES];
        for (int k = 0; k < LANES; k++) square[k] = k < count ? product(own.rows[row + k], twist(p, row + k)) : square[0];
        transpose_pairs(segments, square, NULL);
        transform(segments, p->across, p->twiddles, 0);
        for (int k = 0; k < LANES; k++)
            write_points(p, own.signal, k * p->size + row, segments[p->across_places[k]], count);
    }
}

/* One level over many blocks. A task is `chunk` of one block's butterflies. */
PLAN(level_plan, pair *rows; const level *at; const real *twiddles; int64_t chunk, scrambled;);

KERNEL(fourier_level, level_plan) {
    const int64_t part = p->at->part, each = ceil_div(part, p->chunk), begin = task % each * p->chunk;
    run_level(p->rows + task / each * p->at->radix * part, p->at, p->twiddles, 1, begin,
              least(begin + p->chunk, part), p->scrambled);
}

/* The last levels. A task is one of the `blocks` of each of `signals`. If they are convolved, the
 * first is the filter, whose block is transformed once for them all. */
PLAN(blocks_plan, pair *rows; const level *levels; const real *twiddles;
     int64_t blocks, signals, convolves; double scale;);

KERNEL(fourier_blocks, blocks_plan) {
    const int64_t size = p->levels->radix * p->levels->part;
    pair *filter = p->rows + task * size;
    transform(filter, p->levels, p->twiddles, 0);
    for (int64_t signal = 1; signal < p->signals && !pool_cancelled(); signal++) {
        pair *rows = filter + signal * p->blocks * size;
        transform(rows, p->levels, p->twiddles, 0);
        if (!p->convolves) continue;
        for (int64_t i = 0; i < size; i++) rows[i] = conjugate(product(rows[i], scaled(filter[i], p->scale, p->scale)));
        transform(rows, p->levels, p->twiddles, 1);
    }
}
