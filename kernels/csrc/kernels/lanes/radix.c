/* Orders one long lane at a time, by the digits of its keys from the lowest up. */
#include "ordering.h"

#define DIGIT_BITS 11

typedef struct {
    unsigned_key bits;
    key place;
} item;

INLINE floats load_along(int type, const void *x, int64_t at, int64_t step, int64_t count) {
    if (step == 1) return load_data(type, x, at, count);
    floats gathered = {0};
    for (int k = 0; k < count; k++) move_element(type, &gathered, k, x, at + k * step);
    return load_data(type, &gathered, 0, LANES);
}

/* A thread's room holds two items for each element. */
KERNEL(order_by_digits, order_plan) {
    const int64_t length = p->length, step = p->x_step;
    FOR_SPANS(s, &p->lanes, task * p->chunk, p->chunk, 1) {
        item *from = (item *)(p->scratch + (p->by_task ? task : thread) * p->room), *to = from + length, *spare;
        key *keys = (key *)to, lowest = SIGN_BIT - 1, highest = SIGN_BIT;
        for (int64_t i = 0; i < length; i += LANES) {
            const int64_t n = least(LANES, length - i);
            floats x;
            if (cancelled_among(length - i, n)) return;
            BY_TYPE(p->type, x = load_along(known, p->x, p->x_start + s.at[0] + i * step, step, n))
            const ints some = keys_of(p, x);
            if (n == LANES) memcpy(keys + i, &some, sizeof some);
            else memcpy(keys + i, &some, n * sizeof(key));
        }
        /* Only the bits in which keys differ are sorted by. */
        unsigned_key varying = 0;
        FOR_POLLED(i, 0, length) {
            lowest = keys[i] < lowest ? keys[i] : lowest, highest = keys[i] > highest ? keys[i] : highest;
            varying |= keys[i] ^ keys[0];
        }
        const int skipped = varying ? __builtin_ctzll(varying) : 0;
        const int bits = 64 - __builtin_clzll(((unsigned_key)highest - lowest) >> skipped | 1);
        const int passes = ceil_div(bits, DIGIT_BITS), width = ceil_div(bits, passes);
        const uint32_t mask = (1u << width) - 1;
        uint32_t starts[1 << DIGIT_BITS], counts[1 << DIGIT_BITS];
        memset(counts, 0, sizeof *counts << width);
        FOR_POLLED(i, 0, length) {
            from[i] = (item){((unsigned_key)keys[i] - lowest) >> skipped, i};
            counts[from[i].bits & mask]++;
        }
        for (int pass = 0; pass < passes; pass++, spare = from, from = to, to = spare) {
            if (pool_cancelled()) return;
            for (uint32_t digit = 0, total = 0; digit <= mask; digit++)
                starts[digit] = total, total += counts[digit], counts[digit] = 0;
            if (pass == passes - 1) {
                FOR_POLLED(i, 0, length) to[starts[from[i].bits & mask]++] = from[i];
            } else {
                FOR_POLLED(i, 0, length) {
                    const item next = {from[i].bits >> width, from[i].place};
                    to[starts[from[i].bits & mask]++] = next;
                    counts[next.bits & mask]++;
                }
            }
        }
        for (int64_t first = 0; first < p->count && !pool_cancelled(); first += POLL_PERIOD)
            give_lane(p, s.at[0], s.at[1], s.at[2], &from->place, 2, first, least(first + POLL_PERIOD, p->count));
    }
}
