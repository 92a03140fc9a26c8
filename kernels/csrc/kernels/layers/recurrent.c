/* A recurrent layer in float32, forward and backward; prims/recurrent.py defines the operands.
 *
 * A call is one task, which hands the pool one phase after another: packing the weights, then each
 * step. A phase has `shares` tasks, each with its own panels of hidden units, and reads the other
 * units only as an earlier phase left them. A plain GRU needs two phases to a step.
 *
 * `weight` may have any strides, and the rest are contiguous. Backward, the planner swaps its two
 * steps, so that each block is packed transposed. `panels` takes the packed weights, or with
 * `is_packed` has them from `pack_recurrent`. `scratch` has room for one state. */
#include "pool.h"
#include "kernels/products/tile.h"
#include "vector_math.h"

enum { TANH, LOGISTIC, RELU, LSTM, GRU, LBR_GRU };
EXPORT(recurrent, TANH, LOGISTIC, RELU, LSTM, GRU, LBR_GRU)

/* Forward, `sequence` is the projected input and the results are the history and the gates.
 * Backward, it is the cotangent, and they are those of the drive and of the initial state. */
PLAN(recur_plan, const float *sequence, *weight, *initial, *bias, *mask;
     float *history, *gates, *drive, *carried, *scratch, *panels;
     int64_t cell, products, blocks, states, update, reset, reverse, has_mask;
     int64_t steps, batch, hidden, row_step, column_step, block_step, is_packed, shares;
     double slope;);

typedef struct phase phase;
typedef void (*panel_function)(const recur_plan *, const phase *, int64_t unit, int64_t count);

/* The step at time `t` goes from the state at offset `before` in the history to that at `after`. */
struct phase {
    const recur_plan *plan;
    panel_function run;
    int64_t step, t, before, after;
};

static void run_share(const void *job, int64_t task, int thread) {
    const phase *s = job;
    const recur_plan *p = s->plan;
    int64_t panels = ceil_div(p->hidden, PANEL);
    int64_t first = task * panels / p->shares, end = (task + 1) * panels / p->shares;
    /* A small batch waits on the weights, so it starts with those that it has just used. */
    int turned = p->batch <= 3 && s->step % 2 == 0;
    for (int64_t at = first; at < end && !pool_cancelled(); at++) {
        int64_t unit = (turned ? first + end - 1 - at : at) * PANEL;
        s->run(p, s, unit, least(PANEL, p->hidden - unit));
    }
}

static void run_phase(const recur_plan *p, panel_function run, int64_t step) {
    int64_t t = p->reverse ? p->steps - 1 - step : step, state = p->batch * p->hidden;
    phase s = {p, run, step, t, (t + p->reverse) * state, (t + !p->reverse) * state};
    pool_run(run_share, &s, p->shares);
}

INLINE float *panel_of(const recur_plan *p, int64_t unit, int64_t block) {
    return p->panels + (unit * p->products + block * PANEL) * p->hidden;
}

static void pack(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    for (int64_t g = 0; g < p->products; g++)
        pack_panel(panel_of(p, unit, g), p->weight + g * p->block_step + unit * p->column_step,
                   p->hidden, count, p->row_step, p->column_step);
}

KERNEL(pack_recurrent, recur_plan) { run_phase(p, pack, -1); }

/* The block of the gates that takes the product with a block of the weights. */
INLINE int64_t fed_by(const recur_plan *p, int64_t block) {
    return p->cell == LBR_GRU && block == 2 ? 3 : block;
}

/* The products that have h itself as a factor. */
INLINE int64_t direct_products(const recur_plan *p) { return p->cell == GRU ? 2 : p->products; }

/* Runs the statements for each vector of a panel's units in each row of the batch: `at` is its
 * offset in a state, `gate_at` that in the first block of the gates, and `n` its size. */
#define FOR_UNITS(...)                                                                         \
    for (int64_t row = 0; row < p->batch; row++)                                               \
        FOR_VECTORS(i, n, count, {                                                             \
            const int64_t at = row * p->hidden + unit + i;                                     \
            const int64_t gate_at = (s->t * p->batch + row) * p->blocks * p->hidden + unit + i; \
            (void)at, (void)gate_at;                                                           \
            __VA_ARGS__;                                                                       \
        })
#define GET(from) load_first(from, n)
#define PUT(to, value) store_first(to, value, n)
#define GATE(block) (p->gates + gate_at + (block) * p->hidden)
#define DRIVE(block) (p->drive + gate_at + (block) * p->hidden)
/* From an h to its c, in a history. */
#define MEMORY ((p->steps + 1) * p->batch * p->hidden)
#define LIVE(yes, no) \
    (p->has_mask ? choose(GET(p->mask + s->t * p->batch * p->hidden + at) != 0, yes, no) : (yes))

INLINE floats activated(float *sum, floats (*function)(floats), int64_t n) {
    floats gate = function(GET(sum));
    PUT(sum, gate);
    return gate;
}

INLINE floats activation(const recur_plan *p, floats z) {
    if (p->cell != RELU) return p->cell == TANH ? hyperbolic_tangent(z) : sigmoid(z);
    return p->slope ? choose(z > 0, z, (float)p->slope * z) : above(splat(0), z);
}

INLINE floats derivative(const recur_plan *p, floats z) {
    if (p->cell == RELU) return choose(z > 0, splat(1), splat(p->slope));
    floats y = activation(p, z);
    return p->cell == TANH ? 1 - y * y : y * (1 - y);
}

/* out += x · panel, for each row of the batch. */
static void add_panel_product(const recur_plan *p, float *out, int64_t out_pitch, const float *x,
                              int64_t x_pitch, const float *panel, int64_t columns) {
    multiply_by_panel((product){.scalars = x, .row_pitch = x_pitch, .vectors = panel, .terms = p->hidden,
                                .columns = columns, .addend = out, .addend_pitch = out_pitch, .out = out,
                                .out_pitch = out_pitch},
                      p->batch, 1);
}

static void add_to_gate(const recur_plan *p, const phase *s, const float *x, int64_t block,
                        int64_t unit, int64_t count) {
    int64_t width = p->blocks * p->hidden;
    add_panel_product(p, p->gates + s->t * p->batch * width + fed_by(p, block) * p->hidden + unit, width,
                      x, p->hidden, panel_of(p, unit, block), count);
}

static void finish_gru(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    if (p->cell == GRU) add_to_gate(p, s, p->scratch, 2, unit, count);
    FOR_UNITS({
        floats h = GET(p->history + s->before + at), u = activated(GATE(p->update), sigmoid, n);
        floats o = activated(GATE(2), hyperbolic_tangent, n);
        PUT(p->history + s->after + at, LIVE(u * h + (1 - u) * o, h));
    });
}

static void advance(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    const float *before = p->history + s->before;
    float *after = p->history + s->after;
    FOR_UNITS(for (int64_t g = 0; g < p->blocks; g++) {
        int64_t projected = ((s->t * p->batch + row) * p->products + g) * p->hidden + unit + i;
        floats bias = GET(p->bias + g * p->hidden + unit + i);
        PUT(GATE(g), g < p->products ? bias + GET(p->sequence + projected) : bias);
    });
    for (int64_t g = 0; g < direct_products(p); g++) add_to_gate(p, s, before, g, unit, count);
    if (p->cell == LSTM) {
        FOR_UNITS({
            floats old = GET(before + MEMORY + at);
            floats c = activated(GATE(1), sigmoid, n) * old +
                       activated(GATE(0), sigmoid, n) * activated(GATE(2), hyperbolic_tangent, n);
            floats h = activated(GATE(3), sigmoid, n) * hyperbolic_tangent(c);
            PUT(after + at, LIVE(h, GET(before + at)));
            PUT(after + MEMORY + at, LIVE(c, old));
        });
    } else if (p->cell == GRU) {
        FOR_UNITS(PUT(p->scratch + at,
                      activated(GATE(p->reset), sigmoid, n) * GET(before + at)));
    } else if (p->cell == LBR_GRU) {
        FOR_UNITS(PUT(GATE(2), GET(GATE(2)) + activated(GATE(p->reset), sigmoid, n) * GET(GATE(3))));
        finish_gru(p, s, unit, count);
    } else {
        FOR_UNITS({
            floats h = activation(p, GET(GATE(0)));
            PUT(after + at, LIVE(h, GET(before + at)));
        });
    }
}

KERNEL(recur, recur_plan) {
    int64_t state = p->batch * p->hidden;
    for (int64_t k = 0; k < p->states; k++)
        copy_every(p->history + k * MEMORY + p->reverse * p->steps * state, p->initial + k * state, 1, state);
    if (!p->is_packed) run_phase(p, pack, -1);
    for (int64_t step = 0; step < p->steps && !pool_cancelled(); step++) {
        run_phase(p, advance, step);
        if (p->cell == GRU) run_phase(p, finish_gru, step);
    }
}

static void add_from_drive(const recur_plan *p, float *out, int64_t t, int64_t block, int64_t unit,
                           int64_t count) {
    int64_t width = p->blocks * p->hidden;
    add_panel_product(p, out + unit, p->hidden, p->drive + t * p->batch * width + fed_by(p, block) * p->hidden,
                      width, panel_of(p, unit, block), count);
}

/* Completes the cotangent of the state after this step, which for step -1 is the initial one. */
static void gather(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    for (int64_t k = 0; k < p->states; k++) {
        float *carried = p->carried + k * p->batch * p->hidden;
        FOR_UNITS(PUT(carried + at, GET(carried + at) + GET(p->sequence + k * MEMORY + s->after + at)));
    }
    if (s->step + 1 < p->steps)
        for (int64_t g = 0; g < direct_products(p); g++)
            add_from_drive(p, p->carried, s->t + (p->reverse ? -1 : 1), g, unit, count);
}

static void retreat(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    const float *before = p->history + s->before;
    float *carried_c = p->carried + p->batch * p->hidden;
    gather(p, s, unit, count);
    FOR_UNITS({
        floats arrived = GET(p->carried + at);
        floats dh = LIVE(arrived, splat(0)), passed = LIVE(splat(0), arrived);
        if (p->cell == LSTM) {
            floats in = GET(GATE(0)), f = GET(GATE(1)), j = GET(GATE(2)), o = GET(GATE(3));
            floats squashed = hyperbolic_tangent(GET(p->history + MEMORY + s->after + at));
            floats later = GET(carried_c + at), dc = later + dh * o * (1 - squashed * squashed);
            dc = LIVE(dc, splat(0));
            PUT(DRIVE(0), dc * j * in * (1 - in));
            PUT(DRIVE(1), dc * GET(before + MEMORY + at) * f * (1 - f));
            PUT(DRIVE(2), dc * in * (1 - j * j));
            PUT(DRIVE(3), dh * squashed * o * (1 - o));
            PUT(carried_c + at, LIVE(dc * f, later));
        } else if (p->cell == GRU || p->cell == LBR_GRU) {
            floats u = GET(GATE(p->update)), r = GET(GATE(p->reset)), o = GET(GATE(2));
            floats candidate = dh * (1 - u) * (1 - o * o);
            PUT(DRIVE(p->update), dh * (GET(before + at) - o) * u * (1 - u));
            PUT(DRIVE(2), candidate);
            if (p->cell == LBR_GRU) {
                PUT(DRIVE(p->reset), candidate * GET(GATE(3)) * r * (1 - r));
                PUT(DRIVE(3), candidate * r);
            }
            passed += dh * u;
        } else {
            PUT(DRIVE(0), dh * derivative(p, GET(GATE(0))));
        }
        PUT(p->carried + at, passed);
    });
}

static void retreat_through_reset(const recur_plan *p, const phase *s, int64_t unit, int64_t count) {
    float *scaled = p->scratch;
    FOR_UNITS(PUT(scaled + at, splat(0)));
    add_from_drive(p, scaled, s->t, 2, unit, count);
    FOR_UNITS({
        floats r = GET(GATE(p->reset)), through = GET(scaled + at) * r;
        PUT(DRIVE(p->reset), through * GET(p->history + s->before + at) * (1 - r));
        PUT(p->carried + at, GET(p->carried + at) + through);
    });
}

KERNEL(recur_cotangent, recur_plan) {
    fill_floats(p->carried, 0, p->states * p->batch * p->hidden);
    if (!p->is_packed) run_phase(p, pack, p->steps);
    for (int64_t step = p->steps - 1; step >= 0 && !pool_cancelled(); step--) {
        run_phase(p, retreat, step);
        if (p->cell == GRU) run_phase(p, retreat_through_reset, step);
    }
    run_phase(p, gather, -1);
}
