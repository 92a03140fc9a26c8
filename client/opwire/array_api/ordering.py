"""The memory order of an elementwise result: that of its operands, if they agree on one."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

from opwire.array_api.tensor import Tensor
from opwire.prims.core import Attrs, broadcast_shapes
from opwire.prims.layout import Layout, memory_order

Result = TypeVar("Result")

ROW_MAJOR: Attrs = {}

_keeps_row_major = ContextVar("keeps_row_major", default=False)


def in_row_major(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Call it with no result following its operands, for a front end with rules of its own."""
    before = _keeps_row_major.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _keeps_row_major.reset(before)


def following(*operands: Tensor) -> Attrs:
    """The attribute, if any, with which `bind` lays a result out as these lie."""
    for x in operands:
        if not x.layout.contiguous:
            return ROW_MAJOR if _keeps_row_major.get() else _common(*[x.layout for x in operands])
    return ROW_MAJOR


def following_channels(x: Tensor) -> Attrs:
    """As `following`, for a layer whose only other layout has the channels, on axis 1, last."""
    return following(x) if x.layout.strides[1:2] == (1,) else ROW_MAJOR


@lru_cache(maxsize=4096)
def _common(*layouts: Layout) -> Attrs:
    shape = broadcast_shapes(*(x.shape for x in layouts))
    # An operand that is broadcast has no say.
    orders = {
        memory_order(whole)
        for whole in (x.broadcast(shape) for x in layouts)
        if all(stride or extent == 1 for extent, stride in zip(shape, whole.strides, strict=True))
    }
    return {"order": orders.pop()} if len(orders) == 1 and None not in orders else ROW_MAJOR
