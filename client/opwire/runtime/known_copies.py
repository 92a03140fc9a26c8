"""What a client believes that its server has kept, and the batches that leave that out."""

import time
from collections import OrderedDict
from typing import Any, NamedTuple

from msgspec.structs import replace

from opwire.wire.contents import LEAST_KEPT_BYTES, MAX_COPIES, PREFIX_BYTES, digest_of
from opwire.wire.messages import Batch

_MOST_KNOWN = 2 * MAX_COPIES
_MOST_DOUBLINGS = 10
# On a link of more bytes a second, keeping an upload takes longer than sending it again would.
_FAST_LINK = 2e8
_MOST_FAST_BYTES = 2**30


class Abridged(NamedTuple):
    brief: Batch
    whole: Batch
    recalled_bytes: int


class KnownCopies:
    """A wrong belief costs time and never a value: the server refuses what it cannot recall."""

    def __init__(self, prefixes: bytes) -> None:
        self._misses = 0
        self._hopeful_at = 0.0
        self._fast_bytes = 0
        self.adopt(prefixes)

    def __contains__(self, digest: bytes) -> bool:
        return digest[:PREFIX_BYTES] in self._known

    @property
    def is_worthwhile(self) -> bool:
        """Whether to hash and keep the next large upload."""
        return self._fast_bytes < _MOST_FAST_BYTES

    def note_streamed(self, nbytes: int, seconds: float) -> None:
        self._fast_bytes = self._fast_bytes + nbytes if nbytes > _FAST_LINK * seconds else 0

    def adopt(self, prefixes: bytes) -> None:
        starts = range(0, len(prefixes), PREFIX_BYTES)
        self._known = OrderedDict.fromkeys(prefixes[at : at + PREFIX_BYTES] for at in starts)

    def note_sent(self, digest: bytes) -> None:
        if time.monotonic() >= self._hopeful_at:
            known = self._known
            known[digest[:PREFIX_BYTES]] = None
            if len(known) > _MOST_KNOWN:
                known.popitem(last=False)

    def note_miss(self) -> None:
        """A server with no room keeps nothing, so each miss lengthens the time of assuming so."""
        self._hopeful_at = time.monotonic() + 2 ** min(self._misses, _MOST_DOUBLINGS) - 1
        self._misses += 1
        self.adopt(b"")

    def abridge(self, batch: Batch) -> Abridged | None:
        """Digests in place of the constants that the server has. None if no constant is large."""
        calls: list[Any] = batch.calls  # as the batcher's tuples
        large = [
            (position, digest_of(data), len(data))
            for position, (_, inputs, _, _) in enumerate(calls)
            if inputs and type(data := inputs[-1]) is bytes and len(data) >= LEAST_KEPT_BYTES
        ]
        if not large:
            return None
        calls = list(calls)
        brief = replace(batch, calls=calls, keep=[], recall=[])
        recalled_bytes = 0
        for position, digest, size in large:
            if digest in self:
                signature, inputs, outputs, site = calls[position]
                calls[position] = (signature, [*inputs[:-1], digest], outputs, site)
                brief.recall.append(position)
                recalled_bytes += size
            else:
                brief.keep.append((position, digest))
                self.note_sent(digest)
        return Abridged(brief, replace(batch, keep=[x[:2] for x in large]), recalled_bytes)
