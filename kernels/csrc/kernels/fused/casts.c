/* Converts between the integer types, bool, float and double, as C does, and to and from 16-bit floats.
 * `source` and `target` are places in TYPES, where float stands for those. A task is `chunk` elements. */
#include "nest.h"

/* A macro cannot expand inside itself, so the list stands twice. */
#define TYPES(X) X(_Bool) X(int8_t) X(uint8_t) X(int16_t) X(uint16_t) X(int32_t) X(uint32_t) \
    X(int64_t) X(uint64_t) X(float) X(double)
#define TARGETS(X, from) X(from, _Bool) X(from, int8_t) X(from, uint8_t) X(from, int16_t)  \
    X(from, uint16_t) X(from, int32_t) X(from, uint32_t) X(from, int64_t) X(from, uint64_t) \
    X(from, float) X(from, double)

#define PLACE(type) AT_##type,
enum { TYPES(PLACE) };
EXPORT(casts, AT__Bool, AT_int8_t, AT_uint8_t, AT_int16_t, AT_uint16_t, AT_int32_t, AT_uint32_t,
       AT_int64_t, AT_uint64_t, AT_float, AT_double)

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
typedef void (*conversion)(const void *x, void *out, int64_t count);
static const conversion casts[][11] = {TYPES(NAME_ROW)};

/* An inexact result is odd, so that rounding it again gives what rounding once would. */
static void double_to_odd_float(const void *x, void *out, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const double exact = ((const double *)x)[i];
        const float near = exact;
        uint32_t bits;
        memcpy(&bits, &near, sizeof bits);
        ((uint32_t *)out)[i] = (bits - (fabs(near) > fabs(exact))) | (near != exact);
    }
}

/* Both operands lie side by side in the innermost loop. At most one is of 16-bit floats. */
PLAN(cast_plan, const char *x; char *out; int64_t source, target, x_size, out_size, chunk; nest loops;);

INLINE int is_half(int64_t type) { return type == FLOAT16 || type == BFLOAT16; }

KERNEL(cast, cast_plan) {
    const int64_t *types = p->loops.types;
    const int rounds_twice = types[0] == FLOAT64 && types[1] == FLOAT16;
    const conversion convert = rounds_twice ? double_to_odd_float : casts[p->source][p->target];
    BUFFER(wide);
    FOR_SPANS(s, &p->loops, task * p->chunk, p->chunk, BLOCK) {
        const void *x = p->x + s.at[0] * p->x_size;
        if (is_half(types[0])) x = fetch(&p->loops, &s, 0, p->x, wide);
        convert(x, is_half(types[1]) ? (char *)wide : p->out + s.at[1] * p->out_size, s.length);
        if (is_half(types[1])) put(&p->loops, &s, 1, p->out, wide);
    }
}
