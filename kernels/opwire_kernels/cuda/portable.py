"""Runs reference kernels on the card: NumPy's functions hand CuPy's arrays on to CuPy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import cupy
import cupyx
import cupyx.scipy.fft
import scipy.fft

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, outputs_of
from opwire_kernels.cuda.blocks import addresses, temporary
from opwire_kernels.cuda.streams import CudaStream, current_stream, raising_memory_error
from opwire_kernels.table import Plan

_BUILT_IN = dtypes.ALL - {dtypes.bfloat16}
# The primitives whose reference kernels give right results there, with the dtypes that they do.
PORTABLE: dict[str, frozenset[dtypes.DType]] = {
    name: allowed
    for names, allowed in (
        ("cumulative_sum cumulative_prod sort argsort top_k searchsorted flat_nonzero", _BUILT_IN),
        ("fft rfft irfft cholesky inv det slogdet", dtypes.INEXACT - dtypes.HALF),
        ("bessel_i0 bessel_i0e bessel_i1 bessel_i1e", dtypes.FLOATING - dtypes.HALF),
        # Our own kernels leave complex numbers to these.
        ("add subtract multiply negative conj real imag make_complex where", _BUILT_IN),
    )
    for name in names.split()
}


def is_portable(primitive: Primitive, operands: Sequence[Layout]) -> bool:
    allowed = PORTABLE.get(primitive.name, frozenset())
    return all(x.size and x.dtype in allowed for x in operands)


@contextmanager
def on_stream(stream: CudaStream) -> Iterator[None]:
    """CuPy's own pool would keep its temporaries for good, unseen by the memory limit."""
    with (
        raising_memory_error(),
        stream.raw,
        cupy.cuda.using_allocator(partial(temporary, stream)),
        cupyx.errstate(linalg="raise"),
        scipy.fft.set_backend(cupyx.scipy.fft, only=True),
    ):
        # A kept plan of cuFFT's would lend its one work area to every stream.
        cupy.fft.config.get_plan_cache().set_size(0)
        yield


def on_cupy(primitive: Primitive, plan: Plan) -> Plan:
    def run(*inputs: Array, out: Array | tuple[Array, ...]) -> None:
        stream = current_stream()
        stream.require_time()  # CuPy compiles its kernels at their first use, and some of them wait
        addresses(inputs + outputs_of(out), stream)
        with on_stream(stream):
            plan.run(*(map(_paired, inputs) if primitive is prims.rfft else inputs), out=out)

    return plan._replace(run=run)


def _paired(x: cupy.ndarray) -> cupy.ndarray:
    """cuFFT wants real numbers aligned as complex ones are."""
    return x.copy() if x.data.ptr % (2 * x.itemsize) else x
