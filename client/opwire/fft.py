"""Fourier transforms. Single precision stays single, and 16-bit floats become single.

`n` and `s` trim the input, or pad it with zeros. `norm` is "backward", "ortho" or "forward".
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integer, integers, wrap_axes, wrap_axis
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.creation import dtype_or
from opwire.array_api.promotion import cast, floating, tensor, wide
from opwire.array_api.tensor import Axes, Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype
from opwire.prims.layout import Shape, Spec
from opwire.runtime.context import Context

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Lengths: TypeAlias = Sequence[int] | None
Norm: TypeAlias = str | None


def _checked_norm(norm: Norm) -> str:
    if norm is not None and norm not in prims.OPPOSITE_NORM:
        raise ValueError(f"norm is {norm!r}; expected 'backward', 'ortho' or 'forward'")
    return norm or "backward"


def _points(n: int) -> int:
    if (n := integer("n", n)) < 1:
        raise ValueError(f"the transform has {n} points; expected at least 1")
    return n


def _lengths(x: Tensor, s: Lengths, axes: Axes, *, halved: bool = False) -> dict[int, int]:
    """The number of points on each axis to transform. A `halved` input is half a spectrum."""
    if s is None:
        lengths = {axis: x.shape[axis] for axis in wrap_axes(axes, x.shape, name="axes")}
        if halved and lengths:
            last, extent = lengths.popitem()
            lengths[last] = 2 * (extent - 1)
    else:
        s = integers("s", s)
        axes = wrap_axes(range(-len(s), 0) if axes is None else axes, x.shape, name="axes")
        if len(s) != len(axes):
            raise ValueError(f"s is {s}; expected one length for each of the axes {axes}")
        lengths = {a: x.shape[a] if n == -1 else n for a, n in zip(axes, s, strict=True)}
    return {axis: _points(n) for axis, n in lengths.items()}


def _one_axis(x: Tensor, n: int | None, axis: int) -> dict[str, Any]:
    return {"s": None if n is None else (_points(n),), "axes": (wrap_axis(axis, x.shape),)}


def resized(x: Tensor, lengths: dict[int, int]) -> Tensor:
    """`x` trimmed, or padded with zeros at the end, to the given extent on each given axis."""
    shape = [lengths.get(axis, extent) for axis, extent in enumerate(x.shape)]
    x = x[tuple(map(slice, shape))]
    missing = [(0, wanted - extent) for wanted, extent in zip(shape, x.shape, strict=True)]
    return x if list(x.shape) == shape else xp.pad(x, missing)


def _complex(x: Tensor) -> Tensor:
    x = floating(x)
    return cast(x, dtypes.promote_types(x.dtype, dtypes.complex64))


def _transform(x: Tensor, s: Lengths, axes: Axes, norm: Norm, *, inverse: bool) -> Tensor:
    x, norm = floating(x), _checked_norm(norm)
    if not (lengths := _lengths(x, s, axes)):
        return _complex(x).copy()
    x = resized(wide(x), lengths)
    return bind(prims.fft, x, axes=tuple(lengths), inverse=inverse, norm=norm)


@api("fft")
def fftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The transform over `axes`, or over all."""
    return _transform(x, s, axes, norm, inverse=False)


@api("fft")
def ifftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _transform(x, s, axes, norm, inverse=True)


@api("fft")
def rfftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of real values, without the negative frequencies of the last of `axes`."""
    x = floating(x)
    require_dtype("x", x.layout.spec, dtypes.FLOATING)
    lengths = _lengths(x, s, axes)
    x = resized(wide(x), lengths)
    return bind(prims.rfft, x, axes=tuple(lengths), norm=_checked_norm(norm))


@api("fft")
def irfftn(x: Tensor, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`. `s` is the result's lengths, of which the last is even by default."""
    x = _complex(x)
    if not (lengths := _lengths(x, s, axes, halved=True)):
        raise ValueError(f"there is no axis to transform in shape {x.shape}; expected at least one")
    *_, (last, length) = lengths.items()
    x = resized(x, lengths | {last: length // 2 + 1})
    return bind(prims.irfft, x, axes=tuple(lengths), length=length, norm=_checked_norm(norm))


@api("fft")
def fft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis."""
    x = tensor(x)
    return fftn(x, **_one_axis(x, n, axis), norm=norm)


@api("fft")
def ifft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    x = tensor(x)
    return ifftn(x, **_one_axis(x, n, axis), norm=norm)


@api("fft")
def rfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """`fft` of real values, without the negative frequencies."""
    x = tensor(x)
    return rfftn(x, **_one_axis(x, n, axis), norm=norm)


@api("fft")
def irfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. `n` is the result's length, which is even by default."""
    x = tensor(x)
    return irfftn(x, **_one_axis(x, n, axis), norm=norm)


@api("fft")
def fft2(x: Tensor, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward") -> Tensor:
    """`fftn` over the last two axes."""
    return fftn(x, s, axes, norm)


@api("fft")
def ifft2(
    x: Tensor, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`ifftn` over the last two axes."""
    return ifftn(x, s, axes, norm)


@api("fft")
def rfft2(
    x: Tensor, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`rfftn` over the last two axes."""
    return rfftn(x, s, axes, norm)


@api("fft")
def irfft2(
    x: Tensor, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`irfftn` over the last two axes."""
    return irfftn(x, s, axes, norm)


@api("fft")
def hfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a Hermitian signal, of which `x` is the first half."""
    return irfft(xp.conj(_complex(x)), n, axis, prims.OPPOSITE_NORM[_checked_norm(norm)])


@api("fft")
def ihfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return xp.conj(rfft(x, n, axis, prims.OPPOSITE_NORM[_checked_norm(norm)]))


def _frequencies(cycles: Tensor, duration: float, dtype: Any) -> Tensor:
    dtype = dtype_or(dtype, dtypes.float64)
    require_dtype("the result", Spec(dtype, ()), dtypes.FLOATING)
    return cast(cycles / duration, dtype)


@api("fft")
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Context | None = None
) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    n = _points(n)
    return _frequencies(ifftshift(xp.arange(-(n // 2), n - n // 2, device=device)), n * d, dtype)


@api("fft")
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: Any = None, device: Context | None = None
) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    n = _points(n)
    return _frequencies(xp.arange(n // 2 + 1, device=device), n * d, dtype)


def _rolled_by_half(x: Tensor, axes: Axes, direction: int) -> Tensor:
    x = tensor(x)
    wrapped: Shape = wrap_axes(axes, x.shape, name="axes")
    return xp.roll(x, tuple(direction * (x.shape[axis] // 2) for axis in wrapped), axis=wrapped)


@api("fft")
def fftshift(x: Tensor, /, axes: Axes = None) -> Tensor:
    """A spectrum with frequency zero moved to the middle."""
    return _rolled_by_half(x, axes, 1)


@api("fft")
def ifftshift(x: Tensor, /, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _rolled_by_half(x, axes, -1)
