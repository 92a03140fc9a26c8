"""Moves tensors between a group's ranks: inside their server if they share one, else over Gloo.

Every wait for another rank is a call of Gloo's, in the client. So no server waits for a rank, and
Gloo notices one that dies.
"""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch.distributed as dist

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.sharing import share, shared
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.layout import dense
from opwire.runtime.context import Context
from opwire.torch.tensors import host_tensor
from opwire.wire.errors import OpwireError
from opwire.wire.pieces import Array

_FOLDS = {
    "AVG": prims.add,
    "BAND": prims.bitwise_and,
    "BOR": prims.bitwise_or,
    "BXOR": prims.bitwise_xor,
    "MAX": prims.maximum,
    "MIN": prims.minimum,
    "PRODUCT": prims.multiply,
    "SUM": prims.add,
}
_SUMMED_BY_GLOO = (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64)
# Gloo's tags from here on are the device's: two for each of the program's, and one below them.
_FIRST_TAG = 2**30
_NOTE_BYTES, _NOTE_BYTES_FOR_A_RANK = 768, 48
_REASON_BYTES = 200


class Span(NamedTuple):
    """Some elements of a flat tensor."""

    start: int
    size: int

    def of(self, flat: Any) -> Any:
        return flat[self.start : self.start + self.size]


NOTHING = Span(0, 0)


class _Note(msgspec.Struct, array_like=True):
    """What a rank tells the others before any tensor moves."""

    context: str
    # The collective and its dtype, on which all must agree.
    call: str
    # Its tensor's number of elements, each rank's span of them, and how many it expects of each.
    size: int
    spans: list[Span] = []
    wanted: list[int] = []
    # What the others' contexts know its tensor by, if it could be shared.
    handle: int | None = None
    failure: bytes = b""


class Peers:
    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self.rank: int = gloo.rank()
        self.size: int = gloo.size()
        # The ranks' contexts in the last collective, and whether sharing among them may work.
        self._context: Context | None = None
        self._members: list[str] = []
        self._is_near = False
        self._far_contexts: set[tuple[str, str]] = set()

    def exchange(
        self, name: str, data: Tensor, spans: list[Span], wanted: list[int], timeout: int
    ) -> dict[int, Tensor]:
        """Give each rank its span of `data`. Returns the pieces for this one, by their senders."""
        return self._pieces(data, *self._meet(name, data, spans, wanted, timeout))

    def reduce(
        self, name: str, data: Tensor, spans: list[Span], reduction: str, timeout: int
    ) -> Tensor | None:
        """This rank's span of all ranks' `data` combined, or None if that is empty."""
        if reduction not in _FOLDS or (reduction == "AVG" and data.dtype not in dtypes.INEXACT):
            raise ValueError(f"{name}: ReduceOp.{reduction} is not supported for {data.dtype}")
        own, wide = spans[self.rank], dtypes.accumulator(data.dtype)
        met = self._meet(f"{name} by {reduction}", data, spans, [own.size] * self.size, timeout)
        # From three ranks on, summing on the way means that each uploads one tensor and not all.
        is_sum = _FOLDS[reduction] is prims.add and wide in _SUMMED_BY_GLOO
        if is_sum and self.size > 2 and (host := met[1]) is not None:
            host = host.astype(wide, copy=False)
            self._gloo.allreduce([host_tensor(host)]).wait()
            if reduction == "AVG":
                host /= self.size
            return xp.asarray(own.of(host), data.dtype, device=data.device) if own.size else None
        pieces = self._pieces(data, *met)
        if not pieces:
            return None
        # In the order of the ranks, so that all get the same bits.
        widened = (cast(pieces[rank], wide) for rank in range(self.size))
        result = functools.reduce(functools.partial(bind, _FOLDS[reduction]), widened)
        if reduction == "AVG":
            result = bind(prims.divide, result, scalar(self.size, wide))
        return cast(result, data.dtype)

    def send(self, x: Tensor, rank: int, tag: int) -> None:
        asking, answering = self._tags(rank, tag)
        theirs = self._receive_note(rank, asking)
        note, host = _note_on("send", x), None
        pair = (note.context, theirs.context)
        try:
            if (note.call, note.size) == (theirs.call, theirs.size) and x.size:
                if pair not in self._far_contexts:
                    note.handle = share(x, [theirs.context])
                if note.handle is None:
                    self._far_contexts.add(pair)
                    host = x.numpy()
        except OpwireError as error:
            note.failure = _reason(error)
            raise
        finally:
            self._gloo.send([self._encoded(note)], rank, answering).wait()
        _require_same_message(note, theirs)
        if host is not None:
            self._gloo.send([_bytes(host)], rank, answering).wait()

    def receive(self, like: Tensor, rank: int, tag: int) -> Tensor | None:
        asking, answering = self._tags(rank, tag)
        note = _note_on("send", like)
        self._gloo.send([self._encoded(note)], rank, asking).wait()
        theirs = self._receive_note(rank, answering)
        _require_no_failure(rank, theirs)
        _require_same_message(theirs, note)
        if not like.size:
            return None
        if theirs.handle is not None:
            return shared(like.device, theirs.handle, dense(like.dtype, like.shape))
        self._gloo.recv([_bytes(host := np.empty(like.size, like.dtype))], rank, answering).wait()
        return xp.asarray(host, device=like.device)

    def _meet(
        self, name: str, data: Tensor, spans: list[Span], wanted: list[int], timeout: int
    ) -> tuple[list[_Note], Array | None, dict[int, Tensor]]:
        """The ranks' notes; this one's data, if it has to travel; and those that others shared.

        Each rank gets ready on the guess that nobody has changed contexts, so one round of notes
        is enough. They all see the same notes, and so all try again or all raise.
        """
        context = data.device
        takers = [rank for rank, span in enumerate(spans) if span.size and rank != self.rank]
        while True:
            note, host, failure = _note_on(name, data, spans, wanted), None, None
            try:
                if context is self._context and self._is_near and takers:
                    note.handle = share(data, [self._members[rank] for rank in takers])
                elif context is self._context and not self._is_near and any(x.size for x in spans):
                    host = data.numpy().reshape(-1)
            except OpwireError as error:
                failure, note.failure = error, _reason(error)
            notes = self._all_notes(note, timeout)
            # Each of these frees its handle, whatever happens next.
            given = {
                rank: shared(self._context, x.handle, dense(data.dtype, (x.size,)))
                for rank, x in enumerate(notes)
                if self._context and x.handle and rank != self.rank and x.spans[self.rank].size
            }
            if failure is not None:
                raise failure
            _require_agreement(notes)
            if (members := [x.context for x in notes]) != self._members:
                self._context, self._members, self._is_near = context, members, True
            elif self._is_near and any(map(_was_not_shared, enumerate(notes))):
                self._is_near = False
            else:
                return notes, host, given

    def _pieces(
        self, data: Tensor, notes: list[_Note], host: Array | None, given: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        own = notes[self.rank]
        pieces = {rank: notes[rank].spans[self.rank].of(x) for rank, x in given.items()}
        if not self._is_near:
            others, tag = [x for x in range(self.size) if x != self.rank], _FIRST_TAG - 1
            landings = {x: np.empty(own.wanted[x], data.dtype) for x in others if own.wanted[x]}
            transfers = [self._gloo.recv([_bytes(x)], rank, tag) for rank, x in landings.items()]
            for rank in others:
                if (span := own.spans[rank]).size:
                    transfers.append(self._gloo.send([_bytes(span.of(host))], rank, tag))
            for transfer in transfers:
                transfer.wait()
            pieces = {rank: xp.asarray(x, device=data.device) for rank, x in landings.items()}
        if (span := own.spans[self.rank]).size:
            pieces[self.rank] = span.of(data.reshape(-1))
        return pieces

    def _all_notes(self, note: _Note, timeout: int) -> list[_Note]:
        """`timeout` is in milliseconds. A negative one stands for the group's."""
        if self.size == 1:
            return [note]
        landings = [self._blank() for _ in range(self.size)]
        work = self._gloo.allgather([list(map(host_tensor, landings))], [self._encoded(note)])
        work.wait(timedelta(milliseconds=max(timeout, 0)))
        return list(map(_decoded, landings))

    def _receive_note(self, rank: int, tag: int) -> _Note:
        self._gloo.recv([host_tensor(landing := self._blank())], rank, tag).wait()
        return _decoded(landing)

    def _blank(self) -> Array:
        """Gloo's messages have a fixed size. JSON may end in spaces."""
        return np.full(_NOTE_BYTES + _NOTE_BYTES_FOR_A_RANK * self.size, ord(" "), np.uint8)

    def _encoded(self, note: _Note) -> Any:
        text, padded = np.frombuffer(msgspec.json.encode(note), np.uint8), self._blank()
        padded[: len(text)] = text
        return host_tensor(padded)

    def _tags(self, rank: int, tag: int) -> tuple[int, int]:
        if rank == self.rank or not 0 <= rank < self.size:
            raise ValueError(f"the peer is rank {rank}; expected another of {self.size} ranks")
        if not 0 <= tag < _FIRST_TAG // 2:
            raise ValueError(f"tag is {tag}; expected 0 to {_FIRST_TAG // 2 - 1}")
        return _FIRST_TAG + 2 * tag, _FIRST_TAG + 2 * tag + 1


def _note_on(name: str, x: Tensor, spans: Sequence[Span] = (), wanted: Sequence[int] = ()) -> _Note:
    return _Note(x.device.transport.info.id, f"{name} of {x.dtype}", x.size, [*spans], [*wanted])


def _decoded(landing: Array) -> _Note:
    return msgspec.json.decode(landing.data, type=_Note)


def _bytes(array: Array) -> Any:
    return host_tensor(array.reshape(-1).view(np.uint8))


def _reason(error: Exception) -> bytes:
    return str(error).encode()[:_REASON_BYTES]


def _was_not_shared(numbered: tuple[int, _Note]) -> bool:
    sender, note = numbered
    return not note.handle and any(x.size for rank, x in enumerate(note.spans) if rank != sender)


def _require_no_failure(rank: int, note: _Note) -> None:
    if note.failure:
        reason = note.failure.decode(errors="ignore")
        raise dist.DistBackendError(f"rank {rank} failed in {note.call}: {reason}")


def _require_agreement(notes: list[_Note]) -> None:
    for rank, note in enumerate(notes):
        _require_no_failure(rank, note)
        if note.call != notes[0].call:
            raise dist.DistBackendError(
                f"rank 0 called {notes[0].call}, but rank {rank} called {note.call}"
            )
        for taker, span in enumerate(note.spans):
            if span.size != (wanted := notes[taker].wanted[rank]):
                raise dist.DistBackendError(
                    f"{note.call}: rank {rank} gives {span.size} elements to rank {taker}, "
                    f"which expects {wanted}"
                )


def _require_same_message(sent: _Note, expected: _Note) -> None:
    if (sent.call, sent.size) != (expected.call, expected.size):
        raise dist.DistBackendError(
            f"a {sent.call} with {sent.size} elements met a recv that expects "
            f"a {expected.call} with {expected.size}"
        )
