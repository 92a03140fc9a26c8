/* How a kernel is declared.
 *
 * Python plans each call: it fills in the kernel's plan struct by field name and chooses how many
 * tasks there are. The kernel does one task. Tasks run in any order on any thread, never allocate,
 * and share no output, so results do not depend on the load.
 *
 * A plan's leading pointers are the call's arrays: inputs, outputs, then scratch. Its other fields
 * are int64_t, double, nest, or pointers to tables. `thread` picks a thread's part of the scratch.
 * No operand is empty, no output overlaps an input, and strides count elements. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MAX_PLAN_BYTES 2048

/* A file that CMakeLists.txt lists IN_BOTH_PRECISIONS is written over `real`, and compiled twice.
 * The second time, the names of its kernels and ops end in "_float64". */
#if defined(DOUBLE_PRECISION)
#define BY_PRECISION(for_float, for_double) for_double
#else
#define BY_PRECISION(for_float, for_double) for_float
#endif
typedef BY_PRECISION(float, double) real;
#define REGISTERED(name) #name BY_PRECISION("", "_float64")
/* The C library's function for reals. */
#define LIBRARY(name) BY_PRECISION(name##f, name)

/* The inner loop of one of NumPy's or SciPy's ufuncs. */
typedef void (*inner_loop)(char **operands, const intptr_t *count, const intptr_t *steps, void *data);

typedef void (*task_function)(const void *plan, int64_t task, int thread);

typedef struct kernel {
    const char *name, *fields;
    size_t plan_bytes;
    task_function run;
    struct kernel *next;
} kernel;

extern kernel *all_kernels;

#define PLAN(type, ...)                                                 \
    typedef struct { __VA_ARGS__ } type;                                \
    _Static_assert(sizeof(type) <= MAX_PLAN_BYTES, #type " too large"); \
    static const char type##_fields[] = #__VA_ARGS__

/* Followed by the body, which sees `p`, `task` and `thread`. */
#define KERNEL(name, type)                                                              \
    static inline void name##_body(const type *p, int64_t task, int thread);            \
    static void name##_task(const void *p, int64_t task, int thread) {                  \
        name##_body(p, task, thread);                                                   \
    }                                                                                   \
    __attribute__((constructor)) static void name##_register(void) {                    \
        static kernel entry = {REGISTERED(name), type##_fields, sizeof(type), name##_task}; \
        entry.next = all_kernels;                                                       \
        all_kernels = &entry;                                                           \
    }                                                                                   \
    static inline void name##_body(const type *p, int64_t task, int thread)

typedef struct constants {
    const char *group, *names;
    const int64_t *values;
    size_t count;
    struct constants *next;
} constants;

extern constants *all_constants;

/* Gives Python the named integers, as `native.Constants("group")`, with their float32 values. */
#if defined(DOUBLE_PRECISION)
#define EXPORT(group, ...)
#else
#define EXPORT(group, ...)                                                                \
    __attribute__((constructor)) static void group##_export(void) {                       \
        static const int64_t values[] = {__VA_ARGS__};                                    \
        static constants entry = {#group, #__VA_ARGS__, values, sizeof values / 8};       \
        entry.next = all_constants;                                                       \
        all_constants = &entry;                                                           \
    }
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Starts to fetch the cache line that is `bytes` on from `base`, which need not be valid memory. */
INLINE void prefetch(const void *base, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)base + bytes));
}

/* Over this task's share of `total` items, `each` to a task. */
#define FOR_SHARE(item, each, total) \
    for (int64_t item = task * (each), end_ = least(item + (each), total); item < end_; item++)
