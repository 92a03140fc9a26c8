"""Calls that a device is asked to run in one pass, with the bits that they give one by one."""

from typing import Any, NamedTuple, TypeAlias

from opwire.prims.core import Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout

# Attributes as items, so that a fusion can be a key.
FrozenAttrs: TypeAlias = tuple[tuple[str, Any], ...]


class FusedOp(NamedTuple):
    """A call that works element by element. Its value is rounded to `dtype`."""

    primitive: Primitive
    # Positions among the fusion's values: its inputs, then its ops.
    operands: tuple[int, ...]
    dtype: DType
    attrs: FrozenAttrs = ()


class Stage(NamedTuple):
    """A call that comes before the ops or after them."""

    primitive: Primitive
    inputs: tuple[Layout, ...]
    out: Layout
    attrs: FrozenAttrs = ()


class Fusion(NamedTuple):
    """Its plan is run on the producer's inputs, then on `inputs` but for the producer's result."""

    # Each broadcasts to the shape of `result`.
    inputs: tuple[Layout, ...]
    ops: tuple[FusedOp, ...]
    # How the last op's value lies, or would lie if there were no reduction.
    result: Layout
    # A product, whose result is `inputs[0]` and has the shape and strides of `result`.
    producer: Stage | None = None
    # A reduction of the last op's value.
    reduction: Stage | None = None
