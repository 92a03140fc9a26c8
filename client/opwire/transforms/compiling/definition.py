"""Writes a function's calls as a definition, and gives it to the engine."""

from collections.abc import Mapping, Sequence

from msgspec import Raw

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.runtime.buffers import Buffer, ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.transforms.compiling.graph import Node, Use, span_of
from opwire.wire.errors import LimitError
from opwire.wire.messages import (
    MAX_MESSAGE_BYTES,
    MAX_PROGRAM_INSTRUCTIONS,
    MAX_PROGRAM_OPERANDS,
    MAX_TENSORS,
    Definition,
    Operand,
    Slot,
    encode,
)

# A longer constant goes ahead of the definition, as a tensor.
_MOST_INLINE_BYTES = 128
# The rest of its batch may list this much to free and to acknowledge.
_MOST_BYTES = MAX_MESSAGE_BYTES - 2**20


class Window:
    """The bytes of a buffer that arguments span. A replay may put it anywhere in any buffer."""

    def __init__(self, views: Sequence[Use]) -> None:
        self.start, self.end = span_of(views)
        self.alignment = max(x.layout.dtype.itemsize for x in views)

    def offset_of(self, use: Use) -> int:
        itemsize, (start, end) = use.layout.dtype.itemsize, span_of([use])
        if use.layout.size and (start < self.start or end > self.end or self.start % itemsize):
            raise ValueError(
                "opwire.compile: the function reaches past an argument into the rest of its "
                "buffer; pass the whole tensor"
            )
        self.alignment = max(self.alignment, itemsize)
        return use.offset - self.start // itemsize


def define(
    context: Context,
    nodes: Sequence[Node],
    captured: Mapping[int, Buffer],
    windows: Mapping[int, Window],
    results: list[int],
) -> Buffer:
    """The program's handle, once the engine has planned it and found the memory for it."""
    signatures: dict[bytes, int] = {}
    constants: dict[bytes, Buffer] = {}

    def operand(use: Use) -> Operand:
        handle, offset, _ = use
        if type(handle) is bytes and len(handle) > _MOST_INLINE_BYTES:
            if handle not in constants:
                constants[handle] = _stored(context, handle)
            handle = constants[handle].handle
        elif handle in windows:
            offset = windows[handle].offset_of(use)
        return (handle, offset) if offset else handle

    instructions = [
        (
            signatures.setdefault(node.prepared.signature, len(signatures)),
            list(map(operand, node.inputs)),
            node.outputs,
            node.site,
        )
        for node in nodes
    ]
    program = ReadOnlyBuffer(context, context.next_number(), dense(dtypes.uint8, (0,)))
    definition = Definition(
        program.handle,
        signatures=list(map(Raw, signatures)),
        instructions=instructions,
        captured=[
            Slot(x.handle, x.layout.nbytes) for x in (*captured.values(), *constants.values())
        ],
        arguments=[Slot(handle, x.end - x.start) for handle, x in windows.items()],
        results=results,
    )
    _require_within_limits(definition)
    # On a stream of its own, so that it neither waits for queued work nor takes that work's error.
    batcher = context.batcher
    batcher.wait(batcher.send(context.next_number(), programs=[definition], wait="stream"))
    return program


def _stored(context: Context, data: bytes) -> Buffer:
    layout = dense(dtypes.uint8, (len(data),))
    return bind(prims.copy, Tensor(ReadOnlyBuffer(context, data, layout), layout, 0)).buffer


def _require_within_limits(definition: Definition) -> None:
    """The server would refuse the whole batch, and that ends a context."""
    slots = len(definition.captured) + len(definition.arguments) + len(definition.results)
    for what, count, most in (
        ("calls", len(definition.instructions), MAX_PROGRAM_INSTRUCTIONS),
        ("operands", sum(len(x[1]) for x in definition.instructions), MAX_PROGRAM_OPERANDS),
        ("tensors that go in or out", slots, MAX_TENSORS),
        ("bytes", len(encode(definition)), _MOST_BYTES),
    ):
        if count > most:
            raise LimitError(
                f"opwire.compile: the program has {count} {what}; the most is {most}, so compile "
                "a part of the function, such as the body of its loop"
            )
