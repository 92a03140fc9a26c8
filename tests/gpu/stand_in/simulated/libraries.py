"""cuBLAS's product, and a cuDNN that supports nothing, behind real C symbols."""

import ctypes
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from simulated.kernels import built
from simulated.memory import device
from simulated.streams import by_pointer

# cudaDataType.
_DTYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}
_HANDLES = """
extern "C" {{
static long streams[4096], count;
int {0}Create{1}(long **handle) {{ *handle = &streams[count++]; return 0; }}
int {0}SetStream{1}(long *handle, long stream) {{ *handle = stream; return 0; }}
"""
_CUBLAS = """
void (*gemm)(const long *);
int cublasSetMathMode() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasGemmStridedBatchedEx(
    long *handle, int flip_a, int flip_b, int m, int n, int k, long alpha,
    long a, int a_type, int lda, long a_step, long b, int b_type, int ldb, long b_step, long beta,
    long c, int c_type, int ldc, long c_step, int batch, int, int) {
    if (lda < (flip_a ? k : m) || ldb < (flip_b ? n : k) || ldc < m) return 7;
    const long all[] = {*handle, m, n, k, batch, alpha, beta, a, a_type, lda, a_step, flip_a,
                        b, b_type, ldb, b_step, flip_b, c, c_type, ldc, c_step, 0};
    gemm(all);
    return 0;
}
"""
_CUDNN = [
    *(
        f"{x}{y}Descriptor"
        for x in ("Create", "Destroy")
        for y in ("Tensor", "Filter", "Convolution")
    ),
    *(f"Set{kind}NdDescriptor" for kind in ("Tensor", "Filter", "Convolution")),
    *("SetConvolutionGroupCount", "SetConvolutionMathType"),
    *(
        name.format(direction)
        for name in (
            "GetConvolution{}Algorithm_v7",
            "GetConvolution{}WorkspaceSize",
            "Convolution{}",
        )
        for direction in ("Forward", "BackwardData", "BackwardFilter")
    ),
]
_NOT_SUPPORTED = 3000


def _matrices(shape, address, kind, leading, step, is_flipped):
    dtype = np.dtype(_DTYPES[kind])
    strides = (step, leading, 1) if is_flipped else (step, 1, leading)
    strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, device.bytes, address - device.base, strides)


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_long))
def _gemm(numbers):
    stream, m, n, k, batch, *factors = numbers[:7]
    a, b, c = (
        _matrices((batch, *shape), *numbers[at : at + 5])
        for shape, at in (((m, k), 7), ((k, n), 12), ((m, n), 17))
    )
    wide = c.dtype if c.itemsize >= 4 else np.dtype(np.float32)
    alpha, beta = (np.frombuffer(ctypes.string_at(x, wide.itemsize), wide)[0] for x in factors)

    @np.errstate(all="ignore")
    def work():
        sums = a.astype(wide) @ b.astype(wide)
        sums = sums if alpha == 1 else alpha * sums
        c[...] = sums + beta * c.astype(wide) if beta else sums

    by_pointer[stream].add(work)


@cache
def load_nvidia_dynamic_lib(name):
    if name == "cublas":
        path = built(_HANDLES.format(name, "_v2") + _CUBLAS + "}")
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "gemm")
        slot.value = ctypes.cast(_gemm, ctypes.c_void_p).value
    else:
        functions = "".join(f"int cudnn{x}() {{ return {_NOT_SUPPORTED}; }}" for x in _CUDNN)
        path = built(_HANDLES.format(name, "") + functions + "}")
    return SimpleNamespace(abs_path=path)
