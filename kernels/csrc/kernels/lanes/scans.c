/* Running sums and products of lanes abreast. Terms are taken in order, and floats are combined in
 * double, as the reference does. Integers wrap. */
#include "abreast.h"

/* The operands of `lanes` are the input and the output. A task is `chunk` lanes. */
PLAN(scan_plan, const void *x; void *out; int64_t chunk, length, x_step, out_step, type; nest lanes;);

#define SCAN(name, element, total, start, operator)                                              \
    KERNEL(name, scan_plan) {                                                                    \
        lane_group groups[PANEL];                                                                \
        total held[PANEL][LANES];                                                                \
        span s = first_span(&p->lanes, task * p->chunk, p->chunk, LANES);                        \
        for (int made; (made = next_groups(&p->lanes, &s, groups, PANEL));) {                    \
            for (int g = 0; g < made; g++)                                                       \
                for (int k = 0; k < LANES; k++) held[g][k] = start;                              \
            for (int64_t first = 0; first < p->length; first += ROWS) {                          \
                const int64_t count = least(ROWS, p->length - first);                            \
                if (first % 4096 == 4096 - ROWS && pool_cancelled()) return;                     \
                for (int g = 0; g < made; g++) {                                                 \
                    union { floats rows[ROWS]; element terms[ROWS][LANES]; } block;              \
                    load_rows(block.rows, p->type, p->x, groups[g].of, p->x_step, first, count); \
                    for (int64_t i = 0; i < count; i++)                                          \
                        _Pragma("GCC unroll 1") for (int k = 0; k < LANES; k++)                  \
                            block.terms[i][k] = held[g][k] operator block.terms[i][k];           \
                    store_rows(block.rows, p->type, p->out, groups[g].of + 1, p->out_step, first, count); \
                }                                                                                \
            }                                                                                    \
        }                                                                                        \
    }

typedef BY_PRECISION(uint32_t, uint64_t) word;

SCAN(cumulative_sum_of_floats, real, double, -0.0, +=)
SCAN(cumulative_prod_of_floats, real, double, 1, *=)
SCAN(cumulative_sum_of_integers, word, word, 0, +=)
SCAN(cumulative_prod_of_integers, word, word, 1, *=)
