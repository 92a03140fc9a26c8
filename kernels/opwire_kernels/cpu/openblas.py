"""An OpenBLAS of our own, so that keeping it to one thread leaves NumPy's as the user set it."""

import ctypes
import importlib.util
from pathlib import Path


def _load() -> ctypes.CDLL:
    """Importing its package would also put its symbols in front of SciPy's."""
    package = importlib.util.find_spec("scipy_openblas32")
    assert package is not None and package.origin is not None
    library = ctypes.CDLL(str(next(Path(package.origin).parent.glob("lib/libscipy_openblas*"))))
    library.scipy_openblas_set_num_threads(1)
    library.scipy_LAPACKE_set_nancheck(0)
    return library


OPENBLAS = _load()
