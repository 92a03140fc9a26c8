/* Lays out the operands of quantized.c. The weight and x may have any strides. */
#include "quantized.h"

#define LARGEST_ACTIVATION 127.0f

typedef uint8_t bytes __attribute__((vector_size(LANES)));

/* One term of up to LANES columns. `column` is even. */
INLINE words codes_of_term(const quantized_plan *p, int64_t column, int64_t columns, int64_t term) {
    const strided_operand w = p->operands[WEIGHT];
    const int across = p->paired_across, along = p->bits == 4 && !across;
    const uint8_t *from = (const uint8_t *)p->weight + (column >> across) * w.across + (term >> along) * w.along;
    bytes found = {0};
    if (w.across == 1 && columns == LANES && across) memcpy(&found, from, LANES / 2);
    else if (w.across == 1 && columns == LANES) memcpy(&found, from, LANES);
    else for (int lane = 0; lane < columns >> across; lane++) found[lane] = from[lane * w.across];
    const words codes = __builtin_convertvector(found, words);
    if (!across) return along ? codes >> (uint32_t)(term % 2 * 4) & 15 : codes;
    return (words)shuffled((floats)codes, lane_numbers() >> 1) >> (words)(lane_numbers() & 1) * 4 & 15;
}

/* Up to LANES words of up to LANES columns, whose bytes are adjacent. */
INLINE void turn_words(const quantized_plan *p, floats v[LANES], int64_t column, int64_t columns,
                       int64_t word) {
    const int64_t pitch = p->operands[WEIGHT].across;
    const int64_t left = least(p->depth * p->bits / 8 - 4 * word, sizeof *v);
    const uint8_t *from = (const uint8_t *)p->weight + column * pitch + 4 * word;
    for (int c = 0; c < LANES; c++) {
        v[c] = splat(0);
        if (c < columns && left == sizeof *v) memcpy(v + c, from + c * pitch, sizeof *v);
        else if (c < columns && left > 0) memcpy(v + c, from + c * pitch, left);
    }
    transpose_square(v);
}

void pack_codes(const quantized_plan *p, float *panel, int64_t column, int64_t first, int64_t count) {
    const strided_operand w = p->operands[WEIGHT];
    const uint32_t raise = w.type == UINT8 ? 0 : p->bits == 4 ? 0x88888888 : 0x80808080;
    const int64_t each = 32 / p->bits;
    for (int64_t c = 0; c < PANEL; c += LANES) {
        const int64_t columns = least(p->columns - column - c, LANES);
        for (int64_t word = 0; word < count; word += LANES) {
            floats v[LANES] = {0};
            const int64_t n = least(count - word, LANES), start = (first + word) * each;
            if (columns > 0 && w.along == 1 && !p->paired_across)
                turn_words(p, v, column + c, columns, first + word);
            else if (columns > 0)
                for (int64_t i = 0; i < n; i++)
                    for (int64_t k = 0, term = start + i * each; k < each && term < p->depth; k++, term++)
                        v[i] = (floats)((words)v[i] | codes_of_term(p, column + c, columns, term)
                                                          << (uint32_t)(k * p->bits));
            for (int64_t i = 0; i < n; i++)
                store(panel + (word + i) * PANEL + c, (floats)((words)v[i] ^ raise));
        }
    }
}

/* A task is one panel. */
KERNEL(pack_quantized, quantized_plan) {
    const int64_t count = p->terms * p->bits / 32;
    pack_codes(p, (float *)p->out + task * count * PANEL, task * PANEL, 0, count);
}

/* `count` terms of a row, with zeros past its end. */
INLINE void read_terms(const quantized_plan *p, float *to, int64_t row, int64_t first, int64_t count) {
    const strided_operand x = p->operands[X];
    const int64_t present = most(least(count, p->depth - first), 0);
    gather_floats(to, p->x, x.type, row * x.across + first * x.along, x.along, present);
    fill_floats(to + present, 0, count - present);
}

INLINE floats larger_sizes(floats largest, const float *values, int64_t count) {
    FOR_VECTORS(i, n, count, largest = maximum(largest, magnitude(load_first(values + i, n))));
    return largest;
}

/* NaN if the group holds a NaN or an infinity. `values` are the `held` terms from `first` on. */
INLINE float step_of_group(const quantized_plan *p, int64_t row, int64_t first, const float *values,
                           int64_t held) {
    _Alignas(64) float more[CHUNK + LANES];
    const int64_t length = least(p->rounded_pieces * p->piece, p->terms - first);
    floats largest = larger_sizes(splat(0), values, least(length, held));
    for (int64_t at = held; at < length; at += CHUNK) {
        read_terms(p, more, row, first + at, least(length - at, CHUNK));
        largest = larger_sizes(largest, more, least(length - at, CHUNK));
    }
    const float size = fold_lanes(largest, maximum);
    return size / LARGEST_ACTIVATION + (size - size);
}

/* With 4 bits, terms are put in the order in which a word's codes are unpacked. */
INLINE void store_terms(char *to, floats v, int64_t count, int64_t bits, const int arithmetic) {
    const ints lane = lane_numbers();
    if (arithmetic == FLOATS) return store_first((float *)to, v, count);
    if (arithmetic == PAIRS) {
        if (bits == 4) v = shuffled(v, (lane & ~7) | (lane >> 1 & 3) | (lane & 1) << 2);
        return store_halves((uint16_t *)to, __builtin_convertvector((words)v >> 16, halves), count);
    }
    if (bits == 4) v = shuffled(v, (lane & ~7) | (lane & 3) << 1 | (lane >> 2 & 1));
    const bytes codes = __builtin_convertvector(__builtin_convertvector(v, ints), bytes);
    memcpy(to, &codes, count);
}

INLINE void stage_row(const quantized_plan *p, int64_t row, const int arithmetic) {
    const int64_t piece = p->piece, chunk = p->chunk_pieces * piece, bits = p->bits;
    const int64_t size = 4 / terms_in_factor(arithmetic), rounded_pieces = p->rounded_pieces;
    const int sums = arithmetic == QUADS || has_offsets(p);
    _Alignas(64) float values[CHUNK + LANES];
    float step = 1;
    for (int64_t first = 0, at = row, unrounded = 0; first < p->terms; first += chunk, at += p->rows) {
        const int64_t count = least(chunk, p->terms - first);
        piece_summary *summary = (piece_summary *)(p->staged + p->summaries_at) + at * p->chunk_pieces;
        char *to = p->staged + at * chunk * size;
        read_terms(p, values, row, first, count);
        for (int64_t k = 0; k < count; k += piece) {
            if (rounded_pieces && !unrounded--) {
                step = step_of_group(p, row, first + k, values + k, count - k);
                unrounded = rounded_pieces - 1;
            }
            floats total = splat(0);
            FOR_VECTORS(i, n, piece, {
                floats v = load_first(values + k + i, n);
                if (rounded_pieces) {
                    v = above(v / (step == 0 ? 1 : step), splat(-LARGEST_ACTIVATION));
                    /* A sum this large has no fraction. */
                    v = below(v, splat(LARGEST_ACTIVATION)) + 0x1.8p23f - 0x1.8p23f;
                    if (arithmetic != QUADS) v *= step;
                }
                total += v;
                store_terms(to + (k + i) * size, v, n, bits, arithmetic);
            });
            const float sum = sums ? fold_lanes(total, plus) : 0;
            if (arithmetic != QUADS) *summary++ = (piece_summary){1, sum, 0};
            else *summary++ = (piece_summary){step, sum * step, (int32_t)sum * -(1 << (bits - 1))};
        }
    }
}

/* A task is `row_block` rows. */
KERNEL(stage_activations, quantized_plan) {
    FOR_SHARE(row, p->row_block, p->rows) {
        if (LANES >= WHOLE_TERMS && p->arithmetic == QUADS) stage_row(p, row, QUADS);
        else if (LANES >= WHOLE_TERMS && p->arithmetic == PAIRS) stage_row(p, row, PAIRS);
        else stage_row(p, row, FLOATS);
    }
}
