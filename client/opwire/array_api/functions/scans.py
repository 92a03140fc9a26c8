"""Running totals along an axis, and the differences that undo them."""

from typing import Any

from opwire import prims
from opwire.array_api.arguments import at_least, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.functions.joining import concat
from opwire.array_api.functions.reductions import total_dtype
from opwire.array_api.promotion import cast, scalar, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import along, broadcast_to, sliced
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.reduction import reduced_shape

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff"]


def _one_slice(value: Tensor, like: Tensor, axis: int) -> Tensor:
    return broadcast_to(value, reduced_shape(like.shape, (axis,)))


def _running(
    primitive: Primitive, x: Tensor, axis: int | None, dtype: Any, initial: int | None
) -> Tensor:
    x = tensor(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"axis is None for shape {x.shape}; expected an axis unless x is a vector")
    x, axis = along(cast(x, dtype_or(dtype, total_dtype(x.dtype))), axis)
    totals = bind(primitive, x, axis=axis)
    if initial is None:
        return totals
    return concat([_one_slice(scalar(initial, x.dtype), x, axis), totals], axis)


@api()
def cumulative_sum(
    x: Tensor, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, in the dtype that `sum` would use."""
    return _running(prims.cumulative_sum, x, axis, dtype, 0 if include_initial else None)


@api()
def cumulative_prod(
    x: Tensor, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, in the dtype that `prod` would use."""
    return _running(prims.cumulative_prod, x, axis, dtype, 1 if include_initial else None)


@api()
def cumsum(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumulative_sum`, of the flattened tensor if `axis` is None."""
    return cumulative_sum(*along(tensor(x), axis), dtype=dtype)


@api()
def cumprod(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """`cumulative_prod`, of the flattened tensor if `axis` is None."""
    return cumulative_prod(*along(tensor(x), axis), dtype=dtype)


@api()
def diff(
    x: Tensor,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over."""
    x, n = tensor(x), at_least(0, "n", n)
    axis = wrap_axis(axis, x.shape)
    parts = [tensor(part, x) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1 or not n or not x.shape[axis]:
        x = concat([part if part.ndim else _one_slice(part, x, axis) for part in parts], axis)
    difference = prims.not_equal if x.dtype is dtypes.bool_ else prims.subtract
    for _ in range(min(n, x.shape[axis])):
        x = bind(difference, sliced(x, axis, 1, None), sliced(x, axis, None, -1))
    return x
