"""The thread that sends what an idle program has left queued, and keeps its lease alive."""

import atexit
import os
import threading
import time

from opwire.runtime.batcher import Batcher
from opwire.wire.errors import OpwireError

_TICK_SECONDS = 0.002
# Each tick takes the GIL from a busy program. So ticks are slow while the program sends its own
# batches, unless it has lately left some work for this thread to send.
_SLOW_TICK_SECONDS, _LATELY_SECONDS = 0.03, 1.0
_DOZE_SECONDS = 0.1
_TICKS_BEFORE_DOZING = 100
_RETRY_SECONDS = 1.0
# Proxies commonly drop a connection that is silent for a minute.
_LONGEST_SILENCE = 20.0
# No other work uses it, so a heartbeat never queues behind a long operator.
_HEARTBEAT_STREAM = 0

# Each stays until its transport has closed, which may be after its context has been collected.
_tended: set[Batcher] = set()


def start_heartbeat(batcher: Batcher) -> None:
    _tended.add(batcher)
    threading.Thread(target=_tend, args=(batcher,), name="opwire-heartbeat", daemon=True).start()


def _tend(batcher: Batcher) -> None:
    transport = batcher.transport
    silence = min(transport.info.lease / 4, _LONGEST_SILENCE)
    idle_ticks, flushed_at = 0, 0.0
    while batcher.closed is None:
        sent_before, had_unsent = batcher.last_sent, batcher.has_unsent
        if idle_ticks < _TICKS_BEFORE_DOZING:
            now = time.monotonic()
            is_slow = now - sent_before < _SLOW_TICK_SECONDS and now - flushed_at > _LATELY_SECONDS
            time.sleep(_SLOW_TICK_SECONDS if is_slow else _TICK_SECONDS)
        else:
            batcher.dozing = True
            batcher.wake.wait(_DOZE_SECONDS)
            batcher.wake.clear()
        idle_ticks = 0 if batcher.has_unsent or batcher.last_sent != sent_before else idle_ticks + 1
        try:
            if had_unsent and batcher.last_sent == sent_before:
                if batcher.has_unsent_calls and time.monotonic() - sent_before > _SLOW_TICK_SECONDS:
                    flushed_at = time.monotonic()
                batcher.flush()
            elif time.monotonic() - batcher.last_sent > silence:
                transport.receive(batcher.send(_HEARTBEAT_STREAM), _DOZE_SECONDS)
        except OpwireError:
            # The program meets the same error at its next call, where it can be handled.
            time.sleep(_RETRY_SECONDS)
    transport.close()
    _tended.discard(batcher)


@atexit.register
def _close_all() -> None:
    for batcher in list(_tended):
        batcher.close("the program is exiting")
        batcher.transport.close()


def _abandon_all() -> None:
    while _tended:
        _tended.pop().abandon_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
