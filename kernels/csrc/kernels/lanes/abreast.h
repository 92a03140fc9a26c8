/* Works on LANES lanes abreast, wherever they lie: element i of each makes up one vector, a row.
 * A lane is the elements along one axis, and a nest steps through the other axes. */
#pragma once
#include "kernels/polling.h"
#include "nest.h"

#define GROUP_OPERANDS 3
/* Adjacent lanes are taken this many groups at a time, so that memory is read in long runs. */
#define PANEL 16
/* The rows that are loaded at a time. */
#define ROWS 16

/* Where a group's lanes start in one operand. Those from `count` on repeat the first. */
typedef struct {
    int64_t count, adjacent, at[2 * LANES];
} lane_starts;

typedef struct {
    lane_starts of[GROUP_OPERANDS];
} lane_group;

#define next_groups BY_PRECISION(next_groups, next_groups_of_doubles)
#define load_rows BY_PRECISION(load_rows, load_rows_of_doubles)
#define store_rows BY_PRECISION(store_rows, store_rows_of_doubles)

/* Takes groups from `s`, and returns how many: up to `limit` if the first operand's are adjacent. */
int next_groups(const nest *lanes, span *s, lane_group *groups, int limit);

/* Rows `first` to `first + count` of lanes whose elements are `step` apart. `type` is a 16-bit
 * float, or REAL for the bits of anything as wide as a real. */
void load_rows(floats *rows, int type, const void *base, const lane_starts *lanes, int64_t step,
               int64_t first, int64_t count);
void store_rows(const floats *rows, int type, void *base, const lane_starts *lanes, int64_t step,
                int64_t first, int64_t count);

/* Runs the statements with `known`, a constant, equal to `type`. */
#if defined(DOUBLE_PRECISION)
#define BY_TYPE(type, ...) { const int known = REAL; __VA_ARGS__; }
#else
#define BY_TYPE(type, ...)                                          \
    if (type == REAL) { const int known = REAL; __VA_ARGS__; }      \
    else if (type == FLOAT16) { const int known = FLOAT16; __VA_ARGS__; } \
    else { const int known = BFLOAT16; __VA_ARGS__; }
#endif

INLINE int64_t width_of(int type) { return type == REAL ? sizeof(real) : 2; }

INLINE void move_element(int type, void *to, int64_t place, const void *from, int64_t source) {
    memcpy((char *)to + place * width_of(type), (const char *)from + source * width_of(type), width_of(type));
}
