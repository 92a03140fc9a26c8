/* What the normalisation kernels share. The data has any float type, and the rest is real. */
#pragma once
#include "nest.h"
#include "kernels/polling.h"

/* The operands of the nests. The derivatives have a tangent in place of the bias. */
enum { X, OUT, WEIGHT, BIAS, MEAN, VARIANCE, TANGENT = BIAS };

/* Runs the statement with the constant `type` that the data is read and written as: its own if
 * `adjacent`, and else REAL, through buffers. */
#if defined(DOUBLE_PRECISION)
#define WITH_DATA_TYPE(type, loops, adjacent, ...) { const int type = REAL; (void)(adjacent); __VA_ARGS__; }
#else
#define WITH_DATA_TYPE(type, loops, adjacent, ...)                                               \
    if ((adjacent) && (loops)->types[X] == BFLOAT16) { const int type = BFLOAT16; __VA_ARGS__; } \
    else if ((adjacent) && (loops)->types[X] == FLOAT16) { const int type = FLOAT16; __VA_ARGS__; } \
    else { const int type = REAL; __VA_ARGS__; }
#endif

/* Whether operand `k` lies side by side, and has the type of the input. */
INLINE int is_adjacent(const nest *loops, int k) {
    return loops->strides[0][k] == 1 && loops->types[k] == loops->types[X];
}

/* `fetch`, `place` and `put` for data that is taken as `type`. */
INLINE const void *fetch_data(int type, const nest *loops, const span *s, int k, const void *base,
                              real *buffer) {
    return type == REAL ? fetch(loops, s, k, base, buffer) : moved(loops, s, k, base);
}

INLINE void *place_data(int type, const nest *loops, const span *s, void *base, real *buffer) {
    return type == REAL ? place(loops, s, OUT, base, buffer) : moved(loops, s, OUT, base);
}

INLINE void put_data(int type, const nest *loops, const span *s, void *base, const real *buffer) {
    if (type == REAL) put(loops, s, OUT, base, buffer);
}

/* A set that fits the second-level cache is read from memory while the one before it is written. */
#define MOST_PREFETCHED 65536

/* How many elements further on the next set of operand `k` lies, or 0 if it is too large. */
INLINE int64_t next_set(const nest *kept, const nest *reduced, int k) {
    return reduced->size <= MOST_PREFETCHED && is_adjacent(reduced, k) ? kept->strides[0][k] : 0;
}

INLINE void prefetch_data(int type, const void *from, int64_t i) {
    prefetch(from, i * (type == REAL ? (int)sizeof(real) : 2));
}
