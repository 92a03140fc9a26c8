/* out[i] = start + step·i, worked out in the type of `start`. A task is `chunk` elements. */
#include <string.h>

#include "kernel.h"

PLAN(arange_plan, const void *start, *step; void *out; int64_t length, chunk;);

/* `work` is unsigned for integers, so that they wrap. The numbers need not be aligned. */
#define ARANGE(name, work, exact, type)                                                     \
    KERNEL(arange_##name, arange_plan) {                                                    \
        work start, step;                                                                   \
        memcpy(&start, p->start, sizeof start), memcpy(&step, p->step, sizeof step);        \
        type *out = p->out;                                                                 \
        FOR_SHARE(i, p->chunk, p->length) out[i] = (type)(exact)((work)i * step + start);   \
        if (!task) out[0] = (type)(exact)start; /* 0·step is not 0 for an infinite step */  \
    }

ARANGE(float64_to_float64, double, double, double)
ARANGE(float64_to_float32, double, double, float)
ARANGE(uint64_to_int64, uint64_t, int64_t, int64_t)
ARANGE(uint64_to_int32, uint64_t, int64_t, int32_t)
ARANGE(int64_to_int64, uint64_t, int64_t, int64_t)
ARANGE(int64_to_int32, uint64_t, int64_t, int32_t)
ARANGE(int64_to_float64, uint64_t, int64_t, double)
ARANGE(int64_to_float32, uint64_t, int64_t, float)
