/* Ways for a long task to notice that it is cancelled, at no cost to a short one. */
#pragma once
#include "pool.h"

/* Before so many turns of an inner loop. Fewer would not hide the cost of asking. */
INLINE int cancelled_before(int64_t turns) { return __builtin_expect(turns > 256, 0) && pool_cancelled(); }

#define POLL_PERIOD 65536

/* Before the next `length` of the items that are `left`. It asks once in each period. */
INLINE int cancelled_among(int64_t left, int64_t length) {
    return __builtin_expect((left & (POLL_PERIOD - 1)) < length, 0) && pool_cancelled();
}

/* From `begin` up to `end`, unless the kernel is cancelled on the way. */
#define FOR_POLLED(i, begin, end)                                                               \
    for (int64_t i = (begin), stop_; i < (end) && !(i >= POLL_PERIOD && pool_cancelled());)     \
        for (stop_ = least(i + POLL_PERIOD, end); i < stop_; i++)
