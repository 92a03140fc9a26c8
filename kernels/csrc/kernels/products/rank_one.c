/* (alpha·column)·row + beta·base in reals, rounded once to the output's type.
 * The nest's operands are the inputs, then the output, which may be `base` itself.
 * A task is `chunk` elements. */
#include "nest.h"

PLAN(outer_plan, const void *column, *row, *alpha; void *out; int64_t chunk; nest loops;);
PLAN(addr_plan, const void *column, *row, *alpha, *base, *beta; void *out; int64_t chunk;
     nest loops;);

INLINE void update(const nest *loops, int64_t task, int64_t chunk, const void *const *inputs,
                   int count, void *out) {
    _Alignas(64) real buffers[NEST_OPERANDS][BLOCK];
    FOR_SPANS(s, loops, task * chunk, chunk, BLOCK) {
        operand x[NEST_OPERANDS];
        UNROLL for (int k = 0; k < count; k++)
            x[k] = fetch_operand(loops, &s, k, inputs[k], buffers[k]);
        real *to = place(loops, &s, count, out, buffers[count]);
        FOR_VECTORS(i, n, s.length, {
            floats v = load_operand(x[2], i, n) * load_operand(x[0], i, n);
            v *= load_operand(x[1], i, n);
            if (count == 5) v += load_operand(x[4], i, n) * load_operand(x[3], i, n);
            store_first(to + i, v, n);
        });
        put(loops, &s, count, out, buffers[count]);
    }
}

KERNEL(addr_without_base, outer_plan) {
    const void *inputs[] = {p->column, p->row, p->alpha};
    update(&p->loops, task, p->chunk, inputs, 3, p->out);
}

KERNEL(addr, addr_plan) {
    const void *inputs[] = {p->column, p->row, p->alpha, p->base, p->beta};
    update(&p->loops, task, p->chunk, inputs, 5, p->out);
}
