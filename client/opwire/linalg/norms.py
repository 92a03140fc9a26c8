"""Norms of vectors and matrices. 16-bit floats are worked on in float32."""

import math
from collections.abc import Callable

import opwire.array_api as xp
from opwire.array_api.arguments import wrap_axes
from opwire.array_api.catalog import api
from opwire.array_api.functions.statistics import root
from opwire.array_api.promotion import cast, floating, wide
from opwire.array_api.tensor import Axes, Tensor
from opwire.linalg.factorizations import svdvals
from opwire.prims import dtypes
from opwire.prims.core import require_rank

__all__ = ["matrix_norm", "norm", "vector_norm"]


def _squared_magnitude(x: Tensor) -> Tensor:
    return xp.real(x * xp.conj(x)) if x.dtype in dtypes.COMPLEX else xp.square(x)


def _vector_norm(x: Tensor, axis: Axes, keepdims: bool, order: float) -> Tensor:
    if order == 2:
        return root(xp.sum(_squared_magnitude(x), axis, keepdims=keepdims))
    if order == 0:
        return xp.sum(x != 0, axis, keepdims=keepdims)
    if order == 1 or (order == math.inf and not x.size):
        return xp.sum(xp.abs(x), axis, keepdims=keepdims)
    if math.isinf(order):
        return (xp.max if order > 0 else xp.min)(xp.abs(x), axis, keepdims=keepdims)
    return root(xp.sum(xp.abs(x) ** order, axis, keepdims=keepdims), order)


# Each matrix norm is a vector norm of some values: how to find them, and that norm's order.
_MATRIX_NORMS: dict[float | str, tuple[Callable[[Tensor], Tensor], float]] = {
    "nuc": (svdvals, 1),
    2: (svdvals, math.inf),
    -2: (svdvals, -math.inf),
    1: (lambda x: xp.sum(xp.abs(x), -2), math.inf),
    -1: (lambda x: xp.sum(xp.abs(x), -2), -math.inf),
    math.inf: (lambda x: xp.sum(xp.abs(x), -1), math.inf),
    -math.inf: (lambda x: xp.sum(xp.abs(x), -1), -math.inf),
}


@api("linalg")
def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """The `ord`-norm over `axis`, or of all elements. Order 0 counts those that are not zero."""
    if isinstance(ord, str):
        raise ValueError(f"ord is {ord!r}; expected a number for the norm of a vector")
    x = floating(x)
    result = _vector_norm(wide(x), axis, keepdims, float(ord))
    return cast(result, dtypes.real_part(x.dtype))


@api("linalg")
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", ±1, ±2 or ±inf."""
    x = floating(x)
    require_rank("x", x.layout.spec, 2)
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord not in _MATRIX_NORMS:
        raise ValueError(f"ord is {ord!r}; expected 'fro', 'nuc', ±1, ±2 or ±inf")
    values_of, order = _MATRIX_NORMS[ord]
    result = vector_norm(values_of(wide(x)), axis=-1, ord=order)
    return cast(result[..., None, None] if keepdims else result, dtypes.real_part(x.dtype))


@api("linalg")
def norm(
    x: Tensor, /, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tensor:
    """NumPy's `norm`: a vector norm over one axis, or a matrix norm over two."""
    x = floating(x)
    axes = wrap_axes(axis, x.shape)
    if ord is None:
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)  # type: ignore[arg-type]
    if len(axes) != 2:
        raise ValueError(f"axis is {axis} for shape {x.shape}; expected one or two axes")
    result = matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord=ord)
    return xp.expand_dims(result, axes) if keepdims else result
