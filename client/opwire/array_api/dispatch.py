"""`bind`: the one way in which a primitive is called."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import combinations, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opwire import prims
from opwire.array_api.recording import thread
from opwire.array_api.tensor import Tensor
from opwire.prims.core import Attrs, Primitive
from opwire.prims.layout import Layout, Shape, strided
from opwire.prims.work import work_of
from opwire.runtime.backlog import Cost, cost_of
from opwire.runtime.batcher import INLINE_BYTE_WEIGHT, INSTRUCTION_WEIGHT
from opwire.runtime.buffers import Buffer
from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.runtime.sites import calling_site
from opwire.wire.calls import Call
from opwire.wire.errors import LimitError, NotFoundError
from opwire.wire.messages import encode

_MAX_INPUTS = 2048

# Each fused primitive's values from other primitives, as `form(*inputs, **attrs)`.
COMPOSITES: dict[Primitive, Callable[..., Any]] = {}


class Prepared(NamedTuple):
    call: Call
    signature: bytes
    outputs: tuple[Layout, ...]
    weight: int
    cost: Cost | None


@lru_cache(maxsize=8192, typed=True)
def prepare(
    primitive: Primitive, /, *inputs: Layout, order: Shape | None = None, **attrs: Any
) -> Prepared:
    """Run the checks that the server will run, once for each distinct call."""
    if len(inputs) > _MAX_INPUTS:
        raise LimitError(f"{primitive.name}: got {len(inputs)} tensors; the most is {_MAX_INPUTS}")
    call = Call(primitive, inputs, attrs, order)
    signature = encode(call.signature())
    weight = sum(layout.nbytes for layout in call.outputs) + len(signature) * INLINE_BYTE_WEIGHT
    work = work_of(primitive, inputs, call.outputs, call.attrs)
    cost = cost_of(work, primitive.name, inputs[0].dtype if inputs else None)
    return Prepared(call, signature, call.outputs, INSTRUCTION_WEIGHT + weight, cost)


def bind(primitive: Primitive, /, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Call a primitive that has one output. `order=` lays that out other than row-major."""
    return bind_all(primitive, inputs, attrs)[0]


def bind_all(primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
    """Offer a call to the transform that traces its inputs, or else record or queue it."""
    if primitive is prims.view:
        return [_view(*inputs, **attrs)]
    if thread.recorder is not None:
        return thread.recorder.record(primitive, inputs, attrs)
    context = None
    layouts = []
    operands: list[Any] = []
    inline_bytes = 0
    for x in inputs:
        buffer = x.buffer
        if buffer.traced is not None:
            return buffer.traced.offer(primitive, inputs, attrs)  # type: ignore[no-any-return]
        if buffer.context is not context and buffer.context is not None:
            if context is not None:
                raise mixed_contexts(context, buffer.context)
            context = buffer.context
        handle = buffer.handle
        if type(handle) is not int:
            if type(handle) is not bytes:  # a thread that a traced function started, or too late
                return handle.recorder.record(primitive, inputs, attrs)  # type: ignore[no-any-return]
            inline_bytes += len(handle)
        operands.append((handle, x.offset) if x.offset else handle)
        layouts.append(x.layout)
    _, signature, outputs, weight, cost = prepare(primitive, *layouts, **attrs)
    if context is None:
        context = current_context()
    if primitive.name not in context.primitives:
        return decomposed(primitive, inputs, attrs, context)
    handles = []
    results = []
    for layout in outputs:
        handles.append(handle := context.next_number())
        results.append(Tensor(Buffer(context, handle, layout), layout, 0))
    context.batcher.queue(
        context.stream_number(),
        signature,
        operands,
        handles,
        calling_site(3),
        weight + inline_bytes * INLINE_BYTE_WEIGHT,
        cost,
    )
    return results


def mixed_contexts(first: Context, second: Context) -> ValueError:
    return ValueError(
        f"the tensors are in different contexts, {first!r} and {second!r}; move one with to_device"
    )


def decomposed(
    primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs, context: Context | None = None
) -> list[Tensor]:
    """The results of a call from its composite form, as `context` has no kernel for it."""
    if primitive not in COMPOSITES:
        raise NotFoundError(f"{context!r} has no primitive {primitive.name}; upgrade the server")
    call = prepare(primitive, *[x.layout for x in inputs], **attrs).call
    found = COMPOSITES[primitive](*inputs, **call.attrs)
    results = [found] if isinstance(found, Tensor) else found
    assert [x.shape for x in results] == [x.shape for x in call.outputs]
    if context is not None and primitive.in_place and len(results) == 1:
        # A copy would come between the form's last call and a write, which could not then merge.
        (result,) = results
        is_new = all(result.buffer is not x.buffer for x in inputs)
        if is_new and result.layout is call.outputs[0] and not result.offset:
            return [result]
    # The form may return a view or a wider dtype. A primitive's results have buffers of their own.
    return [
        bind(prims.cast, x, dtype=layout.dtype, order=None if place else call.order)
        for place, (x, layout) in enumerate(zip(results, call.outputs, strict=True))
    ]


def writing(target: Tensor) -> AbstractContextManager[object]:
    """Hold this from reading `target` to writing it, or another thread's write could be lost."""
    context = target.buffer.context
    return nullcontext() if context is None else context.batcher.write_lock


def require_writable(targets: Sequence[Tensor]) -> None:
    if not all(target.buffer.writable for target in targets):
        raise ValueError(
            "the target is read-only, as a published tensor, z.real and z.imag are; "
            "write to a copy of it, or to z itself"
        )
    if len(targets) > 1 and any(starmap(_overlap, combinations(targets, 2))):
        raise ValueError("two of the tensors to be written share elements; expected separate ones")


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Write each source, of its target's dtype and shape, into it: all of them or none."""
    require_writable(targets)
    with writing(targets[0]):
        bind_all(prims.copy_into, [*targets, *sources], {})
        for target in targets:
            target.buffer.version += 1


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.buffer is not second.buffer:
        return False
    # NumPy works this out from addresses alone, so these arrays need no memory behind them.
    origin = np.empty(1, np.complex128)
    first_view, second_view = (
        as_strided(
            origin.view(f"V{x.itemsize}"),
            (2, *x.shape),
            [step * x.itemsize for step in (x.offset, *x.strides)],
        )[1, ...]
        for x in (first, second)
    )
    return np.shares_memory(first_view, second_view)


def _view(x: Tensor, *, shape: Shape, strides: Shape, offset: int) -> Tensor:
    if not x.layout.contiguous:
        x = bind(prims.copy, x)
    return Tensor(x.buffer, strided(x.dtype, shape, strides), x.offset + offset)
