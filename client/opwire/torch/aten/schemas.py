"""Relates an operator's pure, in-place and `out=` forms by their schemas."""

from functools import cache
from typing import Any

import torch

from opwire.torch.aten.table import Operator, aten

# A factory's `out=` form takes these from its output.
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


@cache
def out_names(op: Operator) -> tuple[str, ...]:
    return tuple(x.name for x in op._schema.arguments if x.is_out)


def first_written(op: Operator) -> int | str | None:
    """The position, or else the keyword, of the first argument that the operator writes to."""
    for place, x in enumerate(op._schema.arguments):
        if x.is_write:
            return x.name if x.kwarg_only else place
    return None


@cache
def functional_form(op: Operator) -> Any:
    """The pure operator whose results an in-place or `out=` one writes, or None."""
    name = op._opname
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    if not out_names(op):
        if name.startswith("__i"):
            name = f"__{name[3:]}"
        elif name.endswith("_") and not name.endswith("__"):
            name = name[:-1]
        else:
            return None
    return next((x for x in _matching(name, op) if not x._schema.is_mutable), None)


def in_place_form(op: Operator) -> Any:
    return next((x for x in _matching(f"{op._opname}_", op) if not out_names(x)), None)


def _matching(name: str, op: Operator) -> list[Operator]:
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if packet else []
    # The rest belong to TorchScript alone.
    known = [x for x in overloads if torch._C._dispatch_has_kernel(x.name())]
    return [x for x in known if _inputs(x) == _inputs(op)]


def _inputs(op: Operator) -> list[str]:
    return [
        str(x.type)
        for x in op._schema.arguments
        if not x.is_out and not (x.kwarg_only and x.name in _FACTORY_OPTIONS)
    ]
