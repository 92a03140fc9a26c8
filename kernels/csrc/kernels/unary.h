/* Declares the kernel of a function of one float32 `x`. A task is `chunk` elements. */
#pragma once
#include "nest.h"

PLAN(unary_plan, const void *x; void *out; int64_t chunk; nest loops;);

#define UNARY(name, formula) UNARY_KERNEL(map_##name, formula)
#define UNARY_KERNEL(name, formula)                                  \
    KERNEL(name, unary_plan) {                                       \
        BUFFER(input);                                               \
        BUFFER(output);                                              \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {  \
            const float *from = fetch(&p->loops, &s, 0, p->x, input);\
            float *to = place(&p->loops, &s, 1, p->out, output);     \
            FOR_VECTORS(i, n, s.length, {                            \
                floats x = load_first(from + i, n);                  \
                store_first(to + i, formula, n);                     \
            });                                                      \
            put(&p->loops, &s, 1, p->out, output);                   \
        }                                                            \
    }
