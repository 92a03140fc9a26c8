/* What NVRTC gives a kernel unasked. It includes nothing, so that it compiles quickly. */

#define __global__
#define __device__ inline
#define __forceinline__
#define __launch_bounds__(threads)
/* One block runs at a time. */
#define __shared__ static

struct Dimensions { unsigned x, y; };
extern "C" Dimensions threadIdx, blockIdx, blockDim;
extern "C" void __syncthreads();

template <class To, class From> To bits_as(From x) { return __builtin_bit_cast(To, x); }
#define __int_as_float bits_as<float, int>
#define __uint_as_float bits_as<float, unsigned>
#define __float_as_uint bits_as<unsigned, float>
#define __longlong_as_double bits_as<double, long long>
#define __double_as_longlong bits_as<long long, double>
#define __ffsll __builtin_ffsll
#define isfinite __builtin_isfinite
#define isnan __builtin_isnan
#define sincos __builtin_sincos

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif

/* The instructions of PTX that the source spells out. */
inline float cvt_f32_f16(unsigned short x) { return bits_as<Half>(x); }
inline unsigned short cvt_rn_f16_f32(float x) { return bits_as<unsigned short>((Half)x); }
inline unsigned short cvt_rn_f16_f64(double x) { return bits_as<unsigned short>((Half)x); }

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned long long atomicCAS(unsigned long long *at, unsigned long long was, unsigned long long value) {
    unsigned long long old = *at;
    if (old == was) *at = value;
    return old;
}

/* Right only because every thread of a block shuffles together. */
template <class T> T __shfl_xor_sync(unsigned, T value, int bit) {
    static T offered[1024];
    offered[threadIdx.x] = value;
    __syncthreads();
    value = offered[threadIdx.x ^ bit];
    __syncthreads();
    return value;
}

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#define UNARY(name)                                           \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                      \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(log2) UNARY(log10) UNARY(sin)
UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(erf) UNARY(erfc) UNARY(ceil) UNARY(floor) UNARY(trunc)
UNARY(fabs) UNARY(rint)
BINARY(pow) BINARY(atan2) BINARY(copysign) BINARY(hypot) BINARY(fmin) BINARY(fmax) BINARY(fmod)
template <class T> T rsqrt(T x) { return 1 / sqrt((double)x); }
template <class T> T normcdf(T x) { return erfc(-0.7071067811865476 * x) / 2; }
