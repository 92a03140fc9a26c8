"""NumPy's names for the standard's functions, and its small functions that are made of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from opwire import prims
from opwire.array_api.arguments import integers, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.dispatch import bind
from opwire.array_api.functions import elementwise, reductions
from opwire.array_api.functions.data_types import inf
from opwire.array_api.functions.dtype_queries import finfo
from opwire.array_api.functions.elementwise import isfinite, isnan, where
from opwire.array_api.functions.joining import concat, stack
from opwire.array_api.functions.joining import concat as concatenate
from opwire.array_api.functions.reductions import max as amax
from opwire.array_api.functions.reductions import min as amin
from opwire.array_api.indexing import nonzero
from opwire.array_api.promotion import promoted, tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.array_api.views import expand_dims, permute_dims, reshape, sliced
from opwire.prims import dtypes
from opwire.runtime.context import Context

__all__ = [
    "absolute", "allclose", "amax", "amin", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "argwhere", "array", "array_equal", "array_split", "concatenate",
    "conjugate", "hstack", "invert", "isclose", "left_shift", "mod", "nan_to_num", "power", "ravel",
    "right_shift", "split", "transpose", "true_divide", "vstack",
]  # fmt: skip

absolute = elementwise.abs
arccos = elementwise.acos
arccosh = elementwise.acosh
arcsin = elementwise.asin
arcsinh = elementwise.asinh
arctan = elementwise.atan
arctan2 = elementwise.atan2
arctanh = elementwise.atanh
conjugate = elementwise.conj
invert = elementwise.bitwise_invert
left_shift = elementwise.bitwise_left_shift
mod = elementwise.remainder
power = elementwise.pow
right_shift = elementwise.bitwise_right_shift
true_divide = elementwise.divide


@api()
def array(
    obj: Any, /, dtype: Any = None, *, device: Context | None = None, copy: bool | None = True
) -> Tensor:
    """`asarray` that copies a tensor by default."""
    return asarray(obj, dtype, device=device, copy=copy)


@api()
def ravel(x: Tensor, /) -> Tensor:
    """The elements as a vector. A view if it can be."""
    return reshape(x, -1)


@api()
def transpose(x: Tensor, /, axes: Sequence[int] | None = None) -> Tensor:
    """A view with the axes in the order given, or else reversed."""
    x = tensor(x)
    return permute_dims(x, range(x.ndim)[::-1] if axes is None else axes)


def _with_rank(arrays: Sequence[TensorLike], rank: int) -> list[Tensor]:
    parts = [tensor(x, *arrays) for x in arrays]
    return [expand_dims(x, range(rank - x.ndim)) for x in parts]


@api()
def vstack(arrays: Sequence[TensorLike], /) -> Tensor:
    """The arrays joined along the first axis, with vectors as rows."""
    return concat(_with_rank(arrays, 2))


@api()
def hstack(arrays: Sequence[TensorLike], /) -> Tensor:
    """The arrays joined along the second axis, or end to end if they are vectors."""
    parts = _with_rank(arrays, 1)
    return concat(parts, int(any(x.ndim > 1 for x in parts)))


def _pieces(x: Tensor, indices_or_sections: Any, axis: int, *, equal: bool) -> list[Tensor]:
    axis = wrap_axis(axis, x.shape)
    cuts: Sequence[int] = integers("indices_or_sections", indices_or_sections)
    if not getattr(indices_or_sections, "ndim", isinstance(indices_or_sections, Sequence)):
        sections, extent = cuts[0], x.shape[axis]
        if sections < 1 or (equal and extent % sections):
            expected = f"a count that divides {extent}" if equal else "1 or more"
            raise ValueError(f"indices_or_sections is {sections}; expected {expected}")
        size, longer = divmod(extent, sections)
        cuts = [number * size + min(number, longer) for number in range(1, sections)]
    return [sliced(x, axis, start, stop) for start, stop in pairwise([0, *cuts, None])]


# A short request could ask either of these for any number of results, so servers offer neither.
@api(served=False)
def split(x: Tensor, indices_or_sections: Any, /, axis: int = 0) -> list[Tensor]:
    """Views of `x` cut at the given places along `axis`, or into that many equal parts."""
    return _pieces(tensor(x), indices_or_sections, axis, equal=True)


@api(served=False)
def array_split(x: Tensor, indices_or_sections: Any, /, axis: int = 0) -> list[Tensor]:
    """`split`, where the first parts may be one longer than the rest."""
    return _pieces(tensor(x), indices_or_sections, axis, equal=False)


@api()
def argwhere(x: Tensor, /) -> Tensor:
    """A row of coordinates for each element that is not zero. Waits for their count."""
    return stack(nonzero(x), -1)


@api()
def isclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether |x1 - x2| <= atol + rtol·|x2|, or they are the same infinity."""
    got, wanted = promoted(x1, x2, to_inexact=True)
    near = elementwise.abs(got - wanted) <= atol + rtol * elementwise.abs(wanted)
    close = (near & isfinite(wanted)) | (got == wanted)
    return close | (isnan(got) & isnan(wanted)) if equal_nan else close


@api(served=False)
def allclose(
    x1: TensorLike,
    x2: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    """Whether `isclose` holds everywhere. Waits for the answer."""
    return bool(reductions.all(isclose(x1, x2, rtol, atol, equal_nan)))


@api(served=False)
def array_equal(x1: TensorLike, x2: TensorLike, /, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal. Waits for the answer."""
    first, second = tensor(x1, x2), tensor(x2, x1)
    if first.shape != second.shape:
        return False
    same = first == second
    return bool(reductions.all(same | (isnan(first) & isnan(second)) if equal_nan else same))


@api()
def nan_to_num(
    x: Tensor, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """A copy with numbers for NaN and the infinities: by default 0 and the finite extremes."""
    x = tensor(x)
    dtypes.refuse_float8(x.dtype)
    if x.dtype in dtypes.COMPLEX:
        parts = (
            nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)
        )
        return bind(prims.make_complex, *parts)
    if x.dtype not in dtypes.FLOATING:
        return x.copy()
    limits = finfo(x)
    result = where(isnan(x), nan, x)
    result = where(x == inf, limits.max if posinf is None else posinf, result)
    return where(x == -inf, limits.min if neginf is None else neginf, result)
