"""Discrete Fourier transforms. `norm` names the direction that is divided by the length."""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_axes, require_dtype
from opwire.prims.layout import Shape, Spec
from opwire.prims.work import n_log_n

FourierNorm: TypeAlias = Literal["backward", "ortho", "forward"]

# The norm under which the other direction is scaled alike.
OPPOSITE_NORM: dict[str, FourierNorm] = {
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


def _require_signal(x: Spec, axes: Shape) -> None:
    require_axes(x, *sorted(axes))
    if not axes or not all(x.shape[axis] for axis in axes):
        raise ValueError(f"axes {axes} of shape {x.shape} hold no points; expected at least one")


def _with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


@primitive(work=n_log_n)
def fft(x: Spec, *, axes: Shape, inverse: bool, norm: FourierNorm) -> Spec:
    """The transform of `x` over `axes`. That of real values takes half the work."""
    require_dtype("x", x, dtypes.INEXACT - dtypes.HALF)
    _require_signal(x, axes)
    return Spec(dtypes.promote_types(x.dtype, dtypes.complex64), x.shape)


@primitive(work=n_log_n)
def rfft(x: Spec, *, axes: Shape, norm: FourierNorm) -> Spec:
    """The transform of real `x`, without the negative frequencies of the last of `axes`."""
    require_dtype("x", x, frozenset({dtypes.float32, dtypes.float64}))
    _require_signal(x, axes)
    shape = _with_extent(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1)
    return Spec(dtypes.promote_types(x.dtype, dtypes.complex64), shape)


@primitive(work=n_log_n)
def irfft(x: Spec, *, axes: Shape, length: int, norm: FourierNorm) -> Spec:
    """The inverse of `rfft`, with `length` points on the last of `axes`."""
    require_dtype("x", x, dtypes.COMPLEX)
    _require_signal(x, axes)
    if length < 1 or length // 2 + 1 != x.shape[axes[-1]]:
        raise ValueError(f"length {length} does not have {x.shape[axes[-1]]} frequencies")
    return Spec(dtypes.real_part(x.dtype), _with_extent(x.shape, axes[-1], length))
