"""Notices a floating-point operator that makes inf or NaN from finite inputs."""

from collections.abc import Iterable

import numpy as np

from opwire.prims import dtypes
from opwire_kernels.arrays import Array


def _all_finite(arrays: Iterable[Array]) -> bool:
    # The extremes tell, and take no memory to find.
    return all(
        np.isfinite(part.min()) and np.isfinite(part.max())
        for x in arrays
        if x.size and x.dtype in dtypes.INEXACT
        for part in ((x.real, x.imag) if x.dtype in dtypes.COMPLEX else (x,))
    )


def overflowed(inputs: Iterable[Array], outputs: Iterable[Array]) -> bool:
    return not _all_finite(outputs) and _all_finite(inputs)
