"""Takes in batches from either route, at a pace that is fair to other tenants."""

import asyncio
import time
from collections.abc import Sequence

from opwire.wire.errors import BusyError
from opwire.wire.messages import NULL_SIGNATURES, Batch
from opwire_service.api.loop import in_thread
from opwire_service.engine.programs import Program
from opwire_service.engine.session import Session
from opwire_service.engine.tenancy import Tenancy

_POLL_SECONDS = 0.005
# More than this is worth a pause for other connections; and more to plan than this, a thread.
_FEW_INSTRUCTIONS = 16
_FEW_SIGNATURE_BYTES = 4096
_NULLS = set(map(bytes, NULL_SIGNATURES))


async def await_room(tenancy: Tenancy, patience: float) -> None:
    """Leave a batch with its sender while the tenant's queue is full."""
    deadline = time.monotonic() + patience
    while tenancy.account.queue_is_full:
        if time.monotonic() > deadline:
            raise BusyError("too much work is queued; send the batch again")
        await asyncio.sleep(_POLL_SECONDS)


def is_brief(tenancy: Tenancy, encoded_bytes: int) -> bool:
    """Whether a batch that comes by itself can be submitted with no pause at all."""
    return encoded_bytes <= _FEW_SIGNATURE_BYTES and not tenancy.account.queue_is_full


async def submit(tenancy: Tenancy, session: Session, batch: Batch, encoded_bytes: int) -> None:
    programs: Sequence[Program] = ()
    if batch.programs:
        programs = await in_thread(tenancy, lambda: session.context.programs_of(batch))
    if len(batch.instructions) > _FEW_INSTRUCTIONS or encoded_bytes > _FEW_SIGNATURE_BYTES:
        plans = tenancy.plans
        signatures = {bytes(x.signature) for x in batch.instructions} - _NULLS
        new = [x for x in signatures if x not in plans]
        if sum(map(len, new)) > _FEW_SIGNATURE_BYTES:
            planned = await in_thread(tenancy, lambda: {x: plans[x] for x in new})
            session.submit(batch, encoded_bytes, planned, programs)
            return
        await asyncio.sleep(0)
    session.submit(batch, encoded_bytes, None, programs)
