"""Notices a floating-point operator that makes inf or NaN from finite inputs."""

from collections.abc import Iterable

import numpy as np

from opwire.prims import dtypes
from opwire_kernels.arrays import Array
from opwire_service.engine.memory.buffers import Source


def _all_finite(arrays: Iterable[Array]) -> bool:
    # The extremes tell, and take no memory to find.
    return all(
        np.isfinite(part.min()) and np.isfinite(part.max())
        for x in arrays
        if x.size and x.dtype in dtypes.INEXACT
        for part in ((x.real, x.imag) if x.dtype in dtypes.COMPLEX else (x,))
    )


def note_overflow(flag: Source, inputs: Iterable[Array], outputs: Iterable[Array]) -> None:
    """Set `flag` to 1 if the call overflowed. A flag that has no memory is left alone."""
    buffer = flag.buffer
    if buffer is None or buffer.block is None:
        return
    memory = buffer.account.memory
    if not _all_finite(map(memory.to_host, outputs)) and _all_finite(map(memory.to_host, inputs)):
        buffer.prepare_for_write()
        memory.assign([flag.array], [memory.from_host(np.ones((), np.float32))])
