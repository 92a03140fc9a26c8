"""An operator's checks and primitives, worked out once for each choice of layouts and values.

The table's function runs on tensors that have no memory, and its calls are recorded. So the
first phase makes every check and touches no data, and the second only repeats those calls.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire import prims
from opwire.aclnn import constants as acl
from opwire.aclnn.ops.operands import require_castable
from opwire.aclnn.table import Cast, Kind, Operator, Packed, Parameter, Role
from opwire.array_api.dispatch import bind, bind_all, copy_into, prepare
from opwire.array_api.promotion import cast
from opwire.array_api.recording import Feed, Recorder, Symbol, recording_to
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Attrs, Primitive, require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout, dense
from opwire.runtime.buffers import Buffer, ReadOnlyBuffer
from opwire.runtime.context import Context

_MAX_RANK = 8
_CHANNELS_LAST = {acl.ACL_FORMAT_NHWC: (3, 4), acl.ACL_FORMAT_NDHWC: (4, 5)}


class View(NamedTuple):
    """What a plan depends on in a tensor argument."""

    layout: Layout
    format: int = acl.ACL_FORMAT_ND
    packed_axis: int | None = None
    unaligned: DType | None = None


class _Operand(NamedTuple):
    # Its place among the call's tensors, which the steps' results follow.
    place: int
    layout: Layout
    offset: int


class Plan(Recorder):
    def __init__(self) -> None:
        self.steps: list[tuple[Primitive, list[Tensor | _Operand], Attrs]] = []
        # Whether some step has only constants, and so goes to the current context.
        self.needs_context = False
        self._count = 0

    def run(self, tensors: Sequence[Tensor]) -> None:
        known = list(tensors)
        for primitive, operands, attrs in self.steps:
            inputs = [
                Tensor((base := known[x[0]]).buffer, x[1], base.offset + x[2])
                if isinstance(x, tuple)
                else x
                for x in operands
            ]
            if primitive is prims.copy_into:
                copy_into(inputs[:1], inputs[1:])
            else:
                known += bind_all(primitive, inputs, attrs)

    def placeholder(self, layout: Layout) -> Tensor:
        self._count += 1
        return Tensor(Buffer(None, Symbol(self._count - 1, self), layout), layout, 0)

    def record(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        outputs = prepare(primitive, *[x.layout for x in inputs], **attrs).outputs
        operands = [_operand(x) for x in inputs]
        self.steps.append((primitive, operands, attrs))
        self.needs_context |= not any(isinstance(x, tuple) and x.layout.size for x in operands)
        return [self.placeholder(layout) for layout in outputs]

    def fed(self, layout: Layout, context: Context | None, make: Feed) -> Tensor:
        raise AssertionError("an operator's numbers are not traced")

    def repeat(self, effect: Callable[[], object]) -> None:
        raise AssertionError("an operator has no effects but its writes")

    def keep_displaced(self, buffer: Buffer, contents: Buffer) -> None:
        raise AssertionError("no transform runs inside an operator")


def _operand(x: Tensor) -> Tensor | _Operand:
    handle = x.buffer.handle
    if type(handle) is Symbol:
        return _Operand(int(handle), x.layout, x.offset)
    assert type(handle) is bytes, "an operator's own data has to be a constant"
    # With no context, so that the plan serves every device.
    return Tensor(ReadOnlyBuffer(None, handle, x.buffer.layout), x.layout, x.offset)


def _presented(operator: Operator, parameter: Parameter, x: Tensor, view: View) -> Any:
    """A tensor argument as the table's function takes it, once the checks that all share pass."""
    name, roles = parameter.name, parameter.roles
    if view.unaligned is not None:
        x = Tensor(bind(prims.copy, x).buffer, dense(view.unaligned, x.shape[:-1]), 0)
    if Role.OWN_DTYPE not in roles and (Role.OUTPUT not in roles or Role.UPDATED in roles):
        require_dtype(name, x.layout.spec, operator.takes)
    require_rank(name, x.layout.spec, 0, _MAX_RANK)
    if Role.PACKED in roles:
        return Packed(x, view.packed_axis)
    if view.packed_axis is not None:
        raise TypeError(f"{name} has dtype INT4; only quantised weights may")
    if Role.IMAGE in roles and view.format in _CHANNELS_LAST:
        ranks = _CHANNELS_LAST[view.format]
        require_rank(name, x.layout.spec, *ranks)
        return xp.moveaxis(x, -1, x.ndim - ranks[0])
    return x


def _write(name: str, target: Tensor, result: Tensor) -> None:
    if result.shape != () or target.shape != (1,):  # the vendor gives one element either shape
        require_shape(name, target.layout.spec, result.shape)
    if not result.size:
        return
    result = cast(result, target.dtype)
    whole = result.buffer.layout
    # The target is reshaped, not the result, so that the engine can write it directly.
    if (
        (result.layout.contiguous and whole.contiguous)
        and (result.size, result.offset) == (whole.size, 0)
        and (reshaped := target.layout.reshaped(whole.shape))
    ):
        target = Tensor(target.buffer, reshaped, target.offset)
        result = Tensor(result.buffer, whole, 0)
    copy_into([target], [result.reshape(target.shape)])


def _require_output_dtype(rule: Cast, name: str, out: Tensor, first: Tensor, found: Tensor) -> None:
    if rule is Cast.SAFE:
        require_castable("the result", found.dtype, name, out.dtype)
    elif rule is Cast.NONE:
        require_dtype(name, out.layout.spec, frozenset({first.dtype}))


@lru_cache(maxsize=4096)
def plan_of(operator: Operator, arguments: tuple[Any, ...]) -> Plan:
    """`arguments` has a `View` for each tensor. The plan runs on the tensors in that order."""
    plan = Plan()
    views = [
        (parameter, plan.placeholder(view.layout), view)
        for parameter, given in zip(operator.parameters, arguments, strict=True)
        if given is not None and parameter.kind in (Kind.TENSOR, Kind.TENSORS)
        for view in (given if parameter.kind is Kind.TENSORS else [given])
    ]
    with recording_to(plan):
        tensors = [_presented(operator, *each) for each in views]
        remaining, outputs = iter(tensors), []
        values: list[Any] = []
        for parameter, given in zip(operator.parameters, arguments, strict=True):
            if given is not None and parameter.kind is Kind.TENSORS:
                values.append([next(remaining) for _ in given])
            else:
                values.append(next(remaining) if isinstance(given, View) else given)
            if Role.OUTPUT in parameter.roles:
                outputs.append((parameter.name, values[-1]))
        found = operator.compute(*values)
        results = found if isinstance(found, tuple) else (found,)
        _require_output_dtype(operator.cast, *outputs[0], tensors[0], results[0])
        for (name, target), result in zip(outputs, results, strict=True):
            if target is not None and result is not target:
                _write(name, target, result)
        for (parameter, x, view), aligned in zip(views, tensors, strict=True):
            if view.unaligned is not None and Role.OUTPUT in parameter.roles:
                copy_into([x], [Tensor(aligned.buffer, aligned.buffer.layout, 0)])
    return plan
