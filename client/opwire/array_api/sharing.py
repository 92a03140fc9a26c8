"""Passes tensors between one tenant's contexts on one server, without bringing them here."""

import secrets
from collections.abc import Sequence

from opwire import prims
from opwire.array_api import recording, tracing
from opwire.array_api.dispatch import bind
from opwire.array_api.tensor import Tensor
from opwire.prims.layout import Layout, dense
from opwire.runtime.buffers import ReadOnlyBuffer
from opwire.runtime.context import Context
from opwire.runtime.streams import current_stream
from opwire.wire.errors import NotFoundError
from opwire.wire.messages import Share

# A context numbers its own handles from 1 and from twice this, so the ones between are free.
_FIRST_HANDLE = 2**51


def share(x: Tensor, context_ids: Sequence[str]) -> int | None:
    """The handle under which those contexts now have `x`'s present values, in row-major order.

    None if one of them is on another server, is another tenant's, or has closed.
    """
    x = tracing.readable(x, as_array=True)
    recording.require_values([x])
    is_whole = x.layout.contiguous and x.layout.nbytes == x.buffer.layout.nbytes
    if not is_whole or type(x.buffer.handle) is not int:
        x = bind(prims.copy, x)
    current_stream(x.device).synchronize()
    handle = _FIRST_HANDLE + secrets.randbelow(_FIRST_HANDLE)
    try:
        x.device.transport.share(Share(x.buffer.handle, list(context_ids), handle))
    except NotFoundError:
        return None
    return handle


def shared(context: Context, handle: int, layout: Layout) -> Tensor:
    """The read-only tensor that `share` gave to `context`. It frees the handle when it goes."""
    return Tensor(ReadOnlyBuffer(context, handle, layout), layout, 0)


def copy_on_server(x: Tensor, context: Context) -> Tensor | None:
    """A copy of `x` in another context, or None if its values have to travel."""
    if x.device.transport.address != context.transport.address:
        return None
    context.batcher.require_usable()
    if (handle := share(x, [context.transport.info.id])) is None:
        return None
    return bind(prims.copy, shared(context, handle, dense(x.dtype, x.shape)))
