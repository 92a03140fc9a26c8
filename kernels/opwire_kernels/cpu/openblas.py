"""An OpenBLAS of our own, so that keeping it to one thread leaves NumPy's as the user set it."""

import ctypes
import importlib.util
from pathlib import Path

from opwire.prims import dtypes
from opwire.prims.dtypes import DType

# What a routine's name starts with.
PREFIXES = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}


def _load() -> ctypes.CDLL:
    """Importing its package would also put its symbols in front of SciPy's."""
    package = importlib.util.find_spec("scipy_openblas32")
    assert package is not None and package.origin is not None
    library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("lib/libscipy_openblas*"))))
    library.scipy_openblas_set_num_threads(1)
    library.scipy_LAPACKE_set_nancheck(0)
    return library


OPENBLAS = _load()


def cblas_address(name: str, dtype: DType) -> int | None:
    return ctypes.cast(OPENBLAS[f"scipy_cblas_{PREFIXES[dtype]}{name}"], ctypes.c_void_p).value
