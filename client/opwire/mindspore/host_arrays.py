"""What `asnumpy` returns for one element.

MindSpore needs NumPy 1, so its programs call `float(loss.asnumpy())` or format it with "%f" when
the loss has shape (1,). Recent NumPy refuses that for all but shape ().
"""

from typing import Any

import numpy as np

from opwire.wire.pieces import Array


class _OneElement(np.ndarray):
    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if return_scalar or not plain.ndim else convertible(plain)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


def convertible(array: Array) -> Array:
    return array.view(_OneElement) if array.size == 1 and array.ndim else array
