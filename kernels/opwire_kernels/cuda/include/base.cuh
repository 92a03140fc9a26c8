/* What every generated kernel starts with. It includes nothing, so that it compiles quickly. */

/* A type for each dtype, under its name. */
typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned int uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
struct bool8 { uint8 bits; };
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
/* Only ever moved. */
struct complex64 { float real, imag; };
struct complex128 { double real, imag; };

#define DEVICE __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)

/* An element in the type that arithmetic is done in. */
template <class T> DEVICE T widen(T x) { return x; }
DEVICE bool widen(bool8 x) { return x.bits != 0; }
DEVICE float widen(bfloat16 x) { return __uint_as_float((uint32)x.bits << 16); }
DEVICE float widen(float16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

/* Floats reach the narrow integers through int64, so that they wrap as they do on a CPU. */
template <class V> DEVICE V whole(V x) { return x; }
DEVICE int64 whole(float x) { return x < 0x1p63f ? (int64)x : (int64)(uint64)x; }
DEVICE int64 whole(double x) { return x < 0x1p63 ? (int64)x : (int64)(uint64)x; }

template <class T, class V> DEVICE void assign(T &to, V x) { to = (T)whole(x); }
template <class V> DEVICE void assign(float &to, V x) { to = x; }
template <class V> DEVICE void assign(double &to, V x) { to = x; }
template <class V> DEVICE void assign(bool8 &to, V x) { to.bits = x != 0; }
template <class V> DEVICE void assign(float16 &to, V x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"((float)x));
}
DEVICE void assign(float16 &to, double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(to.bits) : "d"(x)); }
template <class V> DEVICE void assign(bfloat16 &to, V x) {
    uint32 bits = __float_as_uint((float)x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE void assign(complex64 &to, complex64 x) { to = x; }
DEVICE void assign(complex128 &to, complex128 x) { to = x; }

/* The value that `x` would have after a trip through memory as a T. */
template <class T, class V> DEVICE auto rounded(V x) {
    T stored;
    assign(stored, x);
    return widen(stored);
}

/* An integer in a type whose arithmetic wraps. The compiler takes it that a signed one never
 * overflows, and the narrow unsigned ones are promoted to `int`. */
template <class T> DEVICE uint32 modular(T x) { return x; }
DEVICE uint64 modular(int64 x) { return x; }
DEVICE uint64 modular(uint64 x) { return x; }
DEVICE float modular(float x) { return x; }
DEVICE double modular(double x) { return x; }

/* NaN wins. */
template <class T> DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T plus(T a, T b) { return modular(a) + modular(b); }
template <class T> DEVICE T times(T a, T b) { return modular(a) * modular(b); }

/* An integer that is ordered as `x` is, with NaN after infinity and -0 before 0. */
DEVICE int32 sort_key(float x) {
    const int32 bits = __float_as_uint(x), most = ~0u >> 1;
    return x != x ? most : bits < 0 ? bits ^ most : bits;
}
DEVICE int64 sort_key(double x) {
    const int64 bits = __double_as_longlong(x), most = ~0ull >> 1;
    return x != x ? most : bits < 0 ? bits ^ most : bits;
}

template <class T> DEVICE T logistic(T x) { return 1 / (1 + exp(-x)); }
template <class T> DEVICE T softplus(T x) { return larger<T>(x, 0) + log1p(exp(-fabs(x))); }
/* x·gate, with the limit 0 at -inf in place of inf·0. */
template <class T> DEVICE T gated(T x, T gate) { return gate == 0 ? gate : x * gate; }

/* `magic` and `shift` come from `_division` in source.py. */
DEVICE int quotient(int x, int64 divisor, int64 magic, int64 shift) {
    return (__umulhi(x, (uint32)magic) + x) >> (int)shift;
}
DEVICE int64 quotient(int64 x, int64 divisor, int64 magic, int64 shift) { return x / divisor; }

/* cuda/streams.py has the errors for these. */
enum FaultKind { BAD_INDEX = 1, BAD_ID, BAD_IMAGE, BAD_PROBABILITY, BAD_UNSIGNED_INDEX };

/* `report` is the host's memory, which is written only when something is wrong. */
struct Fault {
    uint64 kind;
    int64 *report;

    __device__ void raise(FaultKind found, int64 value, int64 bound, int64 op) {
        if (atomicCAS(&kind, 0, found)) return;
        report[0] = found, report[1] = value, report[2] = bound, report[3] = op;
    }
};

/* A position that is safe to use: a negative index counts from the end, and a bad one gives 0. */
template <class T> DEVICE int64 checked(T index, int64 extent, Fault *fault, int64 op) {
    int64 position = index < (T)0 ? (int64)index + extent : (int64)index;
    if ((uint64)position < (uint64)extent) return position;
    fault->raise(index < (T)0 ? BAD_INDEX : BAD_UNSIGNED_INDEX, index, extent, op);
    return 0;
}

/* The threads of a block that share a row: those whose numbers differ only from bit `low` up to
 * bit `high`, both given as powers of two. */
struct Team {
    int low, high;

    DEVICE int size() const { return high / low; }
    DEVICE int member() const { return threadIdx.x % high / low; }
    DEVICE int number() const { return threadIdx.x % low + threadIdx.x / high * low; }

    /* Every thread of the block calls this, and each member gets the same bits. */
    template <class T, class Fold> DEVICE T fold(T value, Fold combine) const {
        for (int bit = low; bit < high && bit < 32; bit *= 2) {
            T other = __shfl_xor_sync(~0u, value, bit);
            value = threadIdx.x & bit ? combine(other, value) : combine(value, other);
        }
        if (high <= 32 || high == low) return value;
        __shared__ T parts[1024];
        __syncthreads();
        parts[threadIdx.x] = value;
        __syncthreads();
        int step = max(low, 32), first = threadIdx.x & ~(high - step);
        value = parts[first];
        for (int at = step; at < high; at += step) value = combine(value, parts[first + at]);
        return value;
    }
};
