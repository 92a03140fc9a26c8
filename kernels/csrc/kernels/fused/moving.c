/* Moves elements of any type, by their size. The nest's operands are the inputs, then the output,
 * and a task is `chunk` elements. */
#include "nest.h"

PLAN(move_plan, const void *x; void *out; int64_t chunk; nest loops;);
PLAN(select_plan, const uint8_t *condition; const void *x1, *x2; void *out; int64_t chunk; nest loops;);

typedef struct {
    uint64_t low, high;
} sixteen_bytes;

/* Clang checks for overlap as it runs. Its own pragma would warn of each loop that stays scalar. */
#if defined(__clang__)
#define NO_OVERLAP
#else
#define NO_OVERLAP _Pragma("GCC ivdep")
#endif

/* Known strides let the compiler use vectors. Both sides are read, so that nothing branches. */
#define SELECT_SPAN(type, c_step, a_step, b_step, out_step)   \
    NO_OVERLAP for (int64_t i = 0; i < count; i++) {          \
        const type yes = a[i * a_step], no = b[i * b_step];   \
        out[i * out_step] = c[i * c_step] ? yes : no;         \
    }

#define MOVING(bytes, type)                                                         \
    KERNEL(move_##bytes, move_plan) {                                               \
        const int64_t x_step = p->loops.strides[0][0], out_step = p->loops.strides[0][1]; \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk) {              \
            const type *x = (const type *)p->x + s.at[0], first = *x;               \
            type *out = (type *)p->out + s.at[1];                                   \
            const int64_t count = s.length;                                         \
            if (!x_step && out_step == 1) for (int64_t i = 0; i < count; i++) out[i] = first; \
            else for (int64_t i = 0; i < count; i++) out[i * out_step] = x[i * x_step]; \
        }                                                                           \
    }                                                                               \
    KERNEL(select_##bytes, select_plan) {                                           \
        const int64_t *inner = p->loops.strides[0];                                 \
        const int64_t c_step = inner[0], a_step = inner[1], b_step = inner[2], out_step = inner[3]; \
        const int adjacent = c_step == 1 && out_step == 1;                          \
        FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk) {              \
            const uint8_t *c = p->condition + s.at[0];                              \
            const type *a = (const type *)p->x1 + s.at[1], *b = (const type *)p->x2 + s.at[2]; \
            type *out = (type *)p->out + s.at[3];                                   \
            const int64_t count = s.length;                                         \
            if (adjacent && a_step == 1 && b_step == 1) SELECT_SPAN(type, 1, 1, 1, 1) \
            else if (adjacent && a_step == 1 && !b_step) SELECT_SPAN(type, 1, 1, 0, 1) \
            else if (adjacent && !a_step && b_step == 1) SELECT_SPAN(type, 1, 0, 1, 1) \
            else SELECT_SPAN(type, c_step, a_step, b_step, out_step)                \
        }                                                                           \
    }

MOVING(1, uint8_t) MOVING(2, uint16_t) MOVING(4, uint32_t) MOVING(8, uint64_t) MOVING(16, sixteen_bytes)
