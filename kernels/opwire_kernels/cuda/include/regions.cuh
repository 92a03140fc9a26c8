/* Region pooling, as prims/regions.py defines it. */

/* The pixels that a bin touches along one axis. */
template <class T> struct Pixels {
    int64 first, end;

    DEVICE Pixels(T start, T size, int64 bins, int64 bin, int64 extent) {
        T step = size / bins;
        /* Bounded in double, since a float may round the extent up. */
        first = fmin(fmax((double)floor(start + bin * step), 0.0), (double)extent);
        end = fmin(fmax((double)ceil(start + (bin + 1) * step), 0.0), (double)extent);
    }
};

template <class T> DEVICE bool touches_a_pixel(T start, T size, int64 bins, int64 extent) {
    for (int64 bin = 0; bin < bins; bin++) {
        Pixels<T> pixels(start, size, bins, bin, extent);
        if (pixels.first < pixels.end) return true;
    }
    return false;
}

/* The points at which a bin is read along one axis. */
template <class T> struct Points {
    double low, gap, count, skipped = 0;
    int64 extent, tried;

    DEVICE Points(T start, T size, int64 bins, int64 bin, int64 extent, int64 samples) : extent(extent) {
        double step = (double)size / bins;
        low = start + bin * step, count = samples ? (double)samples : (double)ceil(size / bins);
        gap = step / count;
        /* However large the bin, its own samples are over half a pixel apart, so few fall inside. */
        if (!samples) skipped = fmax(floor((-1 - low) / gap - 0.5), 0.0);
        tried = samples ? samples : (int64)fmax(fmin(count - skipped, 2.0 * extent + 6), 0.0);
    }

    /* Whether point k counts. If so, it lies `fraction` of the way from `pixel` to the next. */
    DEVICE bool find(int64 k, int64 &pixel, T &fraction) const {
        double point = low + (skipped + k + 0.5) * gap;
        if (!(point >= -1 && point <= extent)) return false;
        point = fmin(fmax(point, 0.0), extent - 1.0);
        pixel = point, fraction = point - pixel;
        return true;
    }
};

template <class T> struct Region {
    T image, left, top, width, height;

    DEVICE Region(const T *numbers, int64 step)
        : image(numbers[0]), left(numbers[step]), top(numbers[2 * step]), width(numbers[3 * step]),
          height(numbers[4 * step]) {}

    DEVICE bool is_finite() const { return isfinite(left) && isfinite(top) && isfinite(width) && isfinite(height); }
    DEVICE bool is_among(int64 batch) const { return image >= 0 && (double)image < batch; }
};

/* One channel of one image. */
template <class T, class Element> struct Plane {
    const Element *pixels;
    int64 down, across;

    DEVICE T at(int64 row, int64 column) const { return widen(pixels[row * down + column * across]); }
    /* A pixel that has no weight is not read, since it may be NaN or lie outside. */
    DEVICE T along(int64 row, int64 column, T fraction) const {
        return fraction == 0 ? at(row, column) : (1 - fraction) * at(row, column) + fraction * at(row, column + 1);
    }

    __device__ T mean(const Pixels<T> &rows, const Pixels<T> &columns) const {
        if (rows.first >= rows.end || columns.first >= columns.end) return 0;
        T total = 0;
        for (int64 row = rows.first; row < rows.end; row++) {
            T line = 0;
            for (int64 column = columns.first; column < columns.end; column++) line += at(row, column);
            total += line;
        }
        return total / ((rows.end - rows.first) * (columns.end - columns.first));
    }

    __device__ T mean(const Points<T> &rows, const Points<T> &columns) const {
        if (!rows.tried || !columns.tried) return 0;
        T total = 0, below, beyond;
        for (int64 i = 0, row, column; i < rows.tried; i++) {
            T line = 0;
            if (rows.find(i, row, below))
                for (int64 j = 0; j < columns.tried; j++)
                    if (columns.find(j, column, beyond)) {
                        T upper = along(row, column, beyond);
                        line += below == 0 ? upper : (1 - below) * upper + below * along(row + 1, column, beyond);
                    }
            total += line;
        }
        return total / rows.count / columns.count;
    }
};

template <class T, class Element>
DEVICE Plane<T, Element> plane_of(const Element *pixels, int64 down, int64 across) {
    return {pixels, down, across};
}
