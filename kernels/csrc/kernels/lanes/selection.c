/* Orders lanes abreast, with networks of comparisons that never branch on the data. */
#include "ordering.h"

EXPORT(abreast, PANEL)

typedef struct {
    ints keys, places;
} entry;

INLINE void put_in_order(entry *a, entry *b) {
    const entry x = *a, y = *b;
    const ints swaps = (x.keys > y.keys) | ((x.keys == y.keys) & (x.places > y.places));
    *a = (entry){either(swaps, y.keys, x.keys), either(swaps, y.places, x.places)};
    *b = (entry){either(swaps, x.keys, y.keys), either(swaps, x.places, y.places)};
}

/* Each entry whose number has `bit` as `wanted` has, against the one that is `distance` on. */
INLINE void exchange(entry *entries, int64_t count, int64_t bit, int64_t wanted, int64_t distance) {
    for (int64_t i = 0; i + wanted + distance < count; i = ((i | bit) + 1) & ~bit)
        put_in_order(entries + i + wanted, entries + i + wanted + distance);
}

/* Batcher's merge exchange, which takes any count. */
static void sort_entries(entry *entries, int64_t count) {
    int64_t top = 1;
    while (2 * top < count) top *= 2;
    for (int64_t bit = top; bit; bit /= 2) {
        exchange(entries, count, bit, 0, bit);
        for (int64_t reach = top; reach > bit; reach /= 2) exchange(entries, count, bit, bit, reach - bit);
    }
}

/* Merges the `waiting` entries that follow into the `kept` first ones, a sorted power of two. */
static void admit(entry *entries, int64_t kept, int64_t waiting) {
    sort_entries(entries + kept, waiting);
    for (int64_t i = 0; i < waiting; i++) put_in_order(entries + kept - 1 - i, entries + kept + i);
    for (int64_t bit = kept / 2; bit; bit /= 2) exchange(entries, kept, bit, 0, bit);
}

INLINE floats bits_of_both(floats a, floats b) { return (floats)((ints)a | (ints)b); }
INLINE int64_t holds_anywhere(ints mask) { return fold_lanes((floats)((words)mask >> 2), bits_of_both) != 0; }

INLINE int64_t next_rows(const order_plan *p, const lane_group *group, int64_t first, floats *rows) {
    const int64_t count = least(ROWS, p->length - first);
    load_rows(rows, p->type, (const char *)p->x + p->x_start * width_of(p->type), group->of, p->x_step, first, count);
    return count;
}

/* Few results to a lane are written a row at a time, as are those that lie apart. */
static void give(const order_plan *p, const lane_group *group, const entry *entries) {
    const lane_starts *of = group->of;
    const int64_t lanes = of->count, count = p->count, x_step = p->x_step, out_step = p->out_step;
    if (p->renumbers || lanes < LANES || (out_step == 1 && count >= 8)) {
        for (int k = 0; k < lanes; k++)
            give_lane(p, of[0].at[k], of[1].at[k], of[2].at[k], (const key *)&entries->places + k, 2 * LANES, 0, count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        const key *order = (const key *)&entries[i].places;
        const int64_t at = p->out_start + i * out_step, number = p->number_start;
        if (p->gives_values) {
            BY_TYPE(p->type,
                const char *x = (const char *)p->x + p->x_start * width_of(known);
                char *values = (char *)p->values + at * width_of(known);
                _Pragma("GCC unroll 1") for (int k = 0; k < LANES; k++)
                    move_element(known, values, of[1].at[k], x, of[0].at[k] + order[k] * x_step))
        }
        if (!p->gives_places) continue;
        int64_t *restrict places = p->places + at;
        if (of[1].adjacent) {
            places += of[1].at[0];
            _Pragma("GCC unroll 1") for (int k = 0; k < LANES; k++) places[k] = number + of[2].at[k] + order[k];
        } else {
            _Pragma("GCC unroll 1") for (int k = 0; k < LANES; k++) places[of[1].at[k]] = number + of[2].at[k] + order[k];
        }
    }
}

/* Sorts the first `kept` rows. A later row waits its turn only if it beats the last that is wanted
 * in some lane. Unless `kept` is the length, it is a power of two, with room for as many again. */
KERNEL(order_abreast, order_plan) {
    entry *entries = (entry *)(p->scratch + (p->by_task ? task : thread) * p->room);
    const int64_t kept = p->kept, length = p->length;
    span s = first_span(&p->lanes, task * p->chunk, p->chunk, LANES);
    for (lane_group group; next_groups(&p->lanes, &s, &group, 1);) {
        int64_t filled = 0;
        ints bar = {0};
        if (cancelled_before(length)) return;
        for (int64_t first = 0; first < length; first += ROWS) {
            floats rows[ROWS];
            if (first % POLL_PERIOD == POLL_PERIOD - ROWS && pool_cancelled()) return;
            const int64_t count = next_rows(p, &group, first, rows);
            /* Far into a lane, whole blocks lose. */
            if (first > 256 * kept) {
                ints wins = {0};
                for (int64_t i = 0; i < count; i++) wins |= keys_of(p, rows[i]) < bar;
                if (!holds_anywhere(wins)) continue;
            }
            for (int64_t i = 0; i < count; i++) {
                const ints keys = keys_of(p, rows[i]);
                entries[filled] = (entry){keys, (ints){0} + (key)(first + i)};
                if (filled < kept) {
                    if (++filled < kept) continue;
                    sort_entries(entries, kept);
                } else {
                    if ((filled += holds_anywhere(keys < bar)) < 2 * kept) continue;
                    admit(entries, kept, kept), filled = kept;
                }
                bar = entries[p->count - 1].keys;
            }
        }
        if (filled > kept) admit(entries, kept, filled - kept);
        give(p, &group, entries);
    }
}

/* For a count of one. */
KERNEL(first_abreast, order_plan) {
    lane_group groups[PANEL];
    entry best[PANEL];
    span s = first_span(&p->lanes, task * p->chunk, p->chunk, LANES);
    for (int made; (made = next_groups(&p->lanes, &s, groups, PANEL));) {
        for (int g = 0; g < made; g++) best[g] = (entry){(ints){0} + (key)(SIGN_BIT - 1), {0}};
        for (int64_t first = 0; first < p->length; first += ROWS) {
            if (first % 4096 == 4096 - ROWS && pool_cancelled()) return;
            for (int g = 0; g < made; g++) {
                floats rows[ROWS];
                entry held = best[g];
                for (int64_t i = 0, count = next_rows(p, groups + g, first, rows); i < count; i++) {
                    const ints keys = keys_of(p, rows[i]), wins = keys < held.keys;
                    held.places = either(wins, (ints){0} + (key)(first + i), held.places);
                    held.keys = either(wins, keys, held.keys);
                }
                best[g] = held;
            }
        }
        for (int g = 0; g < made; g++) give(p, groups + g, best + g);
    }
}
