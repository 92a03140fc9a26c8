"""Plans csrc/kernels/random.c, whose values are the reference's but for the last bits."""

from collections.abc import Callable, Sequence

import numpy as np

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, Shape, dense
from opwire.prims.random import Distribution
from opwire_kernels.arrays import Array
from opwire_kernels.cpu.native import launch, share
from opwire_kernels.cpu.nests import ALL_ELEMENT_TYPES, in_precision
from opwire_kernels.cpu.staging import staged
from opwire_kernels.reference.random import checked_probability, checked_range, checked_scale
from opwire_kernels.table import Plan, tuned

# The numbers that each kernel takes, from the result's dtype and the distribution's parameters.
_NUMBERS: dict[Distribution, Callable[..., Sequence[Array]]] = {
    "uniform": lambda dtype, low, high: checked_range(low, high, dtype),
    "bernoulli": lambda _, p: [checked_probability(p)],
    "exponential": lambda _, scale: [checked_scale(scale)],
    "normal": lambda _, loc, scale: [loc, checked_scale(scale)],
}
# An element's work, as `share` counts it.
_COST = 8


@tuned(prims.draw)
def _draw(
    key: Layout,
    *parameters: Layout,
    out: Layout,
    distribution: Distribution,
    shape: Shape,
    dtype: DType,
) -> Plan | None:
    is_plain = out.contiguous and out.shape == shape and all(x.size == 1 for x in parameters)
    if distribution not in _NUMBERS or not is_plain:
        return None
    kind = dtypes.float64 if dtype in dtypes.HALF else dtype
    drawn = dense(dtypes.bool_ if distribution == "bernoulli" else kind, shape)
    chunk, tasks = share(out.size, _COST, 256)
    fields = {"type": ALL_ELEMENT_TYPES[drawn.dtype], "size": out.size, "chunk": chunk}
    fill = launch(in_precision(distribution, dtypes.float64), tasks, _COST * out.size, **fields)

    def run(key: Array, *parameters: Array, out: Array) -> None:
        numbers = _NUMBERS[distribution](dtype, *(x.reshape(()) for x in parameters))
        fill(key.copy(), np.array(numbers, np.float64), out)

    return staged(Plan(run), (key, *parameters, out), (key, *parameters, drawn))
