"""Describes a convolution to cuDNN, and chooses its algorithm."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from opwire.prims import dtypes
from opwire.prims.layout import Shape, dense
from opwire_kernels.cuda.libraries import LibraryError, cudnn, one_and_zero
from opwire_kernels.cuda.recipes import Declined, Recipe, View
from opwire_kernels.cuda.streams import CudaStream

Direction: TypeAlias = Literal["Forward", "BackwardData", "BackwardFilter"]

# cudnnDataType_t and cudnnMathType_t.
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 9}
_TENSOR_CORES, _NO_TENSOR_CORES = 1, 3
_CROSS_CORRELATION = 1
# The places among (x, weight, y) of the two that are read, and of the one that is written.
_ROLES = {"Forward": (0, 1, 2), "BackwardData": (1, 2, 0), "BackwardFilter": (0, 2, 1)}
# The algorithms that sum plain products. The rest go through Fourier or Winograd transforms.
_DIRECT = {"Forward": {0, 1, 2}, "BackwardData": {0, 1}, "BackwardFilter": {0, 1, 3}}
# A transform rounds more, which only pays from this many multiply-adds on.
_LARGE_WORK = 2**28
_MOST_ALGORITHMS = 32
_LEAST_ROOM = 2**22


class Problem(NamedTuple):
    padding: Shape
    stride: Shape
    dilation: Shape
    groups: int
    channels_last: bool


class _Candidate(ctypes.Structure):
    """cudnnConvolutionFwdAlgoPerf_t, and its two twins."""

    _fields_ = (
        ("algorithm", ctypes.c_int),
        ("status", ctypes.c_int),
        ("time", ctypes.c_float),
        ("memory", ctypes.c_size_t),
        ("deterministic", ctypes.c_int),
        ("math", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
    )


class _Descriptor:
    def __init__(self, kind: str) -> None:
        # ctypes passes this attribute in the object's place.
        self._as_parameter_ = ctypes.c_void_p()
        getattr(cudnn, f"Create{kind}Descriptor")(ctypes.byref(self._as_parameter_))
        destroy = getattr(cudnn, f"Destroy{kind}Descriptor")
        weakref.finalize(self, destroy, self._as_parameter_).atexit = False


def _ints(values: Sequence[int], filler: int | None = None) -> Any:
    """cuDNN takes no fewer than two spatial axes, so one alone follows a `filler`."""
    values = (filler, *values) if filler is not None and len(values) == 1 else values
    if max(values) >= 2**31:
        raise Declined
    return (ctypes.c_int * len(values))(*values)


def _described(view: View, problem: Problem, *, is_filter: bool) -> _Descriptor:
    shape = (*view.shape[:2], 1, view.shape[2]) if len(view.shape) == 3 else view.shape
    kind, extents = _DATA_TYPES[view.dtype], _ints(shape)
    descriptor = _Descriptor("Filter" if is_filter else "Tensor")
    if is_filter:
        cudnn.SetFilterNdDescriptor(descriptor, kind, problem.channels_last, len(shape), extents)
    else:
        order = (0, *range(2, len(shape)), 1) if problem.channels_last else None
        strides = _ints(dense(view.dtype, shape, order).strides)
        cudnn.SetTensorNdDescriptor(descriptor, kind, len(shape), extents, strides)
    return descriptor


class _Choice:
    """cuDNN's first choice among the algorithms that give the same bits every time."""

    def __init__(
        self,
        handle: Any,
        direction: Direction,
        problem: Problem,
        views: Sequence[View],
        math_type: int,
    ) -> None:
        x, weight, y = views
        described = [_described(view, problem, is_filter=at == 1) for at, view in enumerate(views)]
        self.first, self.second, self.result = (described[at] for at in _ROLES[direction])
        self.convolution = convolution = _Descriptor("Convolution")
        lists = _ints(problem.padding, 0), _ints(problem.stride, 1), _ints(problem.dilation, 1)
        compute = _DATA_TYPES[dtypes.accumulator(x.dtype)]
        cudnn.SetConvolutionNdDescriptor(
            convolution, len(lists[0]), *lists, _CROSS_CORRELATION, compute
        )
        cudnn.SetConvolutionGroupCount(convolution, problem.groups)
        cudnn.SetConvolutionMathType(convolution, math_type)
        operands = (handle, self.first, self.second, convolution, self.result)
        candidates, count = (_Candidate * _MOST_ALGORITHMS)(), ctypes.c_int()
        suggest = getattr(cudnn, f"GetConvolution{direction}Algorithm_v7")
        suggest(*operands, _MOST_ALGORITHMS, ctypes.byref(count), candidates)
        is_large = y.layout.size * math.prod(weight.shape[1:]) >= _LARGE_WORK
        may_transform = is_large and x.dtype not in dtypes.HALF
        room = max(_LEAST_ROOM, 8 * sum(view.layout.nbytes for view in views))
        measure = getattr(cudnn, f"GetConvolution{direction}WorkspaceSize")
        needed = ctypes.c_size_t()
        for candidate in candidates[: count.value]:
            self.algorithm = candidate.algorithm
            is_allowed = may_transform or self.algorithm in _DIRECT[direction]
            if not candidate.status and candidate.deterministic and is_allowed:
                try:
                    measure(*operands, self.algorithm, ctypes.byref(needed))
                except LibraryError:
                    continue
                if needed.value <= room:
                    self.workspace = needed.value
                    return
        raise Declined


def add_convolution(recipe: Recipe, direction: Direction, problem: Problem, *views: View) -> None:
    """`views` are x, the weight and y, all dense and in one order."""
    dtype = views[0].dtype
    if max(view.layout.size for view in views) >= 2**31:
        raise Declined
    try:
        with recipe.streams.idle_stream() as stream, cudnn.handle(stream) as handle:
            usual = _TENSOR_CORES if dtype in dtypes.HALF else _NO_TENSOR_CORES
            exact = rounding = _Choice(handle, direction, problem, views, usual)
            if dtype is dtypes.float32:
                rounding = _Choice(handle, direction, problem, views, _TENSOR_CORES)
    except LibraryError:
        raise Declined from None
    run, (one, zero) = getattr(cudnn, f"Convolution{direction}"), one_and_zero(dtype)

    def launch(stream: CudaStream, first: int, second: int, result: int, workspace: int) -> None:
        x = rounding if stream.tf32 else exact
        with cudnn.handle(stream) as handle:
            run(
                *(handle, one, x.first, first, x.second, second, x.convolution, x.algorithm),
                *(workspace, x.workspace, zero, x.result, result),
            )

    workspace = recipe.temporary(dtypes.uint8, (max(exact.workspace, rounding.workspace),))
    recipe.add(launch, *(views[at] for at in _ROLES[direction]), workspace)
