"""Plans matrix products on cuBLAS."""

import math

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.layout import merge_axes
from opwire_kernels.blas_layouts import INT_LIMIT, blas_form
from opwire_kernels.cuda.copying import copy, densely
from opwire_kernels.cuda.libraries import cublas, one_and_zero
from opwire_kernels.cuda.recipes import Declined, Recipe, View, planner
from opwire_kernels.cuda.rows import Statistic, accumulator, reduce_rows, row_major
from opwire_kernels.cuda.streams import CudaStream

# cudaDataType, and cublasComputeType_t.
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float64: 1,
    dtypes.float16: 2,
    dtypes.complex64: 4,
    dtypes.complex128: 5,
    dtypes.bfloat16: 14,
}
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77
_ANY_ALGORITHM = -1
# The parts of a sum that is split over blocks stay in float32.
_NO_NARROW_SUMS = 16
_LEAST_WORKSPACE, _MOST_WORKSPACE = 2**16, 2**25


def _batch_step(matrices: View) -> int | None:
    """The one stride that leads through all the matrices, if there is one."""
    loops = merge_axes(matrices.shape[:-2], matrices.strides[:-2]) or [(1, (0,))]
    return loops[0][1][0] if len(loops) == 1 and loops[0][1][0] >= 0 else None


def _fits(matrices: View) -> bool:
    return blas_form(matrices.layout) is not None and _batch_step(matrices) is not None


def transposed_matrices(matrices: View) -> View:
    rank = len(matrices.shape)
    return matrices.permuted(*range(rank - 2), rank - 1, rank - 2)


@planner(prims.matmul, prims.biased_matmul, prims.int8_matmul)
def product(recipe: Recipe, a: View, b: View, bias: View | None = None, *, out: View) -> None:
    """`out` may be float32 where the operands have 16 bits. A bias is for floats' columns."""
    if out.dtype not in _DATA_TYPES:
        return _by_sums(recipe, a, b, out)
    if math.prod(b.shape[:-2]) == 1:  # one tall product is faster than many short ones
        rows = out.layout.size // out.shape[-1]
        if all(x.layout.reshaped((rows, x.shape[-1])) for x in (a, out)):
            a, out = (x.reshaped(rows, x.shape[-1]) for x in (a, out))
            b = b.strided(b.shape[-2:], b.strides[-2:])
    a, b = (x.broadcast((*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    with recipe.scope():
        a, b = (x if _fits(x) else densely(recipe, x) for x in (a, b))
        result = out if _fits(out) else recipe.temporary(out.dtype, out.shape)
        adds = bias is not None
        if bias is not None:  # cuBLAS adds what is there before it rounds
            copy(recipe, bias, out=result)
        if blas_form(result.layout)[0]:  # type: ignore[index]
            _gemm(recipe, *map(transposed_matrices, (b, a, result)), adds=adds)
        else:
            _gemm(recipe, a, b, result, adds=adds)
        if result is not out:
            copy(recipe, result, out=out)
    return None


def _gemm(recipe: Recipe, a: View, b: View, out: View, *, adds: bool) -> None:
    """cuBLAS is column-major, so it is asked for the transpose: bᵀ times aᵀ."""
    sizes, count = (*out.shape[:-3:-1], a.shape[-1]), math.prod(out.shape[:-2])
    forms = [blas_form(x.layout) for x in (b, a, out)]
    if max(*sizes, count) >= INT_LIMIT or None in forms:
        raise Declined
    flags = [int(form[0]) for form in forms[:2] if form]
    first, second, third = (
        (_DATA_TYPES[x.dtype], form[1], _batch_step(x))
        for x, form in zip((b, a, out), forms, strict=True)
        if form
    )
    one, zero = one_and_zero(out.dtype)
    beta = one if adds else zero
    exact = _FLOAT64 if dtypes.real_part(out.dtype) is dtypes.float64 else _FLOAT32
    rounding = _TF32 if a.dtype is dtypes.float32 else exact
    room = min(max(256 * out.layout.size, _LEAST_WORKSPACE), _MOST_WORKSPACE)

    def launch(stream: CudaStream, left: int, right: int, result: int, workspace: int) -> None:
        with cublas.handle(stream) as handle:
            cublas.SetMathMode(handle, _NO_NARROW_SUMS)
            cublas.SetWorkspace_v2(handle, workspace, room)
            cublas.GemmStridedBatchedEx(
                handle,
                *(*flags, *sizes, one, right, *first, left, *second, beta, result, *third),
                *(count, rounding if stream.tf32 else exact, _ANY_ALGORITHM),
            )

    recipe.add(launch, a, b, out, recipe.temporary(dtypes.uint8, (room,)))


def _by_sums(recipe: Recipe, a: View, b: View, out: View) -> None:
    """For the dtypes that cuBLAS lacks."""
    rank = len(out.shape)
    shape = (*out.shape[:-1], a.shape[-1], out.shape[-1])
    operands = {"a": a.with_axis(len(a.shape)), "b": b.with_axis(len(b.shape) - 2)}
    fold = "larger" if out.dtype is dtypes.bool_ else "plus"
    term = "modular(a) * modular(b)"
    total = Statistic("total", fold, term, accumulator(out.dtype))  # type: ignore[arg-type]
    results = [(out.with_axis(rank - 1), "total")]
    reduce_rows(recipe, row_major(shape), (rank - 1,), operands, [total], each_row=results)
