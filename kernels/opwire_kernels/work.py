"""Roughly how many multiply-adds a call costs, so that a server can refuse an endless one."""

import math
from collections.abc import Callable, Sequence

from opwire import prims
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout

# Moving an element takes as long as this many multiply-adds.
_PER_ELEMENT = 32

# For the primitives whose cost outgrows their operands. Called as a planner is.
WORK: dict[Primitive, Callable[..., int]] = {
    prims.matmul: lambda x1, x2, *, out: out.size * x1.shape[-1],
    prims.conv: lambda x, weight, *_, out, **__: out.size * math.prod(weight.shape[1:]),
    prims.csr_matmul: lambda values, *_, out: values.size * out.shape[1],
    **dict.fromkeys(
        (prims.max_pool, prims.avg_pool),
        lambda x, *, out, window, **_: out.size * math.prod(window),
    ),
}


def work_of(
    primitive: Primitive, inputs: Sequence[Layout], outputs: tuple[Layout, ...], attrs: Attrs
) -> int:
    moved = _PER_ELEMENT * sum(layout.size for layout in (*inputs, *outputs))
    if primitive not in WORK:
        return moved
    return moved + WORK[primitive](
        *inputs, out=outputs[0] if len(outputs) == 1 else outputs, **attrs
    )
