/* Attention in float32, a block of keys at a time, with a running maximum and sum for each row.
 *
 * A row is one query of one head. A task takes up to ROWS rows that share a head of keys, ordered
 * by query and then by head, and visits only the keys that some row of it sees. With many rows the
 * vectors run across rows, so that nothing is summed across lanes; with few they run along the
 * depth, so that no lane is idle.
 *
 * With `pairs`, many rows use the CPU's bfloat16 dot product for the scores. The weights stay
 * float32, since rounding them would round the result twice.
 *
 * Inputs may have any strides and are float32, float16 or bfloat16. Outputs are contiguous.
 * `first` and `end` may hold any numbers. A NaN or +inf among a row's scores makes the row NaN. */
#include "attention.h"

#define FEW_ROWS (LANES / 2)
EXPORT(attention, ROWS, KEYS, NO_MASK, FLOAT32, FLOAT16, BFLOAT16, BOOLEAN)

INLINE void write_vector(void *out, int64_t format, int64_t at, floats v, int64_t count) {
    if (format == FLOAT32) {
        store_first((float *)out + at, v, count);
    } else {
        halves bits = format == FLOAT16 ? to_float16(v) : to_bfloat16(v);
        memcpy((uint16_t *)out + at, &bits, 2 * count);
    }
}

INLINE floats shift_for(floats largest) { return choose(largest == -INFINITY, splat(0), largest); }

/* Turns (keys, rows) scores into weights, and rescales the (width, rows) sums to match. */
static void weigh_across_rows(row_block *rows, int64_t start, int64_t count, float *scores,
                              float *sums, int64_t width) {
    const int64_t pitch = whole_vectors(rows->count);
    const int all_seen = start >= rows->all_first && start + count <= rows->all_end;
    for (int64_t r = 0; r < pitch; r += LANES) {
        ints first, end;
        memcpy(&first, rows->first + r, sizeof first);
        memcpy(&end, rows->end + r, sizeof end);
        floats before = load(rows->largest + r), largest = before, total = splat(0);
        for (int32_t j = 0, key = start; j < count; j++, key++) {
            float *at = scores + j * pitch + r;
            if (!all_seen) store(at, choose((first <= key) & (end > key), load(at), splat(-INFINITY)));
            largest = above(load(at), largest);
        }
        const floats shift = shift_for(largest), decay = exponential(before - shift);
        for (int64_t j = 0; j < count; j++) {
            floats weight = exponential(load(scores + j * pitch + r) - shift);
            store(scores + j * pitch + r, weight);
            total += weight;
        }
        store(rows->largest + r, largest);
        store(rows->total + r, multiply_add(load(rows->total + r), decay, total));
        for (float *at = sums + r; at < sums + width * pitch; at += pitch)
            store(at, load(at) * decay);
    }
}

/* The same for (rows, KEYS) scores and (rows, width) sums. */
static void weigh_along_keys(row_block *rows, int64_t start, int64_t count, float *scores,
                             float *sums, int64_t width) {
    for (int64_t r = 0; r < rows->count; r++, scores += KEYS, sums += width) {
        const int32_t first = rows->first[r] - start, end = least(rows->end[r] - start, count);
        floats before = splat(rows->largest[r]), largest = before, total = splat(0);
        for (int32_t j = 0; j < count; j += LANES) {
            const ints key = lane_numbers() + j;
            store(scores + j, choose((key >= first) & (key < end), load(scores + j), splat(-INFINITY)));
            largest = above(load(scores + j), largest);
        }
        rows->largest[r] = fold_lanes(largest, above);
        const floats shift = shift_for(splat(rows->largest[r])), decay = exponential(before - shift);
        for (int64_t j = 0; j < count; j += LANES) {
            store(scores + j, exponential(load(scores + j) - shift));
            total += load(scores + j);
        }
        rows->total[r] = rows->total[r] * decay[0] + fold_lanes(total, plus);
        for (int64_t i = 0; i < width; i += LANES) store(sums + i, load(sums + i) * decay);
    }
}

/* Lane j of the result is the sum of the lanes of v[j]. */
INLINE floats lane_sums(floats v[LANES]) {
    UNROLL for (int distance = LANES / 2; distance; distance /= 2) {
        const ints upper = (lane_numbers() & distance) != 0;
        UNROLL for (int j = 0; j < distance; j++) {
            const floats a = v[j], b = v[j + distance];
            v[j] = choose(upper, b, a) + shuffled(choose(upper, a, b), lane_numbers() ^ distance);
        }
    }
    return v[0];
}

/* For up to LANES keys. The last stands in for those that are missing. */
INLINE floats dot_with_keys(const float *query, matrix keys, int64_t count, int64_t depth) {
    floats sums[LANES];
    UNROLL for (int j = 0; j < LANES; j++) sums[j] = splat(0);
    for (int64_t i = 0; i < depth; i += LANES)
        UNROLL for (int j = 0; j < LANES; j++)
            sums[j] = multiply_add(load(query + i), load(keys.at + least(j, count - 1) * keys.pitch + i), sums[j]);
    return lane_sums(sums);
}

static void dot_products(float *scores, const float *queries, int64_t rows, matrix keys,
                         int64_t count, int64_t depth) {
    FOR_VECTORS(j, n, count, {
        for (int64_t r = 0; r < rows; r++)
            store(scores + r * KEYS + j, dot_with_keys(queries + r * depth, keys, n, depth));
        keys.at += LANES * keys.pitch;
    });
}

/* In place: each row's neighbours, which are bfloat16s as floats. The rows stay where they are. */
static void pair_along(float *x, int64_t rows, int64_t length) {
    for (; rows--; x += whole_vectors(length))
        FOR_VECTORS(i, n, whole_vectors(length) / 2, {
            const words low = (words)load_every(x + 2 * i, 2, n), high = (words)load_every(x + 2 * i + 1, 2, n);
            store(x + i, (floats)(low >> 16 | high));
        });
}

/* As `product`. Only AVX-512 has the instruction. */
static void pair_product(float *c, int64_t pitch, matrix a, matrix b, int64_t rows, int64_t terms, float scale) {
#if defined(__AVX512F__)
    strips(c, pitch, a, b, rows, ceil_div(terms, 2), (summing){0, 1, scale});
#endif
}

typedef uint8_t bytes __attribute__((vector_size(LANES)));

/* A boolean mask's elements as integers, or an additive one's as the bits of floats. */
INLINE floats read_mask(const attention_plan *p, int64_t at, int64_t count) {
    if (p->mask_format != BOOLEAN) return load_first((const float *)p->mask + at, count);
    const uint8_t *from = (const uint8_t *)p->mask + at;
#if defined(__AVX512F__)
    return (floats)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
    bytes seen = {0};
    if (count == LANES) memcpy(&seen, from, LANES);
    else memcpy(&seen, from, count);
    return (floats)__builtin_convertvector(seen, ints);
#endif
}

/* As `apply_mask`, for (keys, rows) scores and a mask whose keys are adjacent. */
static void mask_across_rows(const attention_plan *p, const row_block *rows, int64_t start, int64_t count,
                             float *scores) {
    const int64_t pitch = whole_vectors(rows->count);
    for (int64_t r = 0; r < rows->count; r += LANES)
        for (int64_t j = 0; j < count; j += LANES) {
            const int64_t n = least(LANES, count - j);
            floats square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = read_mask(p, rows->mask_at[least(r + i, rows->count - 1)] + start + j, n);
            transpose_square(square);
            for (int64_t i = 0; i < n; i++) {
                float *at = scores + (j + i) * pitch + r;
                if (p->mask_format != BOOLEAN) store(at, load(at) + square[i]);
                else store(at, choose((ints)square[i] != 0, load(at), splat(-INFINITY)));
            }
        }
}

static void write_rows(const attention_plan *p, const row_block *rows, const float *sums) {
    for (int64_t r = 0; r < rows->count; r++) {
        const float total = rows->total[r], *from = sums + r * whole_vectors(p->width);
        if (p->total) {
            p->total[rows->out_at[r]] = total;
            p->largest[rows->out_at[r]] = total != total ? total : total == 0 ? 0 : rows->largest[r];
        }
        FOR_VECTORS(i, n, p->width, {
            floats v = total == 0 ? splat(0) : load(from + i) / total;
            write_vector(p->out, p->format, rows->out_at[r] * p->width + i, v, n);
        });
    }
}

/* A cache's strides are those of (blocks, heads, keys of a block, features). In `strides`, the tables
 * have the place of `first`, and the lengths that of `end`. Both are int64 if wide, or else int32. */
PLAN(paged_plan, const void *query, *key, *value, *tables, *lengths, *mask; void *out; float *scratch;
     const int64_t *strides; int64_t format, mask_format, groups, sharing, queries, keys, depth, width;
     int64_t blocks, thread_scratch; double scale;
     int64_t cache_blocks, block_size, wide_tables, wide_lengths, causal, window, pairs;);

/* Another stream may change the number, so it is read once. Outside 0 to `limit` it fails, as 0. */
INLINE int64_t checked_number(const void *from, int64_t at, int64_t is_wide, int64_t limit) {
    const int64_t number = is_wide ? ((const volatile int64_t *)from)[at] : ((const volatile int32_t *)from)[at];
    if (number >= 0 && number <= limit) return number;
    pool_fail();
    return 0;
}

/* As `read_limits`. It also puts the results in the order of the queries. */
static void read_lengths(const paged_plan *p, int64_t sample, int64_t group, int64_t start, row_block *rows) {
    const int64_t *s = p->strides;
    for (int64_t r = 0; r < rows->count; r++) {
        const int64_t query = (start + r) / p->sharing;
        int64_t end = checked_number(p->lengths, sample * s[END] + query * s[END + 1], p->wide_lengths, p->keys);
        if (p->causal) end = most(end - (p->queries - 1 - query), 0);
        set_limits(rows, r, p->window ? most(end - p->window, 0) : 0, end);
        rows->out_at[r] = ((sample * p->queries + query) * p->groups + group) * p->sharing + (start + r) % p->sharing;
    }
}

/* `count` of a head's keys or values from `start` on. `pages` is NULL unless they lie in blocks. */
static matrix read_cache(const attention_plan *p, const paged_plan *pages, int operand, int64_t sample,
                         int64_t group, int64_t start, int64_t count, int reread, float *staged) {
    const int64_t *s = p->strides + operand, *table = p->strides + FIRST;
    const int64_t length = operand == KEY ? p->depth : p->width, pitch = whole_vectors(length);
    const void *x = operand == KEY ? p->key : p->value;
    if (!pages)
        return read_rows(x, p->format, sample * s[0] + group * s[1] + start * s[2], s, count, length, reread, staged);
    int64_t entry = start / pages->block_size, slot = start % pages->block_size;
    for (int64_t j = 0, run; j < count; j += run, entry++, slot = 0) {
        const int64_t block = checked_number(pages->tables, sample * table[0] + entry * table[1],
                                             pages->wide_tables, pages->cache_blocks - 1);
        run = least(pages->block_size - slot, count - j);
        stage_rows(x, p->format, block * s[0] + group * s[1] + slot * s[2], s, run, length, staged + j * pitch);
    }
    return (matrix){staged, pitch, 1};
}

static void attend(const attention_plan *p, const paged_plan *pages, int64_t task, int thread) {
    const int64_t depth = whole_vectors(p->depth), width = whole_vectors(p->width);
    const int64_t sample = task / p->blocks / p->groups, group = task / p->blocks % p->groups;
    /* Late queries first: under a causal limit they are the longest tasks. */
    const int64_t first_row = (p->blocks - 1 - task % p->blocks) * ROWS;
    row_block rows = {.count = least(ROWS, p->queries * p->sharing - first_row),
                      .any_first = p->keys, .all_end = p->keys};
    const int many = rows.count > FEW_ROWS, pairs = many && p->pairs;
    const int64_t pitch = many ? whole_vectors(rows.count) : rows.count;
    float *queries = p->scratch + thread * p->thread_scratch, *sums = queries + pitch * depth;
    float *scores = sums + pitch * width, *staged = scores + pitch * KEYS;
    memset(sums, 0, sizeof(float) * pitch * width);
    read_queries(p, sample, group, first_row, &rows, many ? staged : queries, pairs ? 1 : p->scale);
    if (pairs) pair_along(staged, rows.count, p->depth);
    if (many) transpose(queries, staged, rows.count, p->depth);
    if (pages) read_lengths(pages, sample, group, first_row, &rows);
    else read_limits(p, sample, first_row, &rows);

    for (int64_t start = rows.any_first; start < rows.any_end; start += KEYS) {
        if (pool_cancelled()) return;
        const int64_t count = least(KEYS, rows.any_end - start);
        matrix keys = read_cache(p, pages, KEY, sample, group, start, count, many, staged);
        if (pairs) {
            pair_along(staged, count, p->depth);
            pair_product(scores, pitch, keys, (matrix){queries, pitch, 1}, count, p->depth, p->scale);
        } else if (many) product(scores, pitch, keys, (matrix){queries, pitch, 1}, count, p->depth, 0);
        else dot_products(scores, queries, rows.count, keys, count, depth);
        if (p->mask_format != NO_MASK && many && p->strides[MASK + 3] == 1)
            mask_across_rows(p, &rows, start, count, scores);
        else if (p->mask_format != NO_MASK)
            apply_mask(p, &rows, start, count, scores, many ? 1 : KEYS, many ? pitch : 1);
        matrix values = read_cache(p, pages, VALUE, sample, group, start, count, many, staged);
        if (many) {
            weigh_across_rows(&rows, start, count, scores, sums, p->width);
            matrix columns = {values.at, 1, values.pitch};
            product(sums, pitch, columns, (matrix){scores, pitch, 1}, p->width, count, 1);
        } else {
            weigh_along_keys(&rows, start, count, scores, sums, width);
            product(sums, width, (matrix){scores, KEYS, 1}, values, rows.count, count, 1);
        }
    }
    if (many) transpose(staged, sums, p->width, rows.count);
    write_rows(p, &rows, many ? staged : sums);
}

KERNEL(attention, attention_plan) { attend(p, NULL, task, thread); }

KERNEL(paged_attention, paged_plan) {
    const attention_plan plan = {
        p->query, p->key, p->value, .mask = p->mask, .out = p->out, .scratch = p->scratch, p->strides,
        p->format, p->mask_format, p->groups, p->sharing, p->queries, p->keys, p->depth, p->width,
        p->blocks, p->thread_scratch, p->scale, p->pairs};
    attend(&plan, p, task, thread);
}
