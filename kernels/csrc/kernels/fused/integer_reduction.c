/* Sums, maxima and minima of integers. The loops, parts and tasks are those of reduction.c. */
#include "kernels/polling.h"
#include "nest.h"

enum { X, OUT };

PLAN(integer_plan, const void *x; void *out; int64_t chunk, part, part_stride, fold; nest kept, reduced;);

/* A known step lets the compiler use vectors. */
#define FOR_STEPPED(i, at, count, step, statement)                       \
    if (step == 1) for (int64_t i = 0, at = 0; i < count; i++, at++) statement; \
    else for (int64_t i = 0, at = 0; i < count; i++, at += step) statement

#define REDUCTION(name, dtype, type, combine, identity)                                       \
    KERNEL(name##_rows_##dtype, integer_plan) {                                               \
        const int64_t chunks = ceil_div(p->kept.size, p->chunk), part = task / chunks;        \
        const int64_t step = p->reduced.strides[0][X];                                        \
        const span first = first_span(&p->reduced, part * p->part, p->part, POLL_PERIOD);     \
        FOR_SPANS(kept, &p->kept, task % chunks * p->chunk, p->chunk, 1) {                    \
            type total = identity;                                                            \
            for (span s = first; s.length; next_span(&p->reduced, &s, POLL_PERIOD)) {         \
                if (cancelled_among(s.left, s.length)) return;                                \
                const type *x = (const type *)p->x + kept.at[X] + s.at[X];                    \
                FOR_STEPPED(i, at, s.length, step, total = combine(total, x[at]));            \
            }                                                                                 \
            ((type *)p->out)[kept.at[OUT] + part * p->part_stride] = total;                   \
        }                                                                                     \
    }                                                                                         \
    KERNEL(name##_columns_##dtype, integer_plan) {                                            \
        const int64_t chunks = ceil_div(p->kept.size, p->chunk), part = task / chunks;        \
        const int64_t step = p->kept.strides[0][X], out_step = p->kept.strides[0][OUT];       \
        _Alignas(64) type totals[BLOCK];                                                      \
        FOR_SPANS(kept, &p->kept, task % chunks * p->chunk, p->chunk, BLOCK) {                \
            const int64_t width = kept.length, folded = width * p->fold;                      \
            for (int64_t i = 0; i < folded; i++) totals[i] = identity;                        \
            FOR_SPANS(s, &p->reduced, part * p->part, p->part, p->fold) {                     \
                if (cancelled_among(s.left, s.length)) return;                                \
                const type *x = (const type *)p->x + kept.at[X] + s.at[X];                    \
                const int64_t count = width * s.length;                                       \
                FOR_STEPPED(i, at, count, step, totals[i] = combine(totals[i], x[at]));       \
            }                                                                                 \
            for (int64_t i = folded - 1; i >= width; i--)                                     \
                totals[i - width] = combine(totals[i - width], totals[i]);                    \
            type *out = (type *)p->out + kept.at[OUT] + part * p->part_stride;                \
            FOR_STEPPED(i, at, width, out_step, out[at] = totals[i]);                         \
        }                                                                                     \
    }

#define PLUS(a, b) ((a) + (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))

/* Unsigned sums wrap round, where signed ones would be undefined. */
#define REDUCTIONS(bits)                                               \
    REDUCTION(sum, int##bits, uint##bits##_t, PLUS, 0)                 \
    REDUCTION(max, int##bits, int##bits##_t, LARGER, INT##bits##_MIN)  \
    REDUCTION(min, int##bits, int##bits##_t, SMALLER, INT##bits##_MAX)

REDUCTIONS(32) REDUCTIONS(64)
