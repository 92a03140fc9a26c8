from types import ModuleType

from opwire import prims
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array
from opwire_kernels.table import kernel


def _scipy_fft() -> ModuleType:
    import scipy.fft  # noqa: PLC0415 (slow to load, and most servers never need it)

    return scipy.fft


def _work_bytes(x: Layout, *, out: Layout, axes: Shape, **_: object) -> int:
    # A length with a large prime factor is transformed by a convolution over twice as long.
    longest = max(max(x.shape[axis], out.shape[axis]) for axis in axes)
    return 2 * (x.nbytes + out.nbytes) + 12 * longest * max(x.dtype.itemsize, out.dtype.itemsize)


@kernel(prims.fft, temporaries=_work_bytes)
def fft(x: Array, *, out: Array, axes: Shape, inverse: bool, norm: str) -> None:
    transform = _scipy_fft().ifftn if inverse else _scipy_fft().fftn
    out[...] = transform(x, axes=axes, norm=norm)


@kernel(prims.rfft, temporaries=_work_bytes)
def rfft(x: Array, *, out: Array, axes: Shape, norm: str) -> None:
    out[...] = _scipy_fft().rfftn(x, axes=axes, norm=norm)


@kernel(prims.irfft, temporaries=_work_bytes)
def irfft(x: Array, *, out: Array, axes: Shape, length: int, norm: str) -> None:
    out[...] = _scipy_fft().irfftn(x, [out.shape[axis] for axis in axes], axes, norm)
