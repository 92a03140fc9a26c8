"""`profile`: where the engine's time went."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from opwire.runtime.context import Context
from opwire.runtime.current import current_context
from opwire.runtime.sites import place_of
from opwire.runtime.transport import Ticket
from opwire.wire.messages import Timing


class OperatorTime(NamedTuple):
    calls: int
    seconds: float


class Profile:
    """Times each operator that a context queues inside the `with` block, on the engine's clock."""

    def __init__(self, context: Context) -> None:
        self._batcher = context.batcher
        self._tickets: list[Ticket] = []
        # Each step with its stream's number, once the block has ended.
        self.steps: list[tuple[int, Timing]] = []

    def __enter__(self) -> Self:
        if self._batcher.recorded is not None:
            raise RuntimeError("opwire.profile: the context is being profiled already")
        self._batcher.set_options(profile=True)
        self._batcher.recorded = self._tickets
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._batcher.set_options(profile=False)
        finally:
            self._batcher.recorded = None
        for ticket in self._tickets if kind is None else ():
            self.steps += [(ticket.stream, step) for step in self._batcher.reply_to(ticket).timings]
        self._tickets.clear()

    def __repr__(self) -> str:
        return self.table()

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
        rows = [f"{'operator':<24}{'calls':>8}{'total ms':>12}{'mean µs':>12}{'share':>8}"]
        rows += [
            f"{op:<24}{calls:>8}{1e3 * seconds:>12.3f}{1e6 * seconds / calls:>12.1f}"
            f"{seconds / total:>8.1%}"
            for op, (calls, seconds) in operators.items()
        ]
        return "\n".join(rows)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, a row for each stream, for Perfetto or chrome://tracing."""
        origin = min((step.start for _, step in self.steps), default=0)
        names = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": n, "args": {"name": f"stream {n}"}}
            for n in sorted({stream for stream, _ in self.steps})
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
            for stream, step in self.steps
        ]
        Path(path).expanduser().write_bytes(msgspec.json.encode({"traceEvents": names + spans}))


def profile(device: Context | None = None) -> Profile:
    """Use as `with opwire.profile() as profile:`. Leaving the block waits for its work."""
    return Profile(device or current_context())
