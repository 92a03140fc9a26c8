/* For kernels that read and write reals or 16-bit floats where they lie. */
#pragma once
#include "nest.h"

/* Runs the statement with a constant `type`, which is `of`. */
#if defined(DOUBLE_PRECISION)
#define WITH_TYPE(type, of, ...) { const int type = REAL; __VA_ARGS__; }
#else
#define WITH_TYPE(type, of, ...)                                        \
    if ((of) == BFLOAT16) { const int type = BFLOAT16; __VA_ARGS__; }   \
    else if ((of) == FLOAT16) { const int type = FLOAT16; __VA_ARGS__; } \
    else { const int type = REAL; __VA_ARGS__; }
#endif

INLINE int64_t size_of(int type) { return type == REAL ? (int)sizeof(real) : 2; }
INLINE void *element_at(int type, const void *base, int64_t i) { return (char *)base + i * size_of(type); }
