/* How a term of a formula is declared: a function of up to four vectors, `a` to `d`. */
#pragma once
#include "vector.h"

#define TERM_OPERANDS 4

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
    value operands[TERM_OPERANDS];
    real *to;
    int64_t pitch, rows, length;
    real parameter;
    /* For the values of which a term has no accurate form of its own. */
    const borrowed_loop *borrowed;
    int past_cache;
} term_call;

typedef void (*term_function)(const term_call *);

typedef struct term {
    const char *name;
    term_function run;
    struct term *next;
} term;

extern term *all_terms;

/* Followed by the body, which sees `call`. */
#define TERM_FUNCTION(name)                                               \
    static void name##_term(const term_call *call);                       \
    __attribute__((constructor)) static void name##_term_register(void) { \
        static term entry = {REGISTERED(name), name##_term, NULL};        \
        entry.next = all_terms;                                           \
        all_terms = &entry;                                               \
    }                                                                     \
    static void name##_term(const term_call *call)

#define TERM_OPERAND(name, k)                                              \
    floats name __attribute__((unused)) = load_first(                      \
        t.operands[k].floats + row * t.operands[k].pitch + (i & t.operands[k].mask), n)

/* Operands that the expression does not name are not read. */
#define EVALUATE(expression)                                                                  \
    do {                                                                                      \
        const term_call t = *call; /* a copy, which the stores cannot be taken to change */   \
        for (int64_t row = 0; row < t.rows; row++) {                                          \
            real *to = t.to + row * t.pitch;                                                  \
            FOR_VECTORS(i, n, t.length, {                                                     \
                TERM_OPERAND(a, 0);                                                           \
                TERM_OPERAND(b, 1);                                                           \
                TERM_OPERAND(c, 2);                                                           \
                TERM_OPERAND(d, 3);                                                           \
                floats result = (expression);                                                 \
                if (t.past_cache) store_past_cache(to + i, result, n);                        \
                else store_first(to + i, result, n);                                          \
            });                                                                               \
        }                                                                                     \
    } while (0)

#define TERM(name, expression) TERM_FUNCTION(name) { EVALUATE(expression); }
