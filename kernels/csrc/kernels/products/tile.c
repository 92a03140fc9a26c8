#include "tile.h"

term_place terms_in_order[MOST_TERMS];
const float zero_row[PANEL];

__attribute__((constructor)) static void order_terms(void) {
    for (int k = 0; k < MOST_TERMS; k++) terms_in_order[k] = (term_place){k, k * PANEL};
}

typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

/* Words are moved as bits, since those of integers may look like signalling NaNs. */
INLINE floats spread(const float *scalar, const int arithmetic) {
    uint64_t wide;
    uint32_t word;
    if (arithmetic == LONGS) return memcpy(&wide, scalar, sizeof wide), (floats)(wide + (longs){0});
    if (arithmetic >= SHORTS) return memcpy(&word, scalar, sizeof word), (floats)(word + (words){0});
    return splat(*scalar);
}

INLINE floats add_product(floats scalar, floats vector, floats sum, const int arithmetic) {
#if defined(__AVX512F__)
    if (arithmetic == PAIRS) return add_pair_products(scalar, vector, sum);
    if (arithmetic == QUADS) return add_quad_products(vector, scalar, sum);
#endif
#if defined(__AVX2__)
    if (arithmetic == SHORTS) {
        /* Else the compiler makes all the products first, and runs out of registers. */
        floats term;
        __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(term) : "v"(scalar), "v"(vector));
        __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
        return sum;
    }
#endif
    if (arithmetic == LONGS) {
        floats term = (floats)((longs)scalar * (longs)vector);
#if defined(__AVX512F__)
        /* Else the compiler makes all the products first, and runs out of registers. */
        __asm__ volatile("vpaddq %1, %0, %0" : "+v"(sum) : "v"(term));
        return sum;
#endif
        return (floats)((longs)term + (longs)sum);
    }
    sum = multiply_add(scalar, vector, sum);
#if defined(__AVX512F__)
    /* Else the compiler puts off the first half's products, and runs out of registers. */
    if (arithmetic == SPLIT) __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}

INLINE floats add_sums(floats a, floats b, const int arithmetic) {
    if (arithmetic == LONGS) return (floats)((longs)a + (longs)b);
    if (arithmetic == BYTES) a = (floats)__builtin_convertvector(a, ints);
    const int is_whole = arithmetic == BYTES || arithmetic == SHORTS || arithmetic == QUADS;
    return is_whole ? (floats)((words)a + (words)b) : a + b;
}

INLINE floats half_of(words pairs, const int half) {
    if (!half) return (floats)(pairs << 16);
#if defined(__AVX2__) && REGISTERS == 16
    /* No register is left for the mask. */
    static const words upper = {~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu, ~0xffffu};
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(upper));
    return (floats)pairs;
#endif
    return (floats)(pairs & 0xffff0000);
}

INLINE void tile(const product *t, const int rows, const int vectors, const int arithmetic) {
    floats sums[TILE_ROWS][PANEL_VECTORS];
    const float *lines[TILE_ROWS], *panel = t->vectors;
    UNROLL for (int r = 0; r < rows; r++) {
        lines[r] = t->scalars + (t->row_at ? t->row_at[r] : r * t->row_pitch);
        /* Else the compiler adds the base to each offset inside the loop. */
        __asm__("" : "+r"(lines[r]));
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    }
    const char *ahead = t->ahead;
    const int lines_ahead = rows < 4 ? vectors : 1;
    const term_place *place = t->places, *end = place + t->terms;
    do {
        floats factors[PANEL_VECTORS];
        const float *term = panel + place->vector;
        const int64_t at = place->scalar;
        UNROLL for (int v = 0; v < lines_ahead; v++) __builtin_prefetch(ahead + 64 * v, 0, 2);
        ahead += t->ahead_step;
        /* For later tiles, where rows are neighbouring pixels. Narrow tiles have no load to spare. */
        if (rows > 3 && vectors == 4 && arithmetic != LANEWISE)
            __builtin_prefetch(lines[rows - 1] + at + 32, 0, 2);
        UNROLL for (int half = 0; half <= (arithmetic == SPLIT); half++) {
            /* Else the compiler keeps the words for the second half, and runs out of registers. */
            if (half) __asm__ volatile("" : "+r"(term));
            UNROLL for (int v = 0; v < vectors; v++) {
                factors[v] = load(term + v * LANES);
                if (arithmetic == SPLIT) factors[v] = half_of((words)factors[v], half);
            }
            UNROLL for (int r = 0; r < rows; r++) {
                floats scalar = spread(lines[r] + at + half, arithmetic);
                UNROLL for (int v = 0; v < vectors; v++) {
                    if (arithmetic == LANEWISE) scalar = load(lines[r] + at + v * LANES);
                    sums[r][v] = add_product(scalar, factors[v], sums[r][v], arithmetic);
                }
            }
        }
    } while (++place < end);
    /* SHORTS leave no register free. Unless their sums go to memory here, GCC spills them in the loop. */
    floats spilled[TILE_ROWS][PANEL_VECTORS];
    if (arithmetic == SHORTS) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) spilled[r][v] = sums[r][v];
        __asm__("" : "+m"(spilled));
    }
    const float *addend = t->addend;
    float *out = t->out;
    const int64_t addend_pitch = t->addend_pitch, out_pitch = t->out_pitch;
    const int64_t last = t->columns - (vectors - 1) * LANES;
    UNROLL for (int r = 0; r < rows; r++, addend += addend_pitch, out += out_pitch)
        UNROLL for (int v = 0; v < vectors; v++) {
            int64_t n = v + 1 < vectors ? LANES : last;
            const floats sum = arithmetic == SHORTS ? spilled[r][v] : sums[r][v];
            store_first(out + v * LANES, add_sums(sum, load_first(addend + v * LANES, n), arithmetic), n);
        }
}

/* A function for each shape, so that each has all the registers to itself. */
#if PANEL_VECTORS == 4
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#else
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__)
#endif
#define EACH_SHAPE(X, kind) \
    EACH_WIDTH(X, 1, kind) EACH_WIDTH(X, 2, kind) EACH_WIDTH(X, 3, kind) \
    EACH_WIDTH(X, 4, kind) EACH_WIDTH(X, 5, kind) EACH_WIDTH(X, 6, kind)
#define EACH_PORTABLE(X) \
    EACH_SHAPE(X, FLOATS) EACH_SHAPE(X, LANEWISE) EACH_SHAPE(X, BYTES) EACH_SHAPE(X, LONGS) \
    EACH_SHAPE(X, SPLIT)
#if defined(__AVX512F__)
#define EACH_TILE(X) EACH_PORTABLE(X) EACH_SHAPE(X, SHORTS) EACH_SHAPE(X, PAIRS) EACH_SHAPE(X, QUADS)
#elif defined(__AVX2__)
#define EACH_TILE(X) EACH_PORTABLE(X) EACH_SHAPE(X, SHORTS)
#else
#define EACH_TILE EACH_PORTABLE
#endif
#define DEFINE(vectors, rows, kind) \
    static void tile_##kind##_##rows##_##vectors(const product *t) { tile(t, rows, vectors, kind); }
#define LIST(vectors, rows, kind) [kind][rows - 1][vectors - 1] = tile_##kind##_##rows##_##vectors,

EACH_TILE(DEFINE)
static void (*const tiles[][TILE_ROWS][PANEL_VECTORS])(const product *) = {EACH_TILE(LIST)};
/* Whether this instruction set has tiles for those kinds. The CPU may still lack the instruction. */
#define HAS_TILES(kind) (sizeof tiles / sizeof *tiles > kind)
enum { HAS_SHORTS = HAS_TILES(SHORTS), HAS_PAIRS = HAS_TILES(PAIRS), HAS_QUADS = HAS_TILES(QUADS) };
EXPORT(tile, TILE_ROWS, PANEL, MOST_TERMS, FLOATS, LANEWISE, BYTES, LONGS, SPLIT, SHORTS, PAIRS, QUADS,
       HAS_SHORTS, HAS_PAIRS, HAS_QUADS)

void multiply_tile(product *t, int64_t rows) {
    tiles[t->arithmetic][rows - 1][(uint64_t)(t->columns - 1) / LANES](t);
    if (t->row_at) t->row_at += rows;
    else t->scalars += rows * t->row_pitch;
    t->addend += rows * t->addend_pitch;
    t->out += rows * t->out_pitch;
    t->ahead += t->terms * t->ahead_step;
}

void multiply_by_panel(product t, int64_t rows, int followed) {
    for (int64_t left = t.terms; left > 0; left -= MOST_TERMS) {
        product part = t;
        part.places = terms_in_order, part.terms = least(left, MOST_TERMS);
        part.ahead = (const char *)part.vectors;
        if (followed) fetch_next_panel(&part, PANEL, rows);
        FOR_TILES(height, rows) multiply_tile(&part, height);
        t.scalars += MOST_TERMS, t.vectors += MOST_TERMS * PANEL;
        t.addend = t.out, t.addend_pitch = t.out_pitch;
    }
}
