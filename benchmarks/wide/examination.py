"""Times one function at several sizes against its peers, and lists what is wrong with it."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import opwire
from benchmarks.harness import COUNTED_SECONDS, REST_SECONDS
from benchmarks.wide.routes import Route, Run, Shapes, Subject, elements, shapes_of
from benchmarks.wide.scaling import (
    Arguments,
    Stretch,
    found,
    retyped,
    scattered,
    stretches,
)

# Elements read and written by a large call.
LARGE = 1_500_000
ALLOWED_RATIO = 2
# A call that takes this long is grown no further, and one that takes the second is given up.
SLOW_SECONDS, HUNG_SECONDS = 0.05, 5.0
# An oracle that needs longer is a loop in Python, and no peer.
PEER_SECONDS = 0.1
# A call that seems too slow in a short turn gets a longer one, once the peer's threads have slept.
TURN_SECONDS, SECOND_TURN_SECONDS = 0.004, 0.03


class Overdue(BaseException):
    """Not an `Exception`, so that nothing on the way takes it for a refusal."""


class Offence(NamedTuple):
    ratio: float
    call: str
    finding: str


@dataclass
class Findings:
    offences: list[Offence] = field(default_factory=list)
    scaled: bool = False
    has_peer: bool = False


class _Size(NamedTuple):
    arguments: Arguments
    work: int


class _Timing(NamedTuple):
    # Beyond the route's own cost of a call.
    seconds: float
    peer_seconds: float | None
    peak_bytes: int


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        raise Overdue

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _once(run: Run, limit: float) -> tuple[Any, float]:
    with _within(limit):
        start = time.perf_counter()
        return run(), time.perf_counter() - start


def best_seconds(run: Run, limit: float = HUNG_SECONDS, turn: float = TURN_SECONDS) -> float:
    times: list[float] = []
    end = time.perf_counter() + turn
    while time.perf_counter() < end or (len(times) < 3 and sum(times) < SLOW_SECONDS):
        times.append(_once(run, limit)[1])
    return min(times)


def _described(arguments: Arguments) -> str:
    arrays = found(arguments, np.ndarray)
    shapes = ", ".join("×".join(map(str, x.shape)) or "()" for x in arrays[:3])
    gaps = ", strided" * any(not x.flags.c_contiguous for x in arrays)
    return f"{arrays[0].dtype} {shapes}{gaps}" if arrays else str(arguments[0])[:40]


class Examination:
    def __init__(self, route: Route, subject: Subject, trip: float) -> None:
        self._route, self._subject, self._trip = route, subject, trip
        self._peers = dict(subject.peers)
        self._findings = Findings()

    def run(self) -> Findings:
        """Raises if the function refuses its own sample, and `Overdue` if it hangs."""
        samples = self._subject.samples()[:3]
        sample, sizes = next(self._scalable(samples), (samples[0], None))
        self._compare(sample)
        if sizes:
            self._findings.scaled = True
            tenth, large = sizes
            self._check_growth(tenth, large)
            first, *others = self._subject.dtypes
            variants = [scattered(large.arguments)]
            variants += [retyped(large.arguments, first, dtype) for dtype in _spread(others)]
            for variant in variants:
                with _refusal_allowed():
                    self._compare(variant)
        return self._findings

    def _scalable(self, samples: list[Arguments]) -> Iterator[tuple[Arguments, list[_Size]]]:
        for sample in samples:
            for stretch in stretches(sample):
                sizes = None
                with _refusal_allowed():
                    sizes = self._grown(sample, stretch)
                if sizes:
                    yield sample, sizes

    def _grown(self, sample: Arguments, stretch: Stretch) -> list[_Size] | None:
        """The sample at about a tenth of large, and large. Steps are short: work may be cubic."""
        factor, (size, seconds) = 3, self._tried(stretch.applied(sample, 3))
        power = 2.0
        while size.work < LARGE / 2 and seconds < SLOW_SECONDS:
            step = min((LARGE / max(size.work, 1)) ** (1 / power), 30 ** (1 / power))
            earlier, factor = (factor, size.work), max(int(factor * step) | 1, factor + 2)
            size, seconds = self._tried(stretch.applied(sample, factor))
            if size.work <= earlier[1]:
                return None
            power = max(math.log(size.work / max(earlier[1], 1), factor / earlier[0]), 1)
        smaller = max(round(factor / 10 ** (1 / power)), 1) | 1
        return [self._tried(stretch.applied(sample, smaller))[0], size]

    def _tried(self, arguments: Arguments) -> tuple[_Size, float]:
        result, seconds = _once(self._route.prepare(self._subject, arguments), HUNG_SECONDS)
        self._route.release()
        return _Size(arguments, elements(arguments, self._route.shapes(result))), seconds

    def _compare(self, arguments: Arguments, *, memory: bool = False) -> _Timing:
        run = self._route.prepare(self._subject, arguments)
        shapes = self._route.shapes(_once(run, HUNG_SECONDS)[0])
        seconds = max(best_seconds(run) - self._trip, 0)
        peak = self._route.peak_bytes(run) if memory else 0
        peers = dict(self._peer_times(arguments, shapes, TURN_SECONDS))
        if peers and seconds > ALLOWED_RATIO * max(min(peers.values()), COUNTED_SECONDS):
            time.sleep(REST_SECONDS)
            seconds = max(best_seconds(run, turn=SECOND_TURN_SECONDS) - self._trip, 0)
            time.sleep(REST_SECONDS)
            peers |= self._peer_times(arguments, shapes, SECOND_TURN_SECONDS)
        self._route.release()
        if not peers:
            return _Timing(seconds, None, peak)
        self._findings.has_peer = True
        peer = min(peers, key=peers.__getitem__)
        ratio = seconds / max(peers[peer], COUNTED_SECONDS)
        finding = f"{seconds * 1e3:.3g} ms, and {peer} {peers[peer] * 1e3:.3g} ms"
        self._note(ratio, arguments, finding)
        return _Timing(seconds, peers[peer], peak)

    def _peer_times(
        self, arguments: Arguments, shapes: Shapes, turn: float
    ) -> Iterator[tuple[str, float]]:
        for name, peer in list(self._peers.items()):
            try:
                run = peer(arguments)
                # A namesake whose results have other shapes is another function.
                if shapes_of(_once(run, PEER_SECONDS)[0]) == shapes:
                    yield name, best_seconds(run, PEER_SECONDS, turn)
            except Overdue:
                del self._peers[name]
            except Exception:
                continue

    def _check_growth(self, tenth: _Size, large: _Size) -> None:
        before, after = (self._compare(x.arguments, memory=True) for x in (tenth, large))
        work = allowed = large.work / tenth.work
        if before.peer_seconds and after.peer_seconds:
            # A product's or a factorisation's work outgrows its operands, for the peer too.
            allowed = max(work, after.peer_seconds / before.peer_seconds)
        time_growth = after.seconds / max(before.seconds, self._trip)
        memory_growth = after.peak_bytes / max(before.peak_bytes, 2**16)
        for kind, growth, bound in (
            ("time", time_growth, allowed),
            ("memory", memory_growth, work),
        ):
            finding = f"{kind} grew {growth:.0f} times for {work:.0f} times the elements"
            self._note(growth / bound, large.arguments, finding)

    def _note(self, ratio: float, arguments: Arguments, finding: str) -> None:
        if ratio > ALLOWED_RATIO:
            self._findings.offences.append(Offence(ratio, _described(arguments), finding))


def _spread(others: list[np.dtype]) -> list[np.dtype]:
    """One dtype of each kind and width that kernels tend to treat apart."""
    return list({(x.kind, x.itemsize > 2 and x.kind == "f"): x for x in others[::-1]}.values())


@contextmanager
def _refusal_allowed() -> Iterator[None]:
    """A guessed size or dtype may be one that the function does not take."""
    try:
        yield
    except opwire.ContextLostError:
        raise
    except Exception:
        with suppress(opwire.OpwireError):
            opwire.synchronize()  # so that no later call inherits an error
