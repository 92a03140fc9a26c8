"""Checks each distinct signature once, and keeps the kernel's plan for it."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import numpy as np

from opwire.prims import dtypes
from opwire.prims.core import Kind
from opwire.prims.layout import MAX_ELEMENTS, Layout
from opwire.prims.work import work_of
from opwire.wire.calls import Call
from opwire.wire.errors import InvalidRequestError, LimitError, NotFoundError
from opwire.wire.messages import MAX_SIGNATURE_BYTES, Signature
from opwire_kernels.device import Device
from opwire_kernels.fusion import Fusion
from opwire_kernels.table import Plan, is_served
from opwire_service.engine.memory.account import Account
from opwire_service.engine.planning.signatures import REPLAY

# Work this small finishes sooner than it could be handed to a worker.
SMALL_BYTES = 64 * 1024
_SMALL_WORK = 2**21
# A hand-off would still add a good part to these. The bound on work holds whatever the values are.
_QUICK_SECONDS, _QUICK_WORK = 0.002, 2**30
# A call that was taken for quick and ran this many times longer depends on its values.
_OVERRUN = 16
# A call with no larger a result gains less by fusion than its own step costs, and joins a stretch.
_LIGHT_BYTES, _LIGHT_SCRATCH = 512 * 1024, 16 * 2**20
# Nor may it be so long that the status page should show it running.
_LIGHT_WORK = 2**27
# A stretch is quick if each call is small, or is plain arithmetic that takes no more than this.
_BRIEF_BYTES, _BRIEF_WORK = 8 * 2**20, 2**25
_MOST_CACHED_BYTES = 64 * 2**20
# About what a plan's objects take, besides its tables, and for each byte of its signature.
PLAN_BYTES, _BYTES_PER_SIGNATURE_BYTE = 4096, 8
# How many different runs are looked for after one signature.
_MOST_RUNS = 8
# A longer fusion is named by each of its operators once.
_MOST_NAMES = 8

_decode_json = msgspec.json.Decoder(Signature).decode
_decode_msgpack = msgspec.msgpack.Decoder(Signature).decode


class Usage:
    """How much a tenant has used one primitive."""

    __slots__ = ("calls", "in_stretches", "seconds")

    def __init__(self) -> None:
        # Of the calls that were steps of their own.
        self.calls = 0
        self.seconds = 0.0
        # The other calls and their nanoseconds, which C adds to.
        self.in_stretches = np.zeros(2, np.int64)

    def totals(self) -> tuple[int, float]:
        """All its calls, and their seconds."""
        calls, nanoseconds = self.in_stretches.tolist()
        return self.calls + calls, self.seconds + nanoseconds / 1e9


class Pace:
    """Whether a call that is not small is quick enough to run on arrival, by its last run."""

    __slots__ = ("quick", "quick_seconds", "usage")

    def __init__(self, usage: Usage, quick_seconds: float) -> None:
        self.usage = usage
        self.quick_seconds = quick_seconds
        self.quick = False

    def note(self, seconds: float, *, on_arrival: bool) -> None:
        if on_arrival and seconds > _OVERRUN * self.quick_seconds:
            self.quick_seconds = 0
        self.quick = seconds < self.quick_seconds


class Role(Enum):
    """What a step can be in a fusion."""

    PRODUCER = auto()
    OP = auto()
    REDUCTION = auto()
    WRITE = auto()


_ROLES = {Kind.PRODUCT: Role.PRODUCER, Kind.REDUCTION: Role.REDUCTION}


class Planned(NamedTuple):
    # For a fusion, the costliest of its calls.
    call: Call
    # None for `copy_into`, which the engine carries out itself, and for a declined fusion.
    plan: Plan | None
    small: bool
    pace: Pace
    cached_bytes: int
    name: str
    # In multiply-adds.
    work: int
    role: Role | None
    # What it runs on a tape, whether it may join a stretch, and whether it is sure to be quick.
    routine: object = None
    light: bool = False
    brief: bool = False
    # The signatures of the remembered runs that begin with it, the longest first.
    runs: Sequence[list[bytes]] = ()


# A replay has no plan of its own. This keeps its place among those of a batch's calls.
_OF_A_REPLAY = Planned(cast(Call, None), None, False, Pace(Usage(), 0), 0, "replay", 0, None)


class Run(NamedTuple):
    """The one op that several calls in a row became. It counts buffers as their `Linked` does."""

    planned: Planned
    plan: Plan
    routine: object
    places: bytes
    # The given buffer whose block the result takes.
    donor: int | None
    # The given buffer that may be prepacked, with the layout and the offset of its view.
    weight: tuple[int, Layout, int] | None
    cached_bytes: int = 0


_Entry = TypeVar("_Entry", Planned, Run)


class Plans(dict[Any, Any]):
    """One tenant's planned calls, by signature or fusion, and its remembered runs.

    Looking up a new signature plans it.
    """

    def __init__(self, device: Device, account: Account, work_limit: float) -> None:
        self.usage: defaultdict[str, Usage] = defaultdict(Usage)
        self.device = device
        self.fusions_planned = 0
        self._account = account
        self._work_limit = work_limit
        self._lock = threading.Lock()
        self._cached_bytes = 0

    def __missing__(self, encoded: bytes) -> Planned:
        return _OF_A_REPLAY if encoded == REPLAY else self._keep(encoded, self._plan(encoded))

    def fused(self, fusion: Fusion, parts: Sequence[Planned]) -> Planned:
        return self.get(fusion) or self._keep(fusion, self._plan_fusion(fusion, parts))

    def run(self, key: tuple[object, ...]) -> Run | None:
        return self.get(key)

    def remember(
        self, key: tuple[object, ...], run: Run, first: Planned, signatures: list[bytes]
    ) -> None:
        """`first` is the plan of the first of the run's `signatures`."""
        # It keeps its plan and its key alive, whatever else is dropped.
        size = run.planned.cached_bytes + sum(len(x) for x in key if isinstance(x, bytes))
        self._keep(key, run._replace(cached_bytes=size))
        if isinstance(runs := first.runs, list) and signatures not in runs:
            runs[:] = sorted([signatures, *runs][:_MOST_RUNS], key=len, reverse=True)

    def _keep(self, key: object, entry: _Entry) -> _Entry:
        with self._lock:
            if self.setdefault(key, entry) is entry:
                self._charge(entry.cached_bytes)
        self.trim(min(self._account.limit // 16, _MOST_CACHED_BYTES))
        return entry

    def trim(self, keep: int = 0) -> None:
        """Drop the oldest plans until they take `keep` bytes."""
        with self._lock:
            while self._cached_bytes > keep:
                self._charge(-self.pop(next(iter(self))).cached_bytes)

    def _charge(self, nbytes: int) -> None:
        self._cached_bytes += nbytes
        self._account.charge(nbytes)

    def _plan(self, encoded: bytes) -> Planned:
        call = _checked_call(encoded)
        if not is_served(call.primitive):
            raise NotFoundError(f"{call.primitive.name} has no kernel; send its composite form")
        work = work_of(call.primitive, call.inputs, call.outputs, call.attrs)
        plan = None
        if work > self._work_limit:
            plan = self._refusal(work)
        elif not call.primitive.writes:
            plan = self.device.plan(call.primitive, call.inputs, call.outputs, call.attrs)
        touched = sum(layout.nbytes for layout in (*call.inputs, *call.outputs))
        touched += plan.temporaries + plan.scratch if plan else 0
        size = PLAN_BYTES + _BYTES_PER_SIGNATURE_BYTE * len(encoded) + (plan.tables if plan else 0)
        small = touched <= SMALL_BYTES and work <= _SMALL_WORK
        name, role = call.primitive.name, self._role(call) if work <= self._work_limit else None
        pace, routine = self._pace(name, work), None
        if (linker := self.device.linker) and work <= self._work_limit and _is_linkable(call):
            routine = linker.routine(plan, call.inputs, call.outputs, pace.usage.in_stretches)
        light = bool(routine) and work <= _LIGHT_WORK and _is_light(call, plan, role)
        is_plain = call.primitive.fuses and all(x.dtype in dtypes.FLOATING for x in call.outputs)
        brief = small or (is_plain and touched <= _BRIEF_BYTES and work <= _BRIEF_WORK)
        return Planned(call, plan, small, pace, size, name, work, role, routine, light, brief, [])

    def _role(self, call: Call) -> Role | None:
        if len(call.outputs) != 1 or not all(x.size for x in (*call.inputs, *call.outputs)):
            return None
        if self.device.is_op(call.primitive, call.inputs, call.outputs[0]):
            return Role.OP
        return _ROLES.get(call.primitive.kind) if call.primitive.fuses else None

    def _pace(self, name: str, work: int) -> Pace:
        return Pace(self.usage[name], _QUICK_SECONDS if work <= _QUICK_WORK else 0)

    def _plan_fusion(self, fusion: Fusion, parts: Sequence[Planned]) -> Planned:
        self.fusions_planned += 1
        plan = self.device.plan_fusion(fusion)
        stages = [stage for stage in (fusion.producer, fusion.reduction) if stage]
        names = [op.primitive.name for op in fusion.ops]
        if len(names) > _MOST_NAMES:
            names = list(dict.fromkeys(names))
        if fusion.producer:
            names.insert(0, fusion.producer.primitive.name)
        if fusion.reduction:
            names.append(fusion.reduction.primitive.name)
        # The metrics count it under its producer or its reduction, or else its first op.
        work = sum(part.work for part in parts)
        pace = self._pace((stages or fusion.ops)[0].primitive.name, work)
        small = all(part.small for part in parts) and work <= _SMALL_WORK
        size = PLAN_BYTES * (1 + len(parts) // 8) + (plan.tables if plan else 0)
        role = None if stages else Role.OP
        call = max(parts, key=lambda part: part.work).call
        return Planned(call, plan, small, pace, size, "+".join(names), work, role)

    def _refusal(self, work: int) -> Plan:
        """A plan that fails as a kernel would, so that the rest of the batch still runs."""
        message = (
            f"takes about {work:.2g} operations, and the server allows {self._work_limit:.2g} in "
            "one call; split the work"
        )

        def refuse(*_: object, out: object) -> None:
            raise LimitError(message)

        return Plan(refuse)


def _is_linkable(call: Call) -> bool:
    """Views with strides past the size of any buffer would overflow the linker's integers."""
    return all(x.highest - x.lowest < MAX_ELEMENTS for x in call.inputs)


def _is_light(call: Call, plan: Plan | None, role: Role | None) -> bool:
    if plan is None:
        return sum(x.nbytes for x in call.inputs) <= 2 * _LIGHT_BYTES  # targets and sources
    fusable = call.inputs if role in (Role.OP, Role.REDUCTION) else ()
    return (
        all(x.nbytes <= _LIGHT_BYTES for x in (*fusable, *call.outputs))
        and plan.scratch <= _LIGHT_SCRATCH
        and plan.temporaries < SMALL_BYTES
    )


def _checked_call(encoded: bytes) -> Call:
    if len(encoded) > MAX_SIGNATURE_BYTES:
        raise LimitError(f"a signature has {len(encoded)} bytes; the most is {MAX_SIGNATURE_BYTES}")
    try:
        # A signature is a map, and no msgpack map starts with this byte.
        signature = (_decode_json if encoded.startswith(b"{") else _decode_msgpack)(encoded)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"malformed signature: {error}") from None
    try:
        return Call.from_signature(signature)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{signature.op[:100]}: {error}") from None
