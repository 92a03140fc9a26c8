"""Moves tensors between a context and its tenant's published ones. These calls block."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np

from opwire.wire.calls import layout_message
from opwire.wire.errors import ContextLostError, InvalidRequestError, error_from
from opwire.wire.messages import Batch, Found, Lookup, Publish, Published, Read, Reply, View
from opwire_service.engine.context import Context
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES
from opwire_service.engine.memory.buffers import Snapshot
from opwire_service.engine.tenancy import Tenancy


@contextmanager
def snapshots_of(
    tenancy: Tenancy, context: Context, views: Collection[View]
) -> Iterator[list[Snapshot]]:
    """The views as they stand after the work that the context has queued."""
    handles = [next(context.own_numbers) for _ in views]
    reads = [Read(x.layout, x.source, handle) for x, handle in zip(views, handles, strict=True)]
    try:
        session, replies = tenancy.new_session(context), SimpleQueue[Reply]()
        session.submit(Batch(0, next(context.own_numbers), reads=reads), 0)
        reply = session.watch(0, replies.put)
        if failure := (reply if isinstance(reply, Reply) else replies.get()).error:
            raise error_from(failure.code, failure.message)
        yield [context.registry.download(handle) for handle in handles]
    finally:
        context.free(handles)


def publish(tenancy: Tenancy, context: Context, request: Publish) -> Published:
    account, views = tenancy.account, request.tensors.values()
    with snapshots_of(tenancy, context, views) as snapshots, account.reserving() as reserve:
        copied = sum(x.array.nbytes for x in snapshots if not x.array.flags.c_contiguous)
        reserve(copied)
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
