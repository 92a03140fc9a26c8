"""Takes in batches from either route, at a pace that is fair to other tenants."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from opwire.wire.errors import BusyError
from opwire.wire.messages import Batch
from opwire_service.api.loop import in_thread
from opwire_service.engine.planning.plans import Planned
from opwire_service.engine.planning.programs import Program
from opwire_service.engine.session import Session, queued_bytes
from opwire_service.engine.tenancy import Tenancy

# A batch of more bytes than this is read only once its tenant has room for it.
LARGE_BYTES = 128 * 1024
_POLL_SECONDS = 0.005
# More than this is worth a pause for other connections; and more to plan than this, a thread.
_FEW_INSTRUCTIONS = 16
_FEW_SIGNATURE_BYTES = 4096


# Each tenant's batches wait in two lines: to be read, and to be queued. Only the first one polls.
_Line = WeakKeyDictionary[Tenancy, asyncio.Lock]
_to_read, _to_queue = _Line(), _Line()


@asynccontextmanager
async def receiving(tenancy: Tenancy, size: int, most_wait: float | None) -> AsyncIterator[None]:
    """Leave a large batch with its sender until there is room, and count it while it is read."""
    account = tenancy.account
    await _wait(_to_read, tenancy, lambda: account.can_receive(size), most_wait)
    account.note_arriving(size)
    try:
        yield
    finally:
        account.note_arriving(-size)


async def await_room(tenancy: Tenancy, most_wait: float | None) -> None:
    """Wait until the tenant's queue takes more. A batch is smaller if it waits undecoded."""
    if tenancy.account.queue_is_full:
        await _wait(_to_queue, tenancy, lambda: not tenancy.account.queue_is_full, most_wait)


async def _wait(
    lines: _Line, tenancy: Tenancy, is_ready: Callable[[], bool], most_wait: float | None
) -> None:
    try:
        async with asyncio.timeout(most_wait), lines.setdefault(tenancy, asyncio.Lock()):
            while not is_ready():
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise BusyError("too much work is queued; send the batch again") from None


def is_brief(tenancy: Tenancy, encoded_bytes: int) -> bool:
    """Whether a batch that comes by itself can be submitted with no pause at all."""
    return encoded_bytes <= _FEW_SIGNATURE_BYTES and not tenancy.account.queue_is_full


async def submit(tenancy: Tenancy, session: Session, batch: Batch, encoded_bytes: int) -> None:
    """The batch takes its place in the queue at once, so that others cannot crowd in meanwhile."""
    queued = queued_bytes(batch, encoded_bytes)
    tenancy.account.charge(0, queued)
    try:
        planned, programs = await _plan(tenancy, session, batch, encoded_bytes)
    finally:
        tenancy.account.charge(0, -queued)
    session.submit(batch, encoded_bytes, planned, programs)


async def _plan(
    tenancy: Tenancy, session: Session, batch: Batch, encoded_bytes: int
) -> tuple[dict[bytes, Planned] | None, Sequence[Program]]:
    programs: Sequence[Program] = ()
    if batch.programs:
        programs = await in_thread(tenancy, lambda: session.context.programs_of(batch))
    if len(batch.work) > _FEW_INSTRUCTIONS or encoded_bytes > _FEW_SIGNATURE_BYTES:
        plans, new = tenancy.plans, session.unplanned(batch)
        if sum(map(len, new)) > _FEW_SIGNATURE_BYTES:
            return await in_thread(tenancy, lambda: {x: plans[x] for x in new}), programs
        await asyncio.sleep(0)
    return None, programs
