/* Converts between the integer types, bool, float and double, as C does.
 * `source` and `target` are places in TYPES. A task is `chunk` elements. */
#include "nest.h"

/* cpu/borrowed.py has the same list. A macro cannot expand inside itself, so it stands twice. */
#define TYPES(X) X(_Bool) X(int8_t) X(uint8_t) X(int16_t) X(uint16_t) X(int32_t) X(uint32_t) \
    X(int64_t) X(uint64_t) X(float) X(double)
#define TARGETS(X, from) X(from, _Bool) X(from, int8_t) X(from, uint8_t) X(from, int16_t)  \
    X(from, uint16_t) X(from, int32_t) X(from, uint32_t) X(from, int64_t) X(from, uint64_t) \
    X(from, float) X(from, double)

/* Any byte but 0 is true. */
#define READ(type, x, i) _Generic((type)0, _Bool: ((const uint8_t *)x)[i] != 0, default: ((const type *)x)[i])

#define DEFINE(from, to)                                                                     \
    static void from##_to_##to(const void *x, void *out, int64_t count) {                    \
        for (int64_t i = 0; i < count; i++) ((to *)out)[i] = (to)READ(from, x, i);           \
    }
#define NAME(from, to) from##_to_##to,
#define DEFINE_ROW(from) TARGETS(DEFINE, from)
#define NAME_ROW(from) {TARGETS(NAME, from)},

TYPES(DEFINE_ROW)
static void (*const casts[][11])(const void *, void *, int64_t) = {TYPES(NAME_ROW)};

/* Both operands lie side by side in the innermost loop. */
PLAN(cast_plan, const char *x; char *out; int64_t source, target, x_size, out_size, chunk; nest loops;);

KERNEL(cast, cast_plan) {
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, p->chunk)
        casts[p->source][p->target](p->x + s.at[0] * p->x_size, p->out + s.at[1] * p->out_size, s.length);
}
