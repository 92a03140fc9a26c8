"""Roughly how many multiply-adds a call costs.

A server refuses an endless call by it, and a client bounds its backlog.
"""

from collections.abc import Sequence
from typing import Any

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout

# Moving an element takes as long as this many multiply-adds.
PER_ELEMENT = 32
# As does one turn of a loop in Python.
PER_TURN = 2**18
# And one step of a recurrence, or one tap of a window.
PER_STEP = PER_TURN // 64


def one_pass(*_: Layout, **__: Any) -> int:
    """The work of a primitive whose time is proportional to the size of its operands."""
    return 0


def n_log_n(*inputs: Layout, out: Layout, **_: Any) -> int:
    size = max(x.size for x in (*inputs, out))
    return PER_ELEMENT * size * size.bit_length()


def work_of(
    primitive: Primitive, inputs: Sequence[Layout], outputs: tuple[Layout, ...], attrs: Attrs
) -> int:
    moved = PER_ELEMENT * sum(layout.size for layout in (*inputs, *outputs))
    if primitive.work is None:
        return moved
    return moved + primitive.work(
        *inputs, out=outputs[0] if len(outputs) == 1 else outputs, **attrs
    )
