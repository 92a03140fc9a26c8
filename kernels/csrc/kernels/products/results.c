#include "results.h"

/* How many 16-bit results are widened at a time. */
#define WIDENED 4096
/* Results wait for their epilogue in runs up to this long, while they fit the second-level cache. */
#define LONG_RUN 128
#define MOST_WAITING 32768

INLINE void store_runs(const int type, const result_runs to, const float *sums, int64_t sums_pitch) {
    for (int64_t r = 0, at = to.at; r < to.count; r++, at += to.pitch, sums += sums_pitch)
        FOR_VECTORS(i, n, to.length, store_data(type, to.base, at + i, load_first(sums + i, n), n));
}

void store_results(const fused_ops *epilogue, result_runs to, float *sums, int64_t sums_pitch) {
    if (epilogue) apply_ops(epilogue, sums, sums_pitch, to.at, to.count, to.pitch, to.length);
    if (to.type == FLOAT32) store_runs(FLOAT32, to, sums, sums_pitch);
    else if (to.type == FLOAT16) store_runs(FLOAT16, to, sums, sums_pitch);
    else store_runs(BFLOAT16, to, sums, sums_pitch);
}

void apply_to_results(const fused_ops *epilogue, result_runs to) {
    if (!has_ops(epilogue) || !to.count) return;
    if (to.type == FLOAT32)
        return apply_ops(epilogue, (float *)to.base + to.at, to.pitch, to.at, to.count, to.pitch, to.length);
    _Alignas(64) float wide[WIDENED];
    for (int64_t i = 0; i < to.length; i += WIDENED) {
        const int64_t length = least(WIDENED, to.length - i), pitch = ceil_div(length, LANES) * LANES;
        for (int64_t r = 0; r < to.count; r += WIDENED / pitch) {
            const result_runs part = {to.base, to.type, to.at + r * to.pitch + i, to.pitch,
                                      least(WIDENED / pitch, to.count - r), length};
            for (int64_t k = 0; k < part.count; k++)
                gather_floats(wide + k * pitch, to.base, to.type, part.at + k * to.pitch, 1, length);
            store_results(epilogue, part, wide, pitch);
        }
    }
}

void apply_later(const fused_ops *epilogue, result_runs *waiting, result_runs to) {
    if (to.pitch == to.length) to.length *= to.count, to.count = 1;
    const int continues = to.at == waiting->at + waiting->length && to.count == waiting->count &&
                          (to.count == 1 || to.pitch == waiting->pitch);
    if (continues) waiting->length += to.length;
    else apply_to_results(epilogue, *waiting), *waiting = to;
    const int is_long = waiting->length >= (waiting->count > 1 ? LONG_RUN : WIDENED);
    if (is_long || (waiting->length + to.length) * waiting->count > MOST_WAITING)
        apply_to_results(epilogue, *waiting), waiting->count = 0;
}
