from contextlib import AbstractContextManager
from types import ModuleType

from opwire import prims
from opwire.prims.layout import Layout, Shape
from opwire_kernels.arrays import Array
from opwire_kernels.host import usable_cpus
from opwire_kernels.table import kernel

_CPUS, _LEAST_SHARE = usable_cpus(), 2**15


def _scipy_fft() -> ModuleType:
    import scipy.fft  # noqa: PLC0415 (slow to load, and most servers never need it)

    return scipy.fft


def _workers(x: Array) -> AbstractContextManager[None]:
    """They share out the lines, so they change no result."""
    count = max(1, min(_CPUS, x.size // _LEAST_SHARE))
    return _scipy_fft().set_workers(count)  # type: ignore[no-any-return]


def _work_bytes(x: Layout, *, out: Layout, axes: Shape, **_: object) -> int:
    # A length with a large prime factor is transformed by a convolution over twice as long.
    longest = max(max(x.shape[axis], out.shape[axis]) for axis in axes)
    return 2 * (x.nbytes + out.nbytes) + 12 * longest * max(x.dtype.itemsize, out.dtype.itemsize)


@kernel(prims.fft, temporaries=_work_bytes)
def fft(x: Array, *, out: Array, axes: Shape, inverse: bool, norm: str) -> None:
    transform = _scipy_fft().ifftn if inverse else _scipy_fft().fftn
    with _workers(x):
        out[...] = transform(x, axes=axes, norm=norm)


@kernel(prims.rfft, temporaries=_work_bytes)
def rfft(x: Array, *, out: Array, axes: Shape, norm: str) -> None:
    with _workers(x):
        out[...] = _scipy_fft().rfftn(x, axes=axes, norm=norm)


@kernel(prims.irfft, temporaries=_work_bytes)
def irfft(x: Array, *, out: Array, axes: Shape, length: int, norm: str) -> None:
    lengths = [out.shape[axis] for axis in axes]
    with _workers(x):
        out[...] = _scipy_fft().irfftn(x, lengths, axes, norm)
