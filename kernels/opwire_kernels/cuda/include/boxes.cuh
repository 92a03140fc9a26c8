/* The areas of boxes, as prims/boxes.py defines them. A box's numbers lie `step` apart. */

template <class T> struct Upright {
    T left, top, right, bottom;

    DEVICE Upright(const T *box, int64 step)
        : left(box[0]), top(box[step]), right(box[2 * step]), bottom(box[3 * step]) {}

    /* With corners that may have come in either order. A NaN goes last. */
    DEVICE Upright ordered() const {
        Upright box = *this;
        if (right < left || left != left) box.left = right, box.right = left;
        if (bottom < top || top != top) box.top = bottom, box.bottom = top;
        return box;
    }
    DEVICE T area(T margin) const { return (right - left + margin) * (bottom - top + margin); }
    DEVICE T shared(const Upright &b) const {
        return fmax(smaller(right, b.right) - larger(left, b.left), (T)0) *
               fmax(smaller(bottom, b.bottom) - larger(top, b.top), (T)0);
    }
};

#define RADIAN (3.141592653589793 / 180)

DEVICE double clamped(double x, double low, double high) { return fmin(fmax(x, low), high); }

/* The mean of x clamped to ±bound, as it goes evenly from `start` to `end`. */
DEVICE double mean_clamped(double start, double end, double bound) {
    double low = fmin(start, end), high = fmax(start, end);
    double first = clamped(low, -bound, bound), last = clamped(high, -bound, bound);
    double over = fmax(high, bound) - fmax(low, bound), under = fmin(high, -bound) - fmin(low, -bound);
    double length = last - first + over + under;
    return length > 0 ? ((last - first) * (last + first) / 2 + bound * (over - under)) / length : first;
}

template <class T> struct Rotated {
    double x = 0, y = 0, half_width = 0, half_height = 0, angle = 0;

    DEVICE Rotated(const T *box, int64 step) {
        for (int k = 0; k < 5; k++)
            if (!isfinite(box[k * step])) return;
        x = box[0], y = box[step], angle = fmod((double)box[4 * step], 360.0) * RADIAN;
        half_width = fmax((double)box[2 * step], 0.0) / 2;
        half_height = fmax((double)box[3 * step], 0.0) / 2;
    }

    DEVICE Rotated ordered() const { return *this; }
    DEVICE double area(double margin) const { return (2 * half_width + margin) * (2 * half_height + margin); }

    /* Clamping b's outline to this box leaves a curve round what they share, whose area is ∮ x dy. */
    __device__ double shared(const Rotated &b) const {
        double dx = b.x - x, dy = b.y - y, sine, cosine, s, c;
        double reach = half_width + half_height + b.half_width + b.half_height;
        if (fabs(dx) >= reach || fabs(dy) >= reach) return 0;
        sincos(angle, &sine, &cosine);
        sincos(b.angle - angle, &s, &c);
        double u = dx * cosine + dy * sine, v = dy * cosine - dx * sine;
        if (fabs(u) >= half_width + b.half_width * fabs(c) + b.half_height * fabs(s) ||
            fabs(v) >= half_height + b.half_width * fabs(s) + b.half_height * fabs(c) ||
            fabs(u * c + v * s) >= b.half_width + half_width * fabs(c) + half_height * fabs(s) ||
            fabs(v * c - u * s) >= b.half_height + half_width * fabs(s) + half_height * fabs(c))
            return 0;
        double total = 0, x0 = 0, y0 = 0;
        for (int corner = 0; corner <= 4; corner++) {
            double across = (corner + 1) & 2 ? b.half_width : -b.half_width;
            double down = corner & 2 ? b.half_height : -b.half_height;
            double x1 = u + (across * c - down * s), y1 = v + (across * s + down * c);
            double from = clamped(y0, -half_height, half_height), to = clamped(y1, -half_height, half_height);
            if (corner && from != to) {
                double start = x0 + clamped((from - y0) / (y1 - y0), 0, 1) * (x1 - x0);
                double end = x0 + clamped((to - y0) / (y1 - y0), 0, 1) * (x1 - x0);
                total += (to - from) * mean_clamped(start, end, half_width);
            }
            x0 = x1, y0 = y1;
        }
        return clamped(total, 0, fmin(area(0), b.area(0)));
    }
};

/* Bit k says that box `own` suppresses box 64·word + k, both counted in `order`. */
template <class Box, class T>
__device__ uint64 suppressed(const T *boxes, int64 pitch, const int64 *order, int64 count,
                             int64 own, int64 word, T threshold) {
    const Box a = Box(boxes + order[own] * pitch, 1).ordered();
    uint64 bits = 0;
    for (int64 other = max(64 * word, own + 1); other < min(64 * word + 64, count); other++) {
        const Box b = Box(boxes + order[other] * pitch, 1).ordered();
        auto both = a.shared(b), iou = both / (a.area(0) + b.area(0) - both);
        bits |= (uint64)((iou > 0 ? iou : 0) > threshold) << other % 64;
    }
    return bits;
}

/* boxes.py has the same number. */
#define MOST_WORDS 1024

/* One block walks one list's `candidates` in order, 64 at a time. Returns how many it kept. */
__device__ int64 keep_boxes(const uint64 *masks, int64 words, const int64 *order, int64 candidates,
                            int32 *kept, int64 limit) {
    __shared__ uint64 removed[MOST_WORDS], diagonal[64];
    for (int word = threadIdx.x; word < words; word += blockDim.x) removed[word] = 0;
    int64 count = 0;
    for (int64 first = 0; first < candidates && count < limit; first += 64) {
        const int size = min(candidates - first, 64ll), word = first / 64;
        __syncthreads();
        if (threadIdx.x < size) diagonal[threadIdx.x] = masks[(first + threadIdx.x) * words + word];
        __syncthreads();
        uint64 gone = removed[word], chosen = 0;
        for (int k = 0; k < size && count < limit; k++) {
            if (gone >> k & 1) continue;
            if (threadIdx.x == k) kept[count] = order[first + k];
            gone |= diagonal[k], chosen |= 1ull << k, count++;
        }
        for (int later = word + 1 + threadIdx.x; later < words; later += blockDim.x)
            for (uint64 left = chosen; left; left &= left - 1)
                removed[later] |= masks[(first + __ffsll(left) - 1) * words + later];
    }
    for (int64 slot = count + threadIdx.x; slot < limit; slot += blockDim.x) kept[slot] = 0;
    return count;
}
