/* What the kernels share that find the first `count` elements in order along an axis.
 * They compare keys: integers as wide as a real. Of equal keys, the earlier goes first. */
#pragma once
#include "abreast.h"

typedef BY_PRECISION(int32_t, int64_t) key;
typedef BY_PRECISION(uint32_t, uint64_t) unsigned_key;

/* The operands of `lanes` are the input, both outputs, and the number of a lane's first element.
 * A task is `chunk` lanes. Each thread has `room` bytes of the scratch, or with `by_task` each task.
 *
 * `flip` is the bits that are inverted in each key. With `renumbers`, an element's number is the
 * one that lies in its place in `numbers`. The `start`s are added to those of the nest. */
PLAN(order_plan, const void *x; const int64_t *numbers; void *values; int64_t *places; char *scratch;
     int64_t chunk, room, by_task, length, count, kept, x_step, out_step, x_start, out_start, number_start;
     int64_t type, floating, flip, nan_is_least, renumbers, gives_values, gives_places; nest lanes;);

/* Beyond infinity. Its low bits are clear, as a 16-bit float's are, so a radix sort can skip them. */
#define NAN_KEY BY_PRECISION(0x7fc00000, 0x7ff8000000000000)

INLINE ints either(ints mask, ints yes, ints no) { return (mask & yes) | (~mask & no); }

INLINE ints keys_of(const order_plan *p, floats x) {
    ints keys = (ints)x;
    if (p->floating) {
        const ints negative = keys < 0, nan = (ints){0} + (key)(p->nan_is_least ? -NAN_KEY : NAN_KEY);
        keys = either(x != x, nan, ((ints)magnitude(x) ^ negative) - negative);
    }
    return keys ^ (key)p->flip;
}

/* Writes the results of one lane, whose order is every `pitch`th key from `order` on. */
INLINE void give_lane(const order_plan *p, int64_t x_at, int64_t out_at, int64_t number,
                      const key *order, int64_t pitch, int64_t first, int64_t end) {
    const int64_t x_step = p->x_step, out_step = p->out_step, *numbers = p->renumbers ? p->numbers : NULL;
    const void *x = p->x;
    void *values = p->values;
    int64_t *places = p->places;
    x_at += p->x_start, out_at += p->out_start, number += p->number_start;
    if (p->gives_values) {
        BY_TYPE(p->type, for (int64_t i = first; i < end; i++)
            move_element(known, values, out_at + i * out_step, x, x_at + order[i * pitch] * x_step))
    }
    if (p->gives_places)
        for (int64_t i = first; i < end; i++)
            places[out_at + i * out_step] =
                numbers ? numbers[x_at + order[i * pitch] * x_step] : number + order[i * pitch];
}
