"""Functions that reduce axes. `axis=None` reduces all of them."""

from typing import Any

from opwire import prims
from opwire.array_api.arguments import wrap_axes, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.promotion import cast, inexact, tensor
from opwire.array_api.tensor import Axes, Tensor
from opwire.array_api.views import reshape
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, dense

__all__ = ["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"]


def without_axes(result: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    """A fresh result whose reduced axes have extent 1, with them dropped unless `keepdims`."""
    if keepdims:
        return result
    shape = tuple(extent for axis, extent in enumerate(result.shape) if axis not in axes)
    return Tensor(result.buffer, dense(result.dtype, shape), 0)


def reduce(primitive: Primitive, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(sorted(wrap_axes(axis, x.shape)))
    return without_axes(bind(primitive, x, axes=axes), axes, keepdims)


def total_dtype(dtype: DType) -> DType:
    """The dtype of a sum or product when none is asked for: small integers widen."""
    if dtype in dtypes.INEXACT:
        return dtype
    return dtypes.uint64 if dtype in dtypes.UNSIGNED else dtypes.int64


def _total(primitive: Primitive, x: Tensor, axis: Axes, dtype: Any, keepdims: bool) -> Tensor:
    x = tensor(x)
    dtype = dtype_or(dtype, total_dtype(x.dtype))
    return reduce(primitive, cast(x, dtype), axis, keepdims)


def _position(primitive: Primitive, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    x = tensor(x)
    if axis is None:
        return reshape(bind(primitive, reshape(x, -1), axis=0), (1,) * x.ndim if keepdims else ())
    axis = wrap_axis(axis, x.shape)
    return without_axes(bind(primitive, x, axis=axis), (axis,), keepdims)


@api()
def sum(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Integers and booleans are summed in 64 bits unless `dtype` says otherwise."""
    return _total(prims.reduce_sum, x, axis, dtype, keepdims)


@api()
def prod(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product, in the dtype that `sum` would use."""
    return _total(prims.reduce_prod, x, axis, dtype, keepdims)


@api()
def mean(x: Tensor, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. Integers and booleans give float64."""
    x = tensor(x)
    return reduce(prims.reduce_mean, cast(x, dtype_or(dtype, inexact(x.dtype))), axis, keepdims)


@api()
def max(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one."""
    return reduce(prims.reduce_max, tensor(x), axis, keepdims)


@api()
def min(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one."""
    return reduce(prims.reduce_min, tensor(x), axis, keepdims)


@api()
def all(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return reduce(prims.reduce_all, cast(tensor(x), dtypes.bool_), axis, keepdims)


@api()
def any(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return reduce(prims.reduce_any, cast(tensor(x), dtypes.bool_), axis, keepdims)


@api()
def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the largest element, in the flattened tensor if `axis` is None."""
    return _position(prims.argmax, x, axis, keepdims)


@api()
def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the smallest element, in the flattened tensor if `axis` is None."""
    return _position(prims.argmin, x, axis, keepdims)
