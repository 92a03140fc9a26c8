"""The kernel tables, and the `Plan` that a kernel makes for one call."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout
from opwire_kernels.arrays import outputs_of
from opwire_kernels.recording import or_recorded


class Packing(NamedTuple):
    """A quicker way to the same bits, for an input that is used again and again unchanged."""

    position: int
    # Packings of one form make the same bytes from the same view.
    form: Hashable
    nbytes: int
    # Called as `pack(input, out=bytes)`.
    pack: Callable[..., object]
    # Called as the plan's own `run` is, with those bytes in the input's place.
    run: Callable[..., object]


class Plan(NamedTuple):
    """How to run a primitive on operands of given layouts.

    `run(*inputs, out=...)` writes every element of `out`, which is an array or a tuple of them,
    and changes no input. It raises IndexError or ValueError for values that it cannot take.
    """

    run: Callable[..., object]
    # Bytes of aligned memory that `run` is lent as `scratch=`, a uint8 array.
    scratch: int = 0
    # Bytes that `run` may take from NumPy, counted against the memory limit while it runs.
    temporaries: int = 0
    # Bytes of tables that it keeps. `plan_call` fills this in.
    tables: int = 0
    packing: Packing | None = None


class _Tables(threading.local):
    nbytes = 0


_tables = _Tables()


def note_table(nbytes: int) -> None:
    """Called while planning, for each array that the plan will keep."""
    _tables.nbytes += nbytes


def noted_bytes() -> int:
    """The total on this thread. What it grows by while a plan is made is that plan's."""
    return _tables.nbytes


# Called as `planner(*input_layouts, out=layout or layouts, **attrs)`. None declines the call.
Planner: TypeAlias = Callable[..., Plan | None]
# Called as a planner is, and returns bytes.
Estimate: TypeAlias = Callable[..., int]
Function = TypeVar("Function", bound=Callable[..., object])

REFERENCE: dict[Primitive, Planner] = {}
TUNED: dict[Primitive, Planner] = {}
# For small calls that are left to the reference kernel: plans with its very bits and no scratch,
# which are worth making only for a recording.
WHEN_RECORDED: dict[Primitive, Planner] = {}


def is_served(primitive: Primitive) -> bool:
    """A client runs the others as their composite forms. The engine itself carries out writes."""
    return primitive in REFERENCE or primitive.writes


def wide_copies(count: int) -> Estimate:
    """Room for `count` copies of the largest operand, at 4 bytes an element or more."""

    def estimate(*inputs: Layout, out: Layout | tuple[Layout, ...], **_: object) -> int:
        operands = (*inputs, *outputs_of(out))
        return count * max(x.size * max(x.dtype.itemsize, 4) for x in operands)

    return estimate


def kernel(
    primitive: Primitive, *, temporaries: Estimate | None = None
) -> Callable[[Function], Function]:
    """Register `function(*arrays, out=..., **attrs)` as the primitive's reference kernel."""

    def register(function: Function) -> Function:
        def plan(*inputs: Layout, out: object, **attrs: object) -> Plan:
            estimate = temporaries(*inputs, out=out, **attrs) if temporaries else 0
            return Plan(partial(function, **attrs) if attrs else function, temporaries=estimate)

        REFERENCE[primitive] = plan
        return function

    return register


def tuned(primitive: Primitive) -> Callable[[Planner], Planner]:
    """Register a planner that is offered each call on non-empty operands before the reference."""

    def register(planner: Planner) -> Planner:
        TUNED[primitive] = planner
        return planner

    return register


def offer_the_rest(planners: Mapping[Primitive, Planner]) -> None:
    """Give these planners the calls that those registered so far decline."""

    def in_turn(first: Planner, second: Planner) -> Planner:
        return lambda *inputs, **named: first(*inputs, **named) or second(*inputs, **named)

    for primitive, planner in planners.items():
        TUNED[primitive] = in_turn(TUNED[primitive], planner) if primitive in TUNED else planner


def plan_call(
    primitive: Primitive,
    inputs: Sequence[Layout],
    outputs: tuple[Layout, ...],
    attrs: Attrs,
    *,
    use_tuned: bool = True,
) -> Plan:
    if not any(layout.size for layout in outputs):
        return Plan(lambda *_, out: None)
    out = outputs[0] if len(outputs) == 1 else outputs
    plan, tables_before = None, noted_bytes()
    if use_tuned and primitive in TUNED and all(layout.size for layout in (*inputs, *outputs)):
        # A call is planned before its views are checked, and absurd ones overflow C's integers.
        with suppress(OverflowError):
            plan = TUNED[primitive](*inputs, out=out, **attrs)
    if plan is None:
        plan = REFERENCE[primitive](*inputs, out=out, **attrs)
        assert plan is not None
        if use_tuned and (planner := WHEN_RECORDED.get(primitive)):
            other = partial(planner, *inputs, out=out, **attrs)
            plan = plan._replace(run=or_recorded(plan.run, lambda: (x := other()) and x.run))
    return plan._replace(tables=noted_bytes() - tables_before)
