"""Moves tensors between a context and its tenant's published ones. These calls block."""

from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np

from opwire.wire.calls import layout_message
from opwire.wire.errors import ContextLostError, InvalidRequestError, error_from
from opwire.wire.messages import Batch, Found, Lookup, Publish, Published, Read, Reply
from opwire_service.engine.context import Context
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES
from opwire_service.engine.tenancy import Tenancy


def publish(tenancy: Tenancy, context: Context, request: Publish) -> Published:
    """Store the tensors as they stand after the work that the context has queued."""
    registry, account = context.registry, tenancy.account
    views = request.tensors.values()
    handles = [next(context.own_numbers) for _ in views]
    reads = [Read(x.layout, x.source, handle) for x, handle in zip(views, handles, strict=True)]
    with ExitStack() as cleanup:
        cleanup.callback(context.free, handles)
        session, replies = tenancy.new_session(context), SimpleQueue[Reply]()
        session.submit(Batch(0, next(context.own_numbers), reads=reads), 0)
        reply = session.watch(0, replies.put)
        if failure := (reply if isinstance(reply, Reply) else replies.get()).error:
            raise error_from(failure.code, failure.message)
        snapshots = [registry.download(handle) for handle in handles]
        copied = sum(x.array.nbytes for x in snapshots if not x.array.flags.c_contiguous)
        cleanup.enter_context(account.reserving())(copied)
        arrays = [np.asarray(account.memory.to_host(x.array), order="C") for x in snapshots]
        return tenancy.weights.publish(
            request.name, dict(zip(request.tensors, arrays, strict=True))
        )


def lookup(tenancy: Tenancy, context: Context, request: Lookup) -> Found:
    """Enter the published tensors under consecutive handles. Asking again does no harm."""
    buffers = tenancy.weights.lookup(request.name, request.keys)
    tenancy.account.require_overdraft(BOOKKEEPING_BYTES * len(buffers))
    held = dict(enumerate(buffers.values(), request.first_handle))
    with context.lock:
        if context.closed:
            raise ContextLostError(context.farewell)
        known = context.registry.buffers
        if taken := [handle for handle in held if handle in known and known[handle].writable]:
            raise InvalidRequestError(f"handle {taken[0]} is in use; each tensor needs a new one")
        known.update(held)
        context.free([])  # which counts the new handles
    return Found({key: layout_message(buffer.layout) for key, buffer in buffers.items()})
