/* Region pooling in float32, and its transpose.
 *
 * A block is one image and a vector of channels. It is staged with a channel in each lane, so that
 * one weight serves them all. A bin's weights are a product of one list of taps for each axis.
 * With `position_sensitive`, the planes of a channel's bins count as one image of `pixels` pixels.
 *
 * `source` and `out` are contiguous. The regions of image n are order[starts[n]..starts[n + 1]].
 * Those three arrays are the caller's own and the regions listed are finite. Whatever their size,
 * taps lie inside the image, and their number is bounded by its size. */
#include "kernels/channels.h"
#include "kernels/polling.h"

PLAN(region_plan, const float *source, *regions; const int64_t *order, *starts; float *out;
     char *scratch; int64_t channels, height, width, pixels, rows, columns, samples;
     int64_t position_sensitive, most_taps, blocks, chunk, vector_bytes, thread_scratch;);

typedef struct {
    int64_t at; /* in floats of the staged image */
    float weight;
} tap;
enum { TAP_BYTES = sizeof(tap) };
EXPORT(regions, TAP_BYTES)

/* Bin i has the taps from ends[i] to ends[i + 1]. */
typedef struct {
    tap *taps;
    int64_t *ends, bins, extent, pixel_stride, bin_stride, room;
} axis;

INLINE double bounded(double x, double low, double high) { return x > low ? x < high ? x : high : low; }

/* Samples come in rising order, so a pixel that the bin already has is one of its last two. */
INLINE void add_tap(const axis *a, int64_t bin, int64_t pixel, float weight) {
    int64_t at = pixel * a->pixel_stride + bin * a->bin_stride, end = a->ends[bin + 1];
    if (weight == 0) return;
    for (int64_t k = most(end - 2, a->ends[bin]); k < end; k++)
        if (a->taps[k].at == at) {
            a->taps[k].weight += weight;
            return;
        }
    if (end < a->room) a->taps[a->ends[bin + 1]++] = (tap){at, weight};
}

static void pixel_taps(const axis *a, float start, float size) {
    float step = size / a->bins;
    for (int64_t bin = 0; bin < a->bins; bin++) {
        int64_t first = bounded(floorf(start + bin * step), 0, a->extent);
        int64_t end = bounded(ceilf(start + (bin + 1) * step), 0, a->extent);
        a->ends[bin + 1] = a->ends[bin];
        for (int64_t pixel = first; pixel < end; pixel++) add_tap(a, bin, pixel, 1.0f / (end - first));
    }
}

static void bilinear_taps(const axis *a, float start, float size, int64_t samples) {
    double step = (double)size / a->bins, count = samples ? samples : ceilf(size / a->bins);
    double gap = step / count;
    /* However large the bin, adaptive samples are over half a pixel apart, so few fall inside. */
    int64_t tries = samples ? samples : bounded(count, 0, 2 * a->extent + 6);
    float share = 1 / count;
    for (int64_t bin = 0; bin < a->bins; bin++) {
        double low = start + bin * step;
        double skipped = samples || low >= -1 ? 0 : fmax(floor((-1 - low) / gap - 0.5), 0);
        a->ends[bin + 1] = a->ends[bin];
        for (int64_t k = 0; k < tries && skipped + k < count; k++) {
            double point = low + ((step < 0 ? tries - 1 - k : skipped + k) + 0.5) * gap;
            if (!(point >= -1 && point <= a->extent)) continue;
            point = bounded(point, 0, a->extent - 1);
            int64_t pixel = point;
            add_tap(a, bin, pixel, (float)(pixel + 1 - point) * share);
            add_tap(a, bin, pixel + 1, (float)(point - pixel) * share);
        }
    }
}

INLINE void pool_bins(const axis *down, const axis *across, const float *image, float *bins) {
    for (int64_t i = 0; i < down->bins; i++)
        for (int64_t j = 0; j < across->bins; j++, bins += LANES) {
            const tap *first = across->taps + across->ends[j], *end = across->taps + across->ends[j + 1];
            const tap *y = down->taps + down->ends[i], *last = down->taps + down->ends[i + 1];
            floats sum = splat(0);
            /* Two rows at a time, since bilinear taps mostly come in pairs. */
            for (; last - y >= 2; y += 2) {
                floats upper = splat(0), lower = splat(0);
                for (const tap *x = first; x < end; x++) {
                    upper = multiply_add(splat(x->weight), load(image + y[0].at + x->at), upper);
                    lower = multiply_add(splat(x->weight), load(image + y[1].at + x->at), lower);
                }
                sum += multiply_add(splat(y[0].weight), upper, y[1].weight * lower);
            }
            for (const tap *x = first; y < last && x < end; x++)
                sum = multiply_add(splat(y->weight * x->weight), load(image + y->at + x->at), sum);
            store(bins, sum);
        }
}

INLINE void spread_bins(const axis *down, const axis *across, float *image, const float *bins) {
    for (int64_t i = 0; i < down->bins; i++)
        for (int64_t j = 0; j < across->bins; j++, bins += LANES)
            for (int64_t y = down->ends[i]; y < down->ends[i + 1]; y++) {
                floats row = load(bins) * down->taps[y].weight;
                for (int64_t x = across->ends[j]; x < across->ends[j + 1]; x++) {
                    float *pixel = image + down->taps[y].at + across->taps[x].at;
                    store(pixel, multiply_add(splat(across->taps[x].weight), row, load(pixel)));
                }
            }
}

/* Stages the band of rows that an image's regions can reach. */
static void stage_band(const region_plan *p, int64_t n, const float *planes, int64_t channels,
                       float *image) {
    double top = INFINITY, bottom = -INFINITY;
    for (int64_t k = p->starts[n]; k < p->starts[n + 1]; k++) {
        const float *region = p->regions + 5 * p->order[k];
        double from = region[2], to = from + region[4], slack = 2 + 1e-6 * fabs(region[4]);
        top = bounded((from < to ? from : to) - slack, -INFINITY, top);
        bottom = bounded((from < to ? to : from) + slack, bottom, INFINITY);
    }
    int64_t first = (int64_t)bounded(top, 0, p->height - 1) * p->width;
    int64_t end = (int64_t)bounded(bottom + 1, 1, p->height) * p->width;
    if (p->position_sensitive) first = 0, end = p->pixels;
    planes_to_pixels(image + first * LANES, planes + first, p->pixels, channels, end - first);
}

INLINE void run_block(const region_plan *p, int64_t block, int thread, const int spreads) {
    const int64_t per_image = ceil_div(p->channels, LANES), bin_count = p->rows * p->columns;
    const int64_t n = block / per_image, channel = block % per_image * LANES;
    const int64_t channels = least(LANES, p->channels - channel);
    const int64_t planes = (n * p->channels + channel) * p->pixels;
    const int64_t plane = p->position_sensitive ? p->height * p->width * LANES : 0;
    char *scratch = p->scratch + thread * p->thread_scratch;
    float *image = (float *)scratch, *bins = image + p->pixels * LANES;
    tap *taps = (tap *)(scratch + p->vector_bytes);
    int64_t *ends = (int64_t *)(taps + 2 * p->most_taps);
    const axis down = {taps, ends, p->rows, p->height, p->width * LANES, plane * p->columns, p->most_taps};
    const axis across = {taps + p->most_taps, ends + p->rows + 1, p->columns, p->width, LANES, plane, p->most_taps};
    down.ends[0] = across.ends[0] = 0;

    if (spreads) memset(image, 0, sizeof(floats) * p->pixels);
    else if (p->starts[n] < p->starts[n + 1]) stage_band(p, n, p->source + planes, channels, image);
    for (int64_t k = p->starts[n]; k < p->starts[n + 1]; k++) {
        if (pool_cancelled()) return;
        const float *region = p->regions + 5 * p->order[k];
        int64_t pooled = (p->order[k] * p->channels + channel) * bin_count;
        /* Regions are visited out of order, so the CPU cannot foresee these lines. */
        for (int64_t i = 0; !spreads && i < least(channels * bin_count, 4096); i += 16)
            __builtin_prefetch(p->out + pooled + i, 1);
        if (p->position_sensitive) {
            pixel_taps(&down, region[2], region[4]);
            pixel_taps(&across, region[1], region[3]);
        } else {
            bilinear_taps(&down, region[2], region[4], p->samples);
            bilinear_taps(&across, region[1], region[3], p->samples);
        }
        if (spreads) {
            planes_to_pixels(bins, p->source + pooled, bin_count, channels, bin_count);
            spread_bins(&down, &across, image, bins);
        } else {
            pool_bins(&down, &across, image, bins);
            pixels_to_planes(p->out + pooled, bins, bin_count, channels, bin_count);
        }
    }
    if (spreads) pixels_to_planes(p->out + planes, image, p->pixels, channels, p->pixels);
}

KERNEL(roi_pool, region_plan) {
    FOR_SHARE(block, p->chunk, p->blocks) run_block(p, block, thread, 0);
}

KERNEL(roi_spread, region_plan) {
    FOR_SHARE(block, p->chunk, p->blocks) run_block(p, block, thread, 1);
}
