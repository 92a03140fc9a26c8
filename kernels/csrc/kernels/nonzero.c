/* The positions of the first `count` true bytes of a contiguous mask, then zeros if there are fewer.
 * A task is `chunk` bytes. `count_true` fills in each task's tally, and `place_true` then writes
 * within the room that those give it, whatever the mask has become. */
#include <string.h>

#include "kernel.h"

PLAN(nonzero_plan, const uint8_t *mask; int64_t *out, *tallies; int64_t size, count, chunk;);

KERNEL(count_true, nonzero_plan) {
    int64_t tally = 0;
    FOR_SHARE(i, p->chunk, p->size) tally += p->mask[i] != 0;
    p->tallies[task] = tally;
}

KERNEL(place_true, nonzero_plan) {
    const uint8_t *mask = p->mask;
    int64_t *restrict out = p->out, at = 0, i = task * p->chunk;
    for (int64_t before = 0; before < task; before++) at += p->tallies[before];
    const int64_t end = least(i + p->chunk, p->size);
    const int64_t room = end == p->size ? p->count : least(at + p->tallies[task], p->count);
    for (uint64_t eight; i + 8 <= end && at + 8 <= room; i += 8) {
        memcpy(&eight, mask + i, 8);
        if (eight) UNROLL for (int k = 0; k < 8; k++) out[at] = i + k, at += mask[i + k] != 0;
    }
    for (; i < end && at < room; i++)
        if (mask[i]) out[at++] = i;
    for (; at < room; at++) out[at] = 0;
}
