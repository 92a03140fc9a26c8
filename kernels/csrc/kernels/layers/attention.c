/* Attention in float32, a block of keys at a time, with a running maximum and sum for each row.
 *
 * A row is one query of one head. A task takes up to ROWS rows that share a head of keys, ordered
 * by query and then by head, and visits only the keys that some row of it sees. With many rows the
 * vectors run across rows, so that nothing is summed across lanes; with few they run along the
 * depth, so that no lane is idle.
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

static void dot_products(float *scores, const float *queries, int64_t rows, matrix keys,
                         int64_t count, int64_t depth) {
    for (int64_t j = 0; j < count; j++, keys.at += keys.pitch)
        for (int64_t r = 0; r < rows; r++) {
            floats sum = splat(0);
            for (int64_t i = 0; i < depth; i += LANES)
                sum = multiply_add(load(queries + r * depth + i), load(keys.at + i), sum);
            scores[r * KEYS + j] = fold_lanes(sum, plus);
        }
}

static void write_rows(const attention_plan *p, const row_block *rows, matrix sums) {
    for (int64_t r = 0; r < rows->count; r++) {
        const float total = rows->total[r], *from = sums.at + r * sums.pitch;
        p->total[rows->out_at[r]] = total;
        p->largest[rows->out_at[r]] = total != total ? total : total == 0 ? 0 : rows->largest[r];
        FOR_VECTORS(i, n, p->width, {
            floats v = total == 0 ? splat(0) : load_every(from + i * sums.step, sums.step, n) / total;
            write_vector(p->out, p->format, rows->out_at[r] * p->width + i, v, n);
        });
    }
}

KERNEL(attention, attention_plan) {
    const int64_t *s = p->strides, depth = whole_vectors(p->depth), width = whole_vectors(p->width);
    const int64_t sample = task / p->blocks / p->groups, group = task / p->blocks % p->groups;
    /* Late queries first: under a causal limit they are the longest tasks. */
    const int64_t first_row = (p->blocks - 1 - task % p->blocks) * ROWS;
    row_block rows = {.count = least(ROWS, p->queries * p->sharing - first_row),
                      .any_first = p->keys, .all_end = p->keys};
    const int many = rows.count > FEW_ROWS;
    const int64_t pitch = many ? whole_vectors(rows.count) : rows.count;
    float *queries = p->scratch + thread * p->thread_scratch, *sums = queries + pitch * depth;
    float *scores = sums + pitch * width, *staged = scores + pitch * KEYS;
    memset(queries, 0, sizeof(float) * pitch * (depth + width));
    read_queries(p, sample, group, first_row, &rows, queries, many ? 1 : depth, many ? pitch : 1);

    for (int64_t start = rows.any_first; start < rows.any_end; start += KEYS) {
        if (pool_cancelled()) return;
        const int64_t count = least(KEYS, rows.any_end - start);
        int64_t at = sample * s[KEY] + group * s[KEY + 1] + start * s[KEY + 2];
        matrix keys = read_rows(p->key, p->format, at, s + KEY, count, p->depth, many, staged);
        if (many) product(scores, pitch, keys, (matrix){queries, pitch, 1}, count, p->depth, 0);
        else dot_products(scores, queries, rows.count, keys, count, depth);
        if (p->mask_format != NO_MASK)
            apply_mask(p, &rows, start, count, scores, many ? 1 : KEYS, many ? pitch : 1);
        at = sample * s[VALUE] + group * s[VALUE + 1] + start * s[VALUE + 2];
        matrix values = read_rows(p->value, p->format, at, s + VALUE, count, p->width, many, staged);
        if (many) {
            weigh_across_rows(&rows, start, count, scores, sums, p->width);
            matrix columns = {values.at, 1, values.pitch};
            product(sums, pitch, columns, (matrix){scores, pitch, 1}, p->width, count, 1);
        } else {
            weigh_along_keys(&rows, start, count, scores, sums, width);
            product(sums, width, (matrix){scores, KEYS, 1}, values, rows.count, count, 1);
        }
    }
    write_rows(p, &rows, many ? (matrix){sums, 1, pitch} : (matrix){sums, width, 1});
}
