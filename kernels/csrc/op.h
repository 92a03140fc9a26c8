/* How an op of a fused kernel is declared: a function of up to four vectors, `a` to `d`. */
#pragma once
#include "nest.h"

#define OP_OPERANDS 4

/* A block of reals. Vector i of row r is at floats + r·pitch + (i & mask), so a value that is the
 * same along its rows takes one vector a row, and one that is the same down them takes one row. */
typedef struct {
    const real *floats;
    int64_t pitch, mask;
} value;

typedef struct {
    inner_loop loop;
    void *data;
} borrowed_loop;

typedef struct {
    value operands[OP_OPERANDS];
    real *to;
    int64_t pitch, rows, length;
    real parameter;
    /* For the values of which an op has no accurate form of its own. */
    const borrowed_loop *borrowed;
    /* Whether `to` bypasses the cache, and whether its rows have room for whole vectors. */
    int past_cache, has_room;
} op_call;

typedef void (*op_function)(const op_call *);

typedef struct op {
    const char *name;
    op_function run;
    struct op *next;
} op;

extern op *all_ops;

/* Followed by the body, which sees `call`. */
#define OP_FUNCTION(name)                                               \
    static void name##_op(const op_call *call);                       \
    __attribute__((constructor)) static void name##_op_register(void) { \
        static op entry = {REGISTERED(name), name##_op, NULL};        \
        entry.next = all_ops;                                           \
        all_ops = &entry;                                               \
    }                                                                     \
    static void name##_op(const op_call *call)

/* An operand that varies along its rows has the `type`. Any other is of reals. */
INLINE floats op_operand(int type, value x, int64_t row, int64_t i, int64_t n) {
    if (type != REAL && x.mask) return load_data(type, x.floats, row * x.pitch + i, n);
    return load_first(x.floats + row * x.pitch + (i & x.mask), n);
}

#define OP_OPERAND(type, name, k) \
    floats name __attribute__((unused)) = op_operand(type, t.operands[k], row, i, n)

/* Operands that the expression does not name are not read. */
#define EVALUATE_AS(type, expression)                                                         \
    do {                                                                                      \
        const op_call t = *call; /* a copy, which the stores cannot be taken to change */   \
        for (int64_t row = 0; row < t.rows; row++) {                                          \
            const int64_t at = row * t.pitch;                                                 \
            FOR_VECTORS(i, n, t.length, {                                                     \
                OP_OPERAND(type, a, 0);                                                     \
                OP_OPERAND(type, b, 1);                                                     \
                OP_OPERAND(type, c, 2);                                                     \
                OP_OPERAND(type, d, 3);                                                     \
                floats result = (expression);                                                 \
                if (type == REAL && t.past_cache) store_past_cache(t.to + at + i, result, n); \
                else store_data(type, t.to, at + i, result, t.has_room ? LANES : n);          \
            });                                                                               \
        }                                                                                     \
    } while (0)

#define EVALUATE(expression) EVALUATE_AS(REAL, expression)
#define OP(name, expression) OP_FUNCTION(name) { EVALUATE(expression); }

/* For a common op that costs less than passes of conversion would. When it is a whole fused kernel,
 * it takes 16-bit floats where they lie. */
#define CHEAP_OP(name, expression)                                                      \
    OP(name, expression)                                                                \
    BY_PRECISION(OP_FUNCTION(name##_float16) { EVALUATE_AS(FLOAT16, expression); }      \
                 OP_FUNCTION(name##_bfloat16) { EVALUATE_AS(BFLOAT16, expression); }, )
