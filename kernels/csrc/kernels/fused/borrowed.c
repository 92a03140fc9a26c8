/* NumPy's and SciPy's own inner loops, run on the pool's threads. A task is `chunk` elements.
 * The nest's operands are the inputs, then the output. */
#include "kernels/patterns.h"

/* `loop` and `data` are a ufunc's. 16-bit floats pass through its loop for float32. */
PLAN(ufunc_plan, char *x1, *x2, *out; int64_t loop, data, inputs, x_size, out_size, chunk; nest loops;);

INLINE int is_narrow(const nest *loops, int operand) {
    return loops->types[operand] == FLOAT16 || loops->types[operand] == BFLOAT16;
}

KERNEL(ufunc, ufunc_plan) {
    _Alignas(64) float wide[3][BLOCK];
    const nest *loops = &p->loops;
    const int last = p->inputs;
    char *const bases[] = {p->x1, last == 2 ? p->x2 : p->out, p->out};
    FOR_SPANS(s, loops, task * p->chunk, p->chunk, is_narrow(loops, 0) ? BLOCK : p->chunk) {
        char *operands[3];
        intptr_t steps[3], count = s.length;
        for (int k = 0; k <= last; k++) {
            const int64_t size = k < last ? p->x_size : p->out_size;
            operands[k] = bases[k] + s.at[k] * size, steps[k] = loops->strides[0][k] * size;
            if (!is_narrow(loops, k)) continue;
            if (k < last) fetch(loops, &s, k, bases[k], wide[k]);
            operands[k] = (char *)wide[k], steps[k] = sizeof(float);
        }
        ((inner_loop)p->loop)(operands, &count, steps, (void *)p->data);
        if (is_narrow(loops, last)) put(loops, &s, last, p->out, wide[last]);
    }
}

/* For two inputs that are not 16-bit floats, and may each have a pattern along the innermost loop. */
PLAN(ufunc_patterns_plan, char *x1, *x2, *out; const pattern *first, *second;
     int64_t loop, data, x_size, out_size, chunk; nest loops;);

KERNEL(ufunc_patterns, ufunc_patterns_plan) {
    _Alignas(64) uint64_t gathered[2][BLOCK];
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {
        char *operands[] = {p->x1, p->x2, p->out + s.at[2] * p->out_size};
        intptr_t steps[] = {p->x_size, p->x_size, p->out_size}, count = s.length;
        for (int k = 0; k < 2; k++) {
            const pattern *way = k ? p->second : p->first;
            if (way->period) gather_pattern(gathered[k], operands[k], s.at[k], way, s.index[0], count);
            else steps[k] *= p->loops.strides[0][k];
            operands[k] = way->period ? (char *)gathered[k] : operands[k] + s.at[k] * p->x_size;
        }
        ((inner_loop)p->loop)(operands, &count, steps, (void *)p->data);
    }
}
