"""Separable interpolation over the spatial axes of an (N, C, spatial...) tensor.

On each axis, output o of O lies at (o + ½) · I / O - ½ among the I inputs. An entry of `zooms`
that is not zero stands in for O / I. With `align_corners`, it lies at o · (I - 1) / (O - 1).

- "nearest" reads input floor(o · I / O), and "nearest-exact" floor((o + ½) · I / O).
- "linear" and "cubic" weigh the two or four nearest inputs, and repeat the edge beyond it.
- "area" averages the inputs from floor(o · I / O) up to ceil((o + 1) · I / O).
"""

from typing import Literal, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import primitive, require_dtype, require_rank
from opwire.prims.layout import Shape, Spec
from opwire.prims.work import one_pass

ResamplingMode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "cubic", "area"]
Zooms: TypeAlias = tuple[float, ...]


def _resampled(x: Spec, extents: Shape, zooms: Zooms) -> Spec:
    require_rank("x", x, 3, 5)
    rank = x.ndim - 2
    # The bound keeps the products of extents within 64 bits.
    if len(extents) != rank or not all(0 < n < 2**31 for n in (*extents, *x.shape[2:])):
        raise ValueError(
            f"the size goes from {x.shape[2:]} to {extents}; "
            f"expected {rank} positive extents below 2**31 in each"
        )
    if len(zooms) != rank or not all(zoom == 0 or 2**-31 <= zoom <= 2**31 for zoom in zooms):
        raise ValueError(f"zooms is {zooms}; expected {rank} positive factors or zeros")
    return Spec(x.dtype, (*x.shape[:2], *extents))


@primitive(work=one_pass)
def resample(
    x: Spec, *, extents: Shape, mode: ResamplingMode, align_corners: bool, zooms: Zooms
) -> Spec:
    """`x` interpolated to the spatial `extents`. The nearest modes take any dtype."""
    if not mode.startswith("nearest"):
        require_dtype("x", x, dtypes.FLOATING)
    return _resampled(x, extents, zooms)


@primitive(work=one_pass)
def resample_transpose(
    y: Spec, *, extents: Shape, mode: ResamplingMode, align_corners: bool, zooms: Zooms
) -> Spec:
    """The transpose of `resample` from the spatial `extents` to those of `y`."""
    require_dtype("y", y, dtypes.INEXACT if mode.startswith("nearest") else dtypes.FLOATING)
    return _resampled(y, extents, zooms)
