"""`profile`: where the time went, in the client and in the engine."""

import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.runtime.sites import place_of
from opwire.runtime.transport import Ticket
from opwire.runtime.waits import Traffic, Wait
from opwire.wire.errors import OpwireError
from opwire.wire.messages import Timing


class OperatorTime(NamedTuple):
    calls: int
    seconds: float


class _Recording(list[Ticket]):
    """The batches that have no reply yet. Of the others it keeps the timings, not the data."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, Timing]] = []

    def append(self, ticket: Ticket) -> None:
        self.take_timings()
        super().append(ticket)

    def take_timings(self) -> None:
        waiting = []
        for ticket in self:
            if ticket.reply is None:
                waiting.append(ticket)
            else:
                self.steps += [(ticket.stream, step) for step in ticket.reply.timings]
        self[:] = waiting


class Profile:
    """Times each operator that a context queues inside the `with` block, on the engine's clock."""

    def __init__(self, context: Context) -> None:
        # Not only its batcher: a context closes once nothing refers to it.
        self._context: Context | None = context
        self._recording = _Recording()
        self._traffic = Traffic()
        self._seconds = 0.0

    def __enter__(self) -> Self:
        if self._context is None:
            raise RuntimeError("opwire.profile: this profile has ended; make another")
        batcher = self._context.batcher
        if batcher.recorded is not None:
            raise RuntimeError("opwire.profile: the context is being profiled already")
        batcher.set_options(profile=True)
        batcher.recorded, batcher.traffic = self._recording, self._traffic
        self._start = time.perf_counter()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._context is not None
        batcher, self._context = self._context.batcher, None
        self._seconds = time.perf_counter() - self._start
        try:
            try:
                batcher.set_options(profile=False)
            finally:
                batcher.recorded = batcher.traffic = None
            # After an exception nothing is waited for, and the work that has finished is kept.
            for ticket in list(self._recording) if kind is None else ():
                batcher.reply_to(ticket)
        except OpwireError:
            if kind is None:  # else it would hide the block's own exception
                raise
        finally:
            self._recording.take_timings()
            self._recording.clear()

    @property
    def steps(self) -> list[tuple[int, Timing]]:
        """Each step with its stream's number, in the order that they began."""
        return sorted(self._recording.steps, key=lambda pair: pair[1].start)

    @property
    def waits(self) -> list[Wait]:
        """Each wait for the server inside the block, in order."""
        return [Wait(place_of(site), seconds) for site, seconds in self._traffic.waits]

    @property
    def client_seconds(self) -> float:
        """The block's time, less its waits."""
        return max(self._seconds - sum(seconds for _, seconds in self._traffic.waits), 0.0)

    @property
    def server_seconds(self) -> float:
        return sum(step.seconds for _, step in self._recording.steps)

    @property
    def bytes_sent(self) -> int:
        return self._traffic.bytes_sent

    @property
    def bytes_received(self) -> int:
        """Those of the tensors that were read."""
        return self._traffic.bytes_received

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{self.table()}"

    def summary(self) -> str:
        """The client's time, the server's, the bytes, and the lines that waited longest."""
        by_place = defaultdict(list)
        for place, seconds in self.waits:
            by_place[place].append(seconds)
        rows = [
            f"client {1e3 * self.client_seconds:.3f} ms, server {1e3 * self.server_seconds:.3f} ms",
            f"{self.bytes_sent:,} bytes sent, {self.bytes_received:,} received",
            f"{'waits':>8}{'total ms':>12}  line" if by_place else "no waits",
        ]
        ranked = sorted(by_place.items(), key=lambda item: -sum(item[1]))
        rows += [f"{len(times):>8}{1e3 * sum(times):>12.3f}  {place}" for place, times in ranked]
        return "\n".join(rows)

    def operators(self) -> dict[str, OperatorTime]:
        """The calls and the time of each operator, the costliest first."""
        times = defaultdict(list)
        for _, step in self.steps:
            times[step.op].append(step.seconds)
        totals = {op: OperatorTime(len(seconds), sum(seconds)) for op, seconds in times.items()}
        return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))

    def table(self) -> str:
        operators = self.operators()
        total = sum(seconds for _, seconds in operators.values()) or 1
        width = max(map(len, ["operator", *operators]))
        rows = [f"{'operator':<{width}}{'calls':>10}{'total ms':>12}{'mean µs':>12}{'share':>8}"]
        rows += [
            f"{op:<{width}}{calls:>10}{1e3 * seconds:>12.3f}{1e6 * seconds / calls:>12.1f}"
            f"{seconds / total:>8.1%}"
            for op, (calls, seconds) in operators.items()
        ]
        return "\n".join(rows)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, a row for each stream, for Perfetto or chrome://tracing."""
        origin = min((step.start for _, step in self._recording.steps), default=0)
        trace = {"traceEvents": self.trace_events(origin)}
        Path(path).expanduser().write_bytes(msgspec.json.encode(trace))

    def trace_events(self, origin: float) -> list[dict[str, Any]]:
        """The events of that trace, timed from `origin` on the engine's clock."""
        steps = self.steps
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": n, "args": {"name": f"stream {n}"}}
            for n in sorted({stream for stream, _ in steps})
        ]
        spans = [
            {
                "ph": "X",
                "name": step.op,
                "pid": 0,
                "tid": stream,
                "ts": 1e6 * (step.start - origin),
                "dur": 1e6 * step.seconds,
                "args": {"queued at": place_of(step.site)},
            }
            for stream, step in steps
        ]
        return [*names, *spans]


def profile(device: Context | None = None) -> Profile:
    """Use as `with opwire.profile() as profile:`. Leaving the block waits for its work."""
    return Profile(device or current_context())
