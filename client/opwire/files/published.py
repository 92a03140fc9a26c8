"""Tensors that the server keeps on its own disk, across contexts and restarts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from opwire.array_api import recording, tracing
from opwire.array_api.arguments import context_for
from opwire.array_api.catalog import api
from opwire.array_api.conversion import asarray
from opwire.array_api.reading import operand_of
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.runtime.awaiting import to_its_end
from opwire.runtime.buffers import ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.runtime.streams import current_stream
from opwire.runtime.transport import Transport
from opwire.wire.calls import layout_from, layout_message
from opwire.wire.messages import Lookup, Publish, View


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; expected a string")
    return name


def _transport(device: Context | None) -> Transport:
    context = context_for(device)
    context.batcher.require_usable()
    return context.transport


@api(served=False)
def publish(name: str, tensors: Mapping[str, TensorLike], *, device: Context | None = None) -> None:
    """Store a dict of tensors on the server under `name`, in place of any that had it.

    Once this returns they survive a crash of the server. If it fails, the old ones stay whole.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(key, str) for key in tensors):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a dict with string keys")
    first = next((x for x in tensors.values() if isinstance(x, Tensor)), None)
    context = context_for(device or (None if first is None else first.device))
    held = [tracing.readable(asarray(x, device=context), as_array=True) for x in tensors.values()]
    recording.require_values(held)
    views = [View(layout_message(x.layout), operand_of(x)) for x in held]
    current_stream(context).synchronize()
    context.transport.publish(Publish(_checked(name), dict(zip(tensors, views, strict=True))))


@api(served=False)
def lookup(name: str, *, device: Context | None = None) -> dict[str, Tensor]:
    """The tensors published under `name`. They are read-only, and shared between contexts."""
    if recording.thread.recorder is not None:
        raise recording.UnreadableError(
            "a replay of a compiled function would not see what is published later; "
            "call lookup outside the function"
        )
    context = context_for(device)
    request = Lookup(_checked(name), context.next_handle_block())
    context.batcher.reply_to(context.batcher.send(context.stream_number()))  # pending frees first
    # Every handle gets a tensor, which frees it, even if the caller has given up by then.
    return to_its_end(partial(_found, context, request))


def _found(context: Context, request: Lookup) -> dict[str, Tensor]:
    found = context.transport.lookup(request).tensors
    tensors = {}
    for handle, (key, message) in enumerate(found.items(), request.first_handle):
        layout = layout_from(message)
        tensors[key] = Tensor(ReadOnlyBuffer(context, handle, layout), layout, 0)
    return tensors


@api(served=False)
def list_published(*, device: Context | None = None) -> list[dict[str, Any]]:
    """The `name`, number of `tensors` and `nbytes` on disk of all that you have published."""
    return [msgspec.structs.asdict(x) for x in _transport(device).list_published()]


@api(served=False)
def unpublish(name: str, *, device: Context | None = None) -> None:
    """Delete what is published under `name`. Tensors that were looked up stay usable."""
    _transport(device).unpublish(_checked(name))
