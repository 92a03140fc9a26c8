/* One Adam step in one pass, in float32; prims/optimizers.py has the formulas.
 *
 * The tensors may have any strides and any element type of a nest. Each result may be the very
 * memory of the tensor that it replaces. The new m and v share one layout. */
#include "nest.h"

enum { VAR, M, V, GRAD, NEW_VAR, NEW_MOMENT };

PLAN(adam_plan, const void *var, *m, *v, *grad;
     const double *beta1, *beta2, *epsilon, *step_size, *grad_scale, *penalty, *decay;
     void *new_var, *new_m, *new_v; int64_t chunk, nesterov; nest loops;);

/* A number that travels inside a message need not be aligned. */
INLINE double number(const void *from) {
    double value;
    memcpy(&value, from, sizeof value);
    return value;
}

KERNEL(adam_step, adam_plan) {
    BUFFER(vars);
    BUFFER(means);
    BUFFER(squares);
    BUFFER(grads);
    const nest *loops = &p->loops;
    const float beta1 = number(p->beta1), rest1 = 1 - number(p->beta1);
    const float beta2 = number(p->beta2), rest2 = 1 - number(p->beta2);
    const float epsilon = number(p->epsilon), step_size = number(p->step_size);
    const float grad_scale = number(p->grad_scale), penalty = number(p->penalty), decay = number(p->decay);
    const int nesterov = p->nesterov;
    FOR_SPANS(s, loops, task * p->chunk, p->chunk, BLOCK) {
        const float *var = fetch(loops, &s, VAR, p->var, vars), *grad = fetch(loops, &s, GRAD, p->grad, grads);
        const float *m = fetch(loops, &s, M, p->m, means), *v = fetch(loops, &s, V, p->v, squares);
        float *new_var = place(loops, &s, NEW_VAR, p->new_var, vars);
        float *new_m = place(loops, &s, NEW_MOMENT, p->new_m, means);
        float *new_v = place(loops, &s, NEW_MOMENT, p->new_v, squares);
        FOR_VECTORS(i, n, s.length, {
            floats x = load_first(var + i, n), g = grad_scale * load_first(grad + i, n);
            if (penalty) g += penalty * x;
            floats mean = beta1 * load_first(m + i, n) + rest1 * g;
            floats square = beta2 * load_first(v + i, n) + rest2 * g * g;
            floats momentum = nesterov ? beta1 * mean + rest1 * g : mean;
            floats change = step_size * momentum / (square_root(square) + epsilon);
            if (decay) change += decay * x;
            store_first(new_var + i, x - change, n);
            store_first(new_m + i, mean, n);
            store_first(new_v + i, square, n);
        });
        put(loops, &s, NEW_VAR, p->new_var, vars);
        put(loops, &s, NEW_MOMENT, p->new_m, means);
        put(loops, &s, NEW_MOMENT, p->new_v, squares);
    }
}
