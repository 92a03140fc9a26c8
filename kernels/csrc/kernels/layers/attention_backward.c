/* The gradients of attention in float32. Each block of weights is worked out again from its rows'
 * `largest` and `total`, and never leaves the cache.
 *
 * A task is one head of keys of one sample, with all the rows that share it. The forward inputs are
 * as in attention.c, and every other operand is contiguous. */
#include "attention.h"

PLAN(gradient_plan, const float *t, *result, *largest, *total; const void *query, *key, *value;
     const int64_t *first, *end; const void *mask; float *of_query, *of_key, *of_value, *scratch;
     const int64_t *strides; int64_t format, mask_format, groups, sharing, queries, keys, depth, width,
     blocks, thread_scratch; double scale;);

/* Stages the rows' cotangents and statistics. `means` is each row's Σ t · result. */
static void read_cotangents(const gradient_plan *p, row_block *rows, float *staged, float *means) {
    for (int64_t r = 0; r < rows->count; r++, staged += whole_vectors(p->width)) {
        const int64_t at = rows->out_at[r];
        floats sum = {0};
        FOR_VECTORS(i, n, p->width, {
            floats t = load_first(p->t + at * p->width + i, n);
            store(staged + i, t);
            sum = multiply_add(t, load_first(p->result + at * p->width + i, n), sum);
        });
        means[r] = fold_lanes(sum, plus);
        rows->largest[r] = p->largest[at], rows->total[r] = p->total[at];
    }
}

/* Turns (keys, rows) scores into weights, and the weights' cotangents into the scores'. */
static void through_softmax(const row_block *rows, int64_t start, int64_t count, const float *means,
                            float *scores, float *cotangents) {
    const int64_t pitch = whole_vectors(rows->count);
    for (int64_t r = 0; r < pitch; r += LANES) {
        ints first, end;
        memcpy(&first, rows->first + r, sizeof first);
        memcpy(&end, rows->end + r, sizeof end);
        const floats largest = load(rows->largest + r), total = load(rows->total + r);
        const floats share = choose(total == 0, splat(0), 1 / total), mean = load(means + r);
        for (int32_t j = 0, key = start; j < count; j++, key++) {
            const int64_t at = j * pitch + r;
            const floats score = choose((first <= key) & (end > key), load(scores + at), splat(-INFINITY));
            /* The exponential of a hidden score would underflow, which some processors do slowly. */
            const ints hidden = score == -INFINITY;
            const floats weight = exponential(choose(hidden, splat(0), score - largest)) * share;
            store(scores + at, choose(hidden, splat(0), weight));
            store(cotangents + at, choose(hidden, splat(0), weight * (load(cotangents + at) - mean)));
        }
    }
}

static void write_scaled(float *to, const float *from, int64_t length, float scale) {
    FOR_VECTORS(i, n, length, store_first(to + i, load(from + i) * scale, n));
}

KERNEL(attention_backward, gradient_plan) {
    const attention_plan forward = {
        p->query, p->key, p->value, p->first, p->end, p->mask, .strides = p->strides,
        p->format, p->mask_format, p->groups, p->sharing, p->queries, p->keys, p->depth, p->width,
        .scale = p->scale};
    const int64_t *s = p->strides, depth = whole_vectors(p->depth), width = whole_vectors(p->width);
    const int64_t sample = task / p->groups, group = task % p->groups;
    /* cpu/layers/attention.py adds up the same sizes. */
    float *of_keys = p->scratch + thread * p->thread_scratch, *of_values = of_keys + p->keys * depth;
    float *queries = of_values + p->keys * width, *of_queries = queries + ROWS * depth;
    float *turned_queries = of_queries + ROWS * depth, *ts = turned_queries + ROWS * depth;
    float *turned_ts = ts + ROWS * width, *scores = turned_ts + ROWS * width;
    float *cotangents = scores + KEYS * ROWS, *staged_keys = cotangents + KEYS * ROWS;
    float *staged_values = staged_keys + KEYS * depth;
    memset(of_keys, 0, sizeof(float) * p->keys * (depth + width));

    for (int64_t first_row = 0; first_row < p->blocks * ROWS; first_row += ROWS) {
        row_block rows = {.count = least(ROWS, p->queries * p->sharing - first_row),
                          .any_first = p->keys, .all_end = p->keys};
        const int64_t pitch = whole_vectors(rows.count);
        float means[ROWS] = {0};
        memset(queries, 0, sizeof(float) * 2 * ROWS * depth);
        read_queries(&forward, sample, group, first_row, &rows, queries, p->scale);
        read_limits(&forward, sample, first_row, &rows);
        read_cotangents(p, &rows, ts, means);
        transpose(turned_queries, queries, rows.count, p->depth);
        transpose(turned_ts, ts, rows.count, p->width);
        for (int64_t start = rows.any_first; start < rows.any_end; start += KEYS) {
            if (pool_cancelled()) return;
            const int64_t count = least(KEYS, rows.any_end - start);
            int64_t at = sample * s[KEY] + group * s[KEY + 1] + start * s[KEY + 2];
            const matrix keys = read_rows(p->key, p->format, at, s + KEY, count, p->depth, 1, staged_keys);
            at = sample * s[VALUE] + group * s[VALUE + 1] + start * s[VALUE + 2];
            const matrix values = read_rows(p->value, p->format, at, s + VALUE, count, p->width, 1, staged_values);
            product(scores, pitch, keys, (matrix){turned_queries, pitch, 1}, count, p->depth, 0);
            product(cotangents, pitch, values, (matrix){turned_ts, pitch, 1}, count, p->width, 0);
            if (p->mask_format != NO_MASK) apply_mask(&forward, &rows, start, count, scores, 1, pitch);
            through_softmax(&rows, start, count, means, scores, cotangents);
            product(of_values + start * width, width, (matrix){scores, pitch, 1}, (matrix){ts, width, 1},
                    count, rows.count, 1);
            product(of_keys + start * depth, depth, (matrix){cotangents, pitch, 1}, (matrix){queries, depth, 1},
                    count, rows.count, 1);
            product(of_queries, depth, (matrix){cotangents, 1, pitch}, keys, rows.count, count, 1);
        }
        for (int64_t r = 0; r < rows.count; r++)
            write_scaled(p->of_query + rows.out_at[r] * p->depth, of_queries + r * depth, p->depth, p->scale);
    }
    for (int64_t j = 0, at = task * p->keys; j < p->keys; j++, at++) {
        write_scaled(p->of_key + at * p->depth, of_keys + j * depth, p->depth, 1);
        write_scaled(p->of_value + at * p->width, of_values + j * width, p->width, 1);
    }
}
