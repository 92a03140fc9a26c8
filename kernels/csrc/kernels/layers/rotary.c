/* Rotary embedding of rows whose `length` elements are adjacent. All operands have one type.
 * A task is `chunk` rows. */
#include "nest.h"

enum { X, COS, SIN, OUT };

PLAN(rotary_plan, const void *x, *cos, *sin; void *out; int64_t chunk, length, interleaved; nest rows;);

INLINE floats rounded(const int type, floats v) {
    return type == FLOAT16 ? from_float16(to_float16(v)) : type == BFLOAT16 ? from_bfloat16(to_bfloat16(v)) : v;
}

INLINE void rotate(const int type, const rotary_plan *p, const int64_t *at, int64_t i, int64_t n, floats x,
                   floats turned) {
    const floats along = rounded(type, x * load_data(type, p->cos, at[COS] + i, n));
    const floats across = rounded(type, turned * load_data(type, p->sin, at[SIN] + i, n));
    store_data(type, p->out, at[OUT] + i, along + across, n);
}

INLINE void rotate_rows(const int type, const rotary_plan *p, int64_t task) {
    const int64_t half = p->length / 2;
    FOR_SPANS(row, &p->rows, task * p->chunk, p->chunk, 1) {
        if (p->interleaved) FOR_VECTORS(i, n, p->length, {
            const floats x = load_data(type, p->x, row.at[X] + i, n), other = shuffled(x, lane_numbers() ^ 1);
            rotate(type, p, row.at, i, n, x, choose((lane_numbers() & 1) == 0, -other, other));
        });
        else FOR_VECTORS(i, n, half, {
            const floats a = load_data(type, p->x, row.at[X] + i, n);
            const floats b = load_data(type, p->x, row.at[X] + half + i, n);
            rotate(type, p, row.at, i, n, a, -b);
            rotate(type, p, row.at, half + i, n, b, a);
        });
    }
}

KERNEL(rotary_embedding, rotary_plan) {
    if (p->rows.types[X] == BFLOAT16) rotate_rows(BFLOAT16, p, task);
    else if (p->rows.types[X] == FLOAT16) rotate_rows(FLOAT16, p, task);
    else rotate_rows(FLOAT32, p, task);
}
