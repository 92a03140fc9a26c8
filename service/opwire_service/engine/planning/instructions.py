"""Turns one instruction into a step, checking every handle and view."""

from opwire.wire.errors import InvalidRequestError, OpwireError
from opwire.wire.messages import Instruction, NumberedCall
from opwire_service.engine.memory.buffers import Source
from opwire_service.engine.memory.registry import Registry
from opwire_service.engine.planning.plans import Planned
from opwire_service.engine.scheduling.steps import Compute, Step, Write

READ_ONLY = "a target is a constant or is published, and so is read-only"


def step_of(instruction: Instruction | NumberedCall, planned: Planned, registry: Registry) -> Step:
    call = planned.call
    operands, handles = instruction.inputs, instruction.outputs
    if len(operands) != len(call.inputs) or len(handles) != len(call.outputs):
        raise InvalidRequestError(
            f"{call.primitive.name}: got {len(operands)} operands and {len(handles)} output "
            f"handles; expected {len(call.inputs)} and {len(call.outputs)}"
        )
    # Plain loops, and the usual operand looked up in place: this runs for every instruction.
    inputs: list[Source] = []
    for position, layout in enumerate(call.inputs):
        operand = operands[position]
        whole = registry.buffers.get(operand) if type(operand) is int else None
        inputs.append(
            whole if whole and whole.layout is layout else registry.resolve(operand, layout)
        )
    if planned.plan is not None:
        outputs = []
        for position, layout in enumerate(call.outputs):
            outputs.append(registry.create(handles[position], layout))
        return Compute(planned, inputs, outputs, instruction.site)
    write = Write(planned, inputs, instruction.site)
    for target in write.targets:
        writable(target)
    return write


def writable(target: Source) -> Source:
    if target.buffer is None or not target.buffer.writable:
        raise InvalidRequestError(READ_ONLY)
    return target


def refuse_if_malformed(error: BaseException) -> None:
    """A layout that cannot be raises as it would in the client, and is the request's fault."""
    if isinstance(error, TypeError | ValueError) and not isinstance(error, OpwireError):
        raise InvalidRequestError(str(error)) from None
