"""A tensor's repr, which fetches only the elements that it shows."""

import numpy as np

from opwire.array_api.reading import to_numpy
from opwire.array_api.tensor import Tensor, tensor_method
from opwire.array_api.tracing import UnreadableError
from opwire.prims.dtypes import FLOAT8, bfloat16
from opwire.prims.layout import strided
from opwire.wire.errors import ContextLostError
from opwire.wire.pieces import Array

_PREFIX = "Tensor("


@tensor_method("__repr__")
def describe(x: Tensor) -> str:
    """Follows `numpy.set_printoptions`."""
    options = np.get_printoptions()
    summarize = x.size > options["threshold"]
    facts = f"shape={x.shape}, " * (summarize or not x.size) + f"dtype={x.dtype}"
    try:
        values = _edges(x, options["edgeitems"]) if summarize else to_numpy([x], as_array=False)[0]
    except (ContextLostError, UnreadableError) as error:
        return f"{_PREFIX}shape={x.shape}, dtype={x.dtype}: {error})"
    if x.dtype is bfloat16 or x.dtype in FLOAT8:  # NumPy has no formatter for these
        values = values.astype(np.float32)
    threshold = 0 if summarize else None
    text = np.array2string(values, separator=", ", prefix=_PREFIX, threshold=threshold)
    return f"{_PREFIX}{text}, {facts})"


def _edges(x: Tensor, edge: int) -> Array:
    """The first and last `edge` elements of each long axis, with a filler between them."""
    edge = max(edge, 1)
    loops: list[tuple[int, int]] = []
    for extent, stride in zip(x.shape, x.strides, strict=True):
        if extent > 2 * edge:
            loops += [(2, (extent - edge) * stride), (edge, stride)]
        elif extent > 1:
            loops.append((extent, stride))
    shape, strides = (tuple(loop[part] for loop in loops) for part in (0, 1))
    corners = Tensor(x.buffer, strided(x.dtype, shape, strides), x.offset)
    values = to_numpy([corners], as_array=False)[0].reshape([min(n, 2 * edge) for n in x.shape])
    for axis, extent in enumerate(x.shape):
        if extent > 2 * edge:
            values = np.insert(values, edge, 0, axis)
    return values
