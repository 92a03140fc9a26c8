"""Times the contenders of a row in turn, and checks that their results agree."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import opwire
from benchmarks.floor import PEAK_FLOPS, flops_of, kernel_seconds, moving, peak_product
from benchmarks.peers.local import PYTORCH

OPWIRE = "opwire"
# Not a contender, but the float64 result, for rows on which a peer itself is too far off.
EXACT = "exact"
# Timed, but no peer: something that only moves the work's bytes, or does its multiply-adds.
FLOOR = "floor"
# The part of one call's time that the server spends in kernels, or all of a model's.
KERNELS = "kernels"
# A row that the peer finishes sooner is mostly the round trip.
COUNTED_SECONDS = 0.0002
TURN_SECONDS = 0.08
# Long enough for the last contender's threads to stop spinning.
REST_SECONDS = 0.04

# Each does the work once, to the end, and returns a result or a tuple of them.
Contenders = dict[str, Callable[[], Any]]


@dataclass(frozen=True)
class SelfTimed:
    """A contender in another process, which holds the clock so that reaching it does not count."""

    run: Callable[[], Any]
    # Does the work once, and returns how long that took.
    seconds: Callable[[], float]
    # Whether `seconds` takes a whole turn instead, and returns its median.
    whole_turn: bool = False

    def __call__(self) -> Any:
        return self.run()


@dataclass(frozen=True)
class Row:
    family: str
    problem: str
    # Called only if the row is chosen, so that one row's operands are in memory at a time.
    prepare: Callable[[], Contenders]
    # The largest difference allowed, relative to the result's largest element.
    tolerance: float = 1e-4

    @property
    def is_product(self) -> bool:
        return bool(re.match(r"(kdnn\.)?((de)?conv|matmul|inner_product)", self.family))


Rows = Iterator[Row]


@dataclass(frozen=True)
class Result:
    row: Row
    seconds: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min(
            (name for name in self.seconds if name not in (OPWIRE, FLOOR, KERNELS)),
            key=self.seconds.__getitem__,
        )

    @property
    def speedup(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OPWIRE]


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Finished:
    """opwire's contender: `function` on resident operands, and the wait for it."""

    def __init__(self, function: Callable[..., Any], *arrays: Any) -> None:
        self.function = function
        self.operands = [opwire.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]

    def __call__(self) -> Any:
        result = self.function(*self.operands)
        opwire.synchronize()
        return result


def measure(row: Row, rounds: int) -> Result:
    contenders = row.prepare()
    _require_agreement(row, contenders)
    contenders.pop(EXACT, None)
    ours, floor = contenders[OPWIRE], contenders.pop(FLOOR, None)
    timers = {name: partial(turn_seconds, run) for name, run in contenders.items()}
    result = Result(row, in_turns(timers, rounds))
    if result.speedup >= 1 or result.seconds[result.best_peer] < COUNTED_SECONDS:
        return result
    is_one_call = isinstance(ours, Finished)
    if floor is None and is_one_call:
        is_float32 = all(x.dtype == opwire.float32 for x in _tensors_in(ours.operands))
        flops = flops_of(contenders[PYTORCH]) if row.is_product and is_float32 else 0
        floor = floor_of(_bytes_in(ours.operands), _bytes_in(ours()), flops)
    if floor is not None:
        kernels = partial(kernel_seconds, ours) if is_one_call else timers[OPWIRE]
        result.seconds.update(
            in_turns({KERNELS: kernels, FLOOR: partial(turn_seconds, floor)}, rounds)
        )
    return result


def floor_of(read: int, written: int, flops: int) -> SelfTimed:
    """The longer of the times to move these bytes and to do this much float32 arithmetic."""
    move = moving(read, written)

    def seconds() -> float:
        return max(turn_seconds(move), flops and flops / PEAK_FLOPS * turn_seconds(peak_product()))

    return SelfTimed(move, seconds, whole_turn=True)


def _tensors_in(values: Any) -> list[opwire.Tensor]:
    parts = values if isinstance(values, tuple | list) else [values]
    return [x for x in parts if isinstance(x, opwire.Tensor)]


def _bytes_in(values: Any) -> int:
    return sum(x.nbytes for x in _tensors_in(values))


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    turns: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(REST_SECONDS)
            turns[name].append(timer())
    return {name: statistics.median(times) for name, times in turns.items()}


def turn_seconds(run: Callable[[], Any], turn: float = TURN_SECONDS) -> float:
    if isinstance(run, SelfTimed) and run.whole_turn:
        return run.seconds()
    times: list[float] = []
    end = time.perf_counter() + turn
    while len(times) < 3 or time.perf_counter() < end:
        times.append(run.seconds() if isinstance(run, SelfTimed) else _seconds(run))
    return statistics.median(times)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _as_arrays(result: Any) -> list[np.ndarray]:
    parts = result if isinstance(result, tuple | list) else [result]
    # PyTorch cannot hand NumPy a bfloat16 tensor.
    return [np.asarray(x.double().cpu() if hasattr(x, "double") else x, np.float64) for x in parts]


def _require_agreement(row: Row, contenders: Contenders) -> None:
    ours = _as_arrays(contenders[OPWIRE]())
    for name in [EXACT] if EXACT in contenders else contenders.keys() - {OPWIRE, FLOOR}:
        for got, expected in zip(ours, _as_arrays(contenders[name]()), strict=True):
            allowed = row.tolerance * np.abs(expected).max(initial=0)
            note = f"{row.family} {row.problem}: opwire and {name} disagree"
            # NumPy's own check takes seconds on the largest results, so it only explains.
            if got.shape != expected.shape or not np.abs(got - expected).max(initial=0) <= allowed:
                np.testing.assert_allclose(got, expected, 0, allowed, err_msg=note, strict=True)
