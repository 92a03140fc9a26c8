#include "fused_ops.h"

#include "kernels/patterns.h"
#include "op.h"

#define MOST_REGISTERS 64
#define REGISTER_BYTES 49152
#define TILE (-1)
/* The type of adjacent 16-bit floats that a CHEAP_OP converts for itself. */
#define AS_STORED (-1)
EXPORT(fused_ops, MOST_REGISTERS, REGISTER_BYTES, TILE, AS_STORED, OP_OPERANDS, FUSED_ARRAYS)

/* If the operand has a pattern along the innermost loop, that is `pattern` words into the table. */
typedef struct {
    int64_t type, pattern, strides[NEST_RANK];
} fused_operand;

/* Fills a register from others. With no function, it loads the operand sources[0], or the TILE. */
typedef struct {
    op_function function;
    int64_t target, count, sources[OP_OPERANDS];
    double parameter;
    borrowed_loop borrowed;
} fused_step;

/* Rows along the innermost loop, each `leap` turns of loop `down` after the last. */
typedef struct {
    int64_t index[NEST_RANK], down, leap, rows, length;
    /* Where the values go, or NULL for the fused kernel's last array. */
    real *tile;
    int64_t tile_pitch;
    int past_cache;
} rectangle;

typedef struct {
    int64_t type, at, stride, pitch, pattern;
} position;

INLINE position position_in(const fused_table *t, int64_t operand, const rectangle *r) {
    const fused_operand *x = (const fused_operand *)t->operands_then_steps + operand;
    int64_t at = r->index[0] * x->strides[0];
    for (int loop = 1; loop < t->rank; loop++) at += r->index[loop] * x->strides[loop];
    return (position){x->type, at, x->strides[0], r->leap * x->strides[r->down], x->pattern};
}

INLINE int64_t whole_vectors(int64_t length) { return (length + LANES - 1) & -LANES; }

static void gather_transposed(real *to, const real *from, int64_t stride, const rectangle *r) {
    int64_t pitch = whole_vectors(r->length);
    for (int64_t i = 0; i < r->length; i += LANES)
        for (int64_t row = 0; row < r->rows; row += LANES)
            transpose_block(to + row * pitch + i, pitch, LANES, from + i * stride + row, stride,
                            least(LANES, r->length - i), least(LANES, r->rows - row));
}

static value gathered(const pattern *way, const void *base, position x, const rectangle *r, real *buffer) {
    BUFFER(stored);
    const int64_t pitch = whole_vectors(r->length);
    for (int64_t row = 0; row < (x.pitch ? r->rows : 1); row++) {
        const int converts = x.type != REAL && x.type != AS_STORED;
        void *to = converts ? (char *)stored : (char *)buffer + row * pitch * way->itemsize;
        gather_pattern(to, base, x.at + row * x.pitch, way, r->index[0], r->length);
        if (converts) gather_floats(buffer + row * pitch, stored, x.type, 0, 1, r->length);
    }
    return (value){buffer, x.pitch ? pitch : 0, -1};
}

/* An operand's block: where it lies if its rows are reals side by side, else in `buffer`. */
INLINE value loaded(const fused_ops *f, int64_t operand, const rectangle *r, real *buffer) {
    position x = position_in(f->table, operand, r);
    const real *base = f->arrays[operand];
    int64_t rows = x.pitch ? r->rows : 1, ahead = f->table->prefetch;
    if (x.pattern) return gathered((const void *)((const int64_t *)f->table + x.pattern), base, x, r, buffer);
    if (x.type == REAL && x.stride == 1) {
        if (ahead && r->rows == 1)
            for (int64_t i = 0; i < r->length; i += 64 / sizeof(real))
                __builtin_prefetch(base + x.at + ahead + i);
        return (value){base + x.at, x.pitch, -1};
    }
    if (x.type == AS_STORED) return (value){(const void *)((const uint16_t *)base + x.at), x.pitch, -1};
    int64_t length = x.stride ? r->length : LANES, pitch = whole_vectors(length);
    if (x.type == REAL && !x.stride)
        for (int64_t row = 0; row < rows; row++)
            store(buffer + row * LANES, splat(base[x.at + row * x.pitch]));
    else if (x.type == REAL && x.pitch == 1 && rows >= LANES / 4)
        gather_transposed(buffer, base + x.at, x.stride, r);
    else
        for (int64_t row = 0; row < rows; row++)
            gather_floats(buffer + row * pitch, base, x.type, x.at + row * x.pitch, x.stride, length);
    return (value){buffer, x.pitch ? pitch : 0, x.stride ? -1 : 0};
}

/* The last step, which has a function, writes the whole block. */
INLINE void finish(const fused_ops *f, const rectangle *r, const fused_step *step, op_call *call) {
    int64_t last = f->table->operand_count - 1;
    call->rows = r->rows, call->length = r->length, call->has_room = 0;
    if (r->tile) {
        call->to = r->tile, call->pitch = r->tile_pitch;
        return step->function(call);
    }
    position out = position_in(f->table, last, r);
    if (out.type == REAL && out.stride == 1) {
        call->to = (real *)f->arrays[last] + out.at, call->pitch = out.pitch;
        call->past_cache = r->past_cache;
        return step->function(call);
    }
    if (out.type == AS_STORED) {
        call->to = (void *)((uint16_t *)f->arrays[last] + out.at), call->pitch = out.pitch;
        return step->function(call);
    }
    call->pitch = whole_vectors(r->length);
    step->function(call);
    for (int64_t row = 0; row < r->rows; row++)
        scatter_floats(call->to + row * call->pitch, f->arrays[last], out.type,
                       out.at + row * out.pitch, out.stride, r->length);
}

static void run_block(const fused_ops *f, const rectangle *r) {
    _Alignas(64) real memory[REGISTER_BYTES / sizeof(real)];
    value registers[MOST_REGISTERS];
    const fused_table *t = f->table;
    const fused_step *step = (const void *)((const fused_operand *)t->operands_then_steps +
                                              t->operand_count);
    op_call call = {.has_room = 1};
    for (const fused_step *last = step + t->step_count - 1;; step++) {
        /* The gap keeps registers from sharing the cache's sets. */
        call.to = memory + step->target * (t->block + 16);
        if (!step->function) {
            registers[step->target] = step->sources[0] == TILE
                                          ? (value){r->tile, r->tile_pitch, -1}
                                          : loaded(f, step->sources[0], r, call.to);
            continue;
        }
        int64_t along = 0, down = 0;
        for (int k = 0; k < OP_OPERANDS; k++) {
            /* Spare operands repeat the first, since only the optimiser keeps an op from reading them. */
            const value *x = &registers[step->sources[k < step->count ? k : 0]];
            /* Field by field, since a wide load of narrow stores would stall. */
            call.operands[k].floats = x->floats;
            down |= call.operands[k].pitch = x->pitch;
            along |= call.operands[k].mask = x->mask;
        }
        call.parameter = (real)step->parameter, call.borrowed = &step->borrowed;
        if (step == last) return finish(f, r, step, &call);
        /* An op of broadcast operands is worked out only where they differ. */
        call.length = along ? r->length : LANES;
        call.rows = down ? r->rows : 1;
        call.pitch = down ? whole_vectors(call.length) : 0;
        registers[step->target] = (value){call.to, call.pitch, along};
        step->function(&call);
    }
}

/* Cuts a rectangle, which is used up, into blocks. */
static void run_rectangle(const fused_ops *f, rectangle *r) {
    const int64_t rows = r->rows, length = r->length, width = least(length, f->table->width);
    const int64_t height = rows == 1 ? 1 : f->table->block / whole_vectors(width);
    real *const tile = r->tile;
    for (int64_t row = 0; row < rows; row += height) {
        r->rows = least(height, rows - row);
        for (int64_t i = 0; i < length; i += width) {
            r->length = least(width, length - i);
            if (tile) r->tile = tile + row * r->tile_pitch + i;
            run_block(f, r);
            r->index[0] += r->length;
        }
        r->index[0] -= length;
        r->index[r->down] += r->rows * r->leap;
    }
}

INLINE void locate(const fused_table *t, int64_t at, rectangle *r) {
    int loop = 0;
    for (; loop < t->rank - 1; at /= t->extents[loop++]) r->index[loop] = at % t->extents[loop];
    r->index[loop] = at;
}

static void run_range(const fused_ops *f, real *tile, int64_t first, int64_t count, int past_cache) {
    const fused_table *t = f->table;
    const int64_t extent = t->extents[0];
    for (int64_t done = 0; done < count;) {
        rectangle r = {.rows = 1, .tile = tile ? tile + done : NULL, .past_cache = past_cache};
        locate(t, first + done, &r);
        r.length = least(count - done, extent - r.index[0]);
        if (r.length == extent && t->rank > 1) {
            r.rows = least((count - done) / extent, t->extents[1] - r.index[1]);
            r.down = r.leap = 1, r.tile_pitch = extent;
        }
        done += r.rows * r.length;
        run_rectangle(f, &r);
    }
}

void apply_ops(const fused_ops *f, real *tile, int64_t tile_pitch, int64_t first, int64_t rows,
                   int64_t row_pitch, int64_t length) {
    const fused_table *t = f->table;
    if (!has_ops(f) || rows < 1 || length < 1) return;
    if (rows == 1 || (row_pitch == length && tile_pitch == length))
        return run_range(f, tile, first, rows * length, 0);
    /* The outermost loop of which the pitch is a whole number of turns. */
    int64_t down = 0, leap = row_pitch;
    while (down < t->rank - 1 && leap % t->extents[down] == 0) leap /= t->extents[down++];
    for (int64_t row = 0; row < rows;) {
        rectangle r = {.down = down, .leap = leap, .length = length, .tile_pitch = tile_pitch};
        r.tile = tile + row * tile_pitch;
        locate(t, first + row * row_pitch, &r);
        if (r.index[0] + length > t->extents[0] || leap < 1) {
            run_range(f, r.tile, first + row++ * row_pitch, length, 0);
            continue;
        }
        int64_t room = t->extents[down] - r.index[down] - (down ? 1 : length);
        row += r.rows = least(rows - row, room / leap + 1);
        run_rectangle(f, &r);
    }
}

void store_ops(const fused_ops *f, int64_t first, int64_t count) {
    int64_t last = f->table->operand_count - 1;
    int past_cache = (int)f->table->past_cache;
    /* In place, the result's lines are in the cache already. */
    for (int64_t k = 0; past_cache && k < last; k++) past_cache = f->arrays[k] != f->arrays[last];
    run_range(f, NULL, first, count, past_cache);
    if (past_cache) finish_stores();
}
