"""Shows a buffer of one context to others of the same tenant, with no copy."""

from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.wire.calls import layout_message
from opwire.wire.errors import InvalidRequestError, NotFoundError
from opwire.wire.messages import Share, View
from opwire_service.engine.context import Context
from opwire_service.engine.memory.account import BOOKKEEPING_BYTES, Account
from opwire_service.engine.memory.buffers import Buffer, Snapshot
from opwire_service.engine.publishing import snapshots_of
from opwire_service.engine.tenancy import Tenancy


class SharedBuffer(Buffer):
    """A snapshot owns its memory, so the quota counts that once, until its last holder lets go.

    If the first context writes to its buffer meanwhile, that one moves, as it does for a download.
    """

    __slots__ = ("_snapshot",)

    writable = False

    def __init__(self, account: Account, snapshot: Snapshot) -> None:
        super().__init__(account, dense(dtypes.uint8, snapshot.array.shape))
        # One that is shared on holds the first snapshot, or a chain would grow uncounted.
        keeper = snapshot.keeper
        self._snapshot: Snapshot = (
            keeper._snapshot if isinstance(keeper, SharedBuffer) else snapshot
        )
        self.array = self.block = snapshot.array

    def __del__(self) -> None:
        pass


def share(tenancy: Tenancy, context: Context, request: Share) -> None:
    """Blocks until the work that is queued on the buffer has run. Asking again does no harm."""
    # Only the tenant's own are searched, so another's id gets the answer that a made-up one does.
    known = {x.id: x for x in tenancy.contexts()}
    if not known.keys() >= set(request.contexts):
        raise NotFoundError("one of the contexts is not open on this server")
    takers = [known[context_id] for context_id in set(request.contexts)]
    tenancy.account.require_overdraft(BOOKKEEPING_BYTES * len(takers))
    with context.lock:
        whole = dense(dtypes.uint8, (context.registry.buffer(request.source).layout.nbytes,))
    with snapshots_of(tenancy, context, [View(layout_message(whole), request.source)]) as held:
        (snapshot,) = held
    for taker in takers:
        with taker.lock:
            buffers = taker.registry.buffers
            if not isinstance(buffers.get(request.handle), SharedBuffer | None):
                raise InvalidRequestError(f"handle {request.handle} is in use; expected a new one")
            if not taker.closed:
                buffers[request.handle] = SharedBuffer(tenancy.account, snapshot)
                taker.free([])  # which counts the new handle
