/* out[batch, row, column] = bias + the sum over terms of a[batch, row, term] · b[batch, term, column].
 *
 * Each of the four indices is a nest of loops, so this is matmul and every form of convolution.
 * `a` is read where it lies, in words. A panel is a span of the columns. A run of terms is `piece`
 * steps of the nest `terms`, each of `inner` terms: those lie at `places` for the tile, and at
 * `term_at` in `b`. Each run is summed from zero and then added to the total, however `b` is read.
 *
 * A task takes `batch_block` products, `row_block` rows, `panel_block` panels and `part` steps of
 * the terms. Each part has a result of its own, `part_stride` after the last, for the caller to add.
 * `rows` steps through `a`, and `out_rows` through `out` and the bias, which is of words.
 * After an odd number of elements, the terms from `paired_terms` on have only the lower half of a word.
 * An epilogue needs a result whose columns or rows are adjacent. */
#include "kernels/polling.h"
#include "results.h"
#include "tile.h"

enum { A, B, OUT, BIAS };
/* `b` is packed as it is needed, was packed by `pack_contraction`, or serves as it is. */
enum { LOOSE, PACKED, IN_PLACE };
/* What has a bias of its own. */
enum { NO_BIAS, BY_COLUMN, BY_ROW, BY_PANEL };

PLAN(contraction_plan, const float *a; const void *b; const float *bias; void *out; float *scratch;
     const nest *batch, *rows, *out_rows, *columns, *terms; const term_place *places;
     const int64_t *term_at; int64_t reading, arithmetic, gap, paired_terms, bias_by, inner, piece, width;
     int64_t batch_block, row_block, panel_block, part, part_stride, out_start, thread_scratch;
     fused_ops epilogue;);

#define MOST_ROWS 1024
/* Results leave in strips of this many rows, a whole number of tiles and of vectors. */
#define STRIP 48
EXPORT(contraction, MOST_ROWS, STRIP, LOOSE, PACKED, IN_PLACE, NO_BIAS, BY_COLUMN, BY_ROW, BY_PANEL)

INLINE int64_t line_panels(const contraction_plan *p) { return ceil_div(p->columns->extents[0], PANEL); }
INLINE int64_t all_panels(const contraction_plan *p) {
    return p->columns->size / p->columns->extents[0] * line_panels(p);
}

INLINE int64_t first_column(const contraction_plan *p, int64_t panel) {
    return panel / line_panels(p) * p->columns->extents[0] + panel % line_panels(p) * PANEL;
}

INLINE int64_t packed_at(const contraction_plan *p, int64_t panel, int64_t step) {
    return (panel * p->terms->size + step) * p->inner * p->width;
}

/* The run of `steps` that starts at `step`. */
static void pack_run(const contraction_plan *p, float *to, int64_t at, int64_t step, int64_t steps,
                     int64_t columns) {
    unpacked b = {p->b, p->columns->types[B], p->arithmetic, p->gap, p->columns->strides[0][B]};
    const int64_t terms = steps * p->inner, whole = least(most(p->paired_terms - step * p->inner, 0), terms);
    pack_terms(to, p->width, &b, at, p->term_at, whole, columns);
    if (whole == terms) return;
    /* A lone element is read as both halves, since what follows it may not be there. */
    b.gap = 0, to += whole * p->width;
    pack_terms(to, p->width, &b, at, p->term_at + whole, terms - whole, columns);
    for (int64_t i = 0; i < (terms - whole) * p->width; i += LANES) store(to + i, (floats)((words)load(to + i) >> 16));
}

/* A task is one panel of one product. */
KERNEL(pack_contraction, contraction_plan) {
    span item = first_span(p->batch, task / all_panels(p), 1, 1);
    span panel = first_span(p->columns, first_column(p, task % all_panels(p)), PANEL, PANEL);
    FOR_SPANS(run, p->terms, 0, p->terms->size, p->piece)
        pack_run(p, (float *)p->out + packed_at(p, task, p->terms->size - run.left),
                 item.at[B] + panel.at[B] + run.at[B], p->terms->size - run.left, run.length, panel.length);
}

/* Where a task's rows of one panel go. */
typedef struct {
    int64_t at, row, rows, columns;
} block;

static void store_transposed(const contraction_plan *p, const float *sums, int64_t at, int64_t rows,
                             int64_t columns) {
    const int64_t type = p->columns->types[OUT];
    const int64_t row_step = p->out_rows->strides[0][OUT], column_step = p->columns->strides[0][OUT];
    _Alignas(64) float turned[LANES][2 * STRIP];
    const int plain = type == FLOAT32 && row_step == 1;
    for (int64_t c = 0; c < columns; c += LANES) {
        const int64_t n = least(LANES, columns - c), pitch = plain ? column_step : 2 * STRIP;
        float *to = plain ? (float *)p->out + at + c * column_step : turned[0];
        FOR_VECTORS(r, height, rows, {
            if (n == LANES)
                transpose_block(to + r, pitch, height, sums + r * PANEL + c, PANEL, height, LANES);
            else transpose_block(to + r, pitch, height, sums + r * PANEL + c, PANEL, height, n);
        });
        if (!plain)
            for (int64_t i = 0; i < n; i++)
                scatter_floats(turned[i], p->out, type, at + (c + i) * column_step, row_step, rows);
    }
}

/* Whether a strip is stored a row at a time. The epilogue is then applied on the way. */
INLINE int leaves_by_rows(const contraction_plan *p) {
    return p->columns->strides[0][OUT] == 1 && p->out_rows->strides[0][OUT] != 1;
}

static void store_strip(const contraction_plan *p, float *sums, block to) {
    const int64_t type = p->columns->types[OUT];
    const int64_t row_step = p->out_rows->strides[0][OUT], column_step = p->columns->strides[0][OUT];
    FOR_SPANS(s, p->out_rows, to.row, to.rows, to.rows) {
        const int64_t at = to.at + s.at[OUT];
        if (leaves_by_rows(p))
            store_results(&p->epilogue, (result_runs){p->out, type, at, row_step, s.length, to.columns}, sums, PANEL);
        else if (row_step < column_step && s.length > 2) store_transposed(p, sums, at, s.length, to.columns);
        else for (int64_t r = 0; r < s.length; r++)
            scatter_floats(sums + r * PANEL, p->out, type, at + r * row_step, column_step, to.columns);
        sums += s.length * PANEL;
    }
}

/* The last run of terms, for a strip whose rows are evenly spaced. Its lines are fetched meanwhile. */
static void multiply_for_rows(const contraction_plan *p, product *t, block to) {
    const int64_t bytes = p->columns->types[OUT] == FLOAT32 ? 4 : 2, pitch = p->out_rows->strides[0][OUT] * bytes;
    const char *line = (const char *)p->out + to.at * bytes + to.row * pitch;
    FOR_TILES(height, to.rows) {
        for (int64_t r = 0; r < height; r++, line += pitch)
            for (int64_t at = 0; at < to.columns * bytes; at += 64) __builtin_prefetch(line + at, 1);
        multiply_tile(t, height);
    }
}

/* Likewise, for one that will be stored a column at a time. */
static void multiply_for_columns(const contraction_plan *p, product *t, block to) {
    const int64_t bytes = p->columns->types[OUT] == FLOAT32 ? 4 : 2;
    const char *line =
        (const char *)p->out + (to.at + first_span(p->out_rows, to.row, 1, 1).at[OUT]) * bytes;
    const int64_t share = ceil_div(to.columns, ceil_div(to.rows, TILE_ROWS));
    FOR_TILES(height, to.rows) {
        for (int64_t c = 0; c < share; c++, line += p->columns->strides[0][OUT] * bytes)
            for (int64_t at = 0; at <= to.rows * bytes; at += 64) __builtin_prefetch(line + at, 1, 2);
        multiply_tile(t, height);
    }
}

static void apply_epilogue(const contraction_plan *p, block to) {
    const int64_t row_step = p->out_rows->strides[0][OUT], column_step = p->columns->strides[0][OUT];
    if (!has_ops(&p->epilogue)) return;
    FOR_SPANS(s, p->out_rows, to.row, to.rows, to.rows) {
        const int64_t at = to.at + s.at[OUT];
        const int64_t type = p->columns->types[OUT];
        if (row_step == 1)
            apply_to_results(&p->epilogue, (result_runs){p->out, type, at, column_step, to.columns, s.length});
        else apply_to_results(&p->epilogue, (result_runs){p->out, type, at, row_step, s.length, to.columns});
    }
}

/* Adds the last run of terms, and stores the results. Their epilogue may be left `waiting`. */
static void finish(const contraction_plan *p, product *t, const block whole, result_runs *waiting) {
    const int64_t row_step = p->out_rows->strides[0][OUT], column_step = p->columns->strides[0][OUT];
    const int even = column_step == 1 && p->out_rows->rank == 1, direct = even && p->columns->types[OUT] == FLOAT32;
    const int waits = direct && p->panel_block > 1;
    _Alignas(64) float sums[2 * STRIP * PANEL];
    block to = whole;
    for (int64_t left = whole.rows; left; left -= to.rows, to.row += to.rows) {
        to.rows = left < 2 * STRIP ? left : STRIP;
        t->out = direct ? (float *)p->out + to.at + to.row * row_step : sums;
        t->out_pitch = direct ? row_step : PANEL;
        if (even) multiply_for_rows(p, t, to);
        else if (row_step == 1) multiply_for_columns(p, t, to);
        else FOR_TILES(height, to.rows) multiply_tile(t, height);
        if (!direct) store_strip(p, sums, to);
        else if (!waits) apply_epilogue(p, to);
    }
    const result_runs stored = {p->out, FLOAT32, whole.at + whole.row * row_step, row_step, whole.rows, whole.columns};
    if (waits) apply_later(&p->epilogue, waiting, stored);
    if (!direct && !leaves_by_rows(p)) apply_epilogue(p, whole);
}

static void start_from_bias(const contraction_plan *p, product *t, float *totals, float *shared,
                            int64_t at, block to) {
    t->addend = zero_row, t->addend_pitch = 0;
    if (p->bias_by == NO_BIAS) return;
    if (p->bias_by == BY_COLUMN) {
        t->addend = p->bias + at;
        return;
    }
    if (p->bias_by == BY_PANEL) {
        fill_floats(shared, p->bias[at], PANEL);
        t->addend = shared;
        return;
    }
    t->addend = totals, t->addend_pitch = PANEL;
    FOR_SPANS(s, p->out_rows, to.row, to.rows, to.rows)
        for (int64_t r = 0; r < s.length; r++, totals += PANEL)
            fill_floats(totals, p->bias[at + s.at[BIAS] + r * p->out_rows->strides[0][BIAS]], PANEL);
}

KERNEL(contract, contraction_plan) {
    const int64_t panels = all_panels(p), across = ceil_div(panels, p->panel_block);
    const int64_t down = ceil_div(p->rows->size, p->row_block), parts = ceil_div(p->terms->size, p->part);
    const int64_t first_panel = task % across * p->panel_block, row = task / across % down * p->row_block;
    const int64_t part = task / across / down % parts, rows = least(p->row_block, p->rows->size - row);
    const int64_t column = first_column(p, first_panel);
    const int64_t columns = first_column(p, least(first_panel + p->panel_block, panels)) - column;
    /* Whether each panel is packed from one stretch of memory, as those of a layer's weights are. */
    const int64_t depth = p->terms->size * p->inner;
    const int is_stretch = p->reading == LOOSE && p->columns->types[B] == FLOAT32 &&
                           p->columns->strides[0][B] == depth && panels > 1 && parts == 1;
    const span first_run = first_span(p->terms, part * p->part, p->part, p->piece);
    float *totals = p->scratch + thread * p->thread_scratch, *loose = totals + p->row_block * PANEL;
    _Alignas(64) float shared_bias[PANEL];
    result_runs waiting = {0};
    int64_t row_at[MOST_ROWS], *next = row_at, number = task / across / down / parts * p->batch_block;
    FOR_SPANS(s, p->rows, row, rows, rows)
        for (int64_t r = 0; r < s.length; r++) *next++ = s.at[A] + r * p->rows->strides[0][A];

    FOR_SPANS(item, p->batch, number, p->batch_block, 1) {
        int64_t panel_number = number++ * panels + first_panel;
        FOR_SPANS(panel, p->columns, column, columns, PANEL) {
            const int64_t out_at = p->out_start + part * p->part_stride + item.at[OUT] + panel.at[OUT];
            const block to = {out_at, row, rows, panel.length};
            product t = {.places = p->places, .columns = panel.length, .arithmetic = p->arithmetic};
            start_from_bias(p, &t, totals, shared_bias, item.at[BIAS] + panel.at[BIAS], to);
            const float *packed = (const float *)p->b + packed_at(p, panel_number++, part * p->part);
            const float *next_stretch = (const float *)p->b + item.at[B] + panel.at[B] + PANEL * depth;
            for (span run = first_run; run.length; next_span(p->terms, &run, p->piece)) {
                if (cancelled_before(rows * depth)) return;
                const int64_t b_at = item.at[B] + panel.at[B] + run.at[B];
                t.scalars = p->a + item.at[A] + panel.at[A] + run.at[A];
                t.row_at = row_at, t.terms = run.length * p->inner;
                t.vectors = p->reading == PACKED ? packed : loose;
                if (p->reading == IN_PLACE) t.vectors = (const float *)p->b + b_at;
                if (p->reading == LOOSE)
                    pack_run(p, loose, b_at, part * p->part + first_run.left - run.left, run.length, panel.length);
                t.ahead = (const char *)t.vectors;
                if (p->reading == PACKED || is_stretch) fetch_next_panel(&t, p->width, rows);
                if (is_stretch) t.ahead = (const char *)next_stretch;
                packed += t.terms * p->width, next_stretch += t.terms * p->width;
                if (run.length == run.left) {
                    finish(p, &t, to, &waiting);
                    break;
                }
                t.out = totals, t.out_pitch = PANEL;
                FOR_TILES(height, rows) multiply_tile(&t, height);
                t.addend = totals, t.addend_pitch = PANEL;
            }
        }
    }
    apply_to_results(&p->epilogue, waiting);
}
