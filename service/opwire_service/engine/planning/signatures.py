"""The signatures that a client has numbered, so that it sends each of them once."""

from operator import attrgetter

from opwire.wire.errors import InvalidRequestError, LimitError
from opwire.wire.messages import MAX_SIGNATURES, MAX_TABLE_BYTES, NULL_SIGNATURES, Batch

# What stands for the signature of a replay.
REPLAY = bytes(NULL_SIGNATURES[0])
_JSON_REPLAY = bytes(NULL_SIGNATURES[1])
# About what an entry's objects take.
_ENTRY_BYTES = 128
_signature_of = attrgetter("signature")


class SignatureTable:
    """One for each sequence of batches. It changes only once a batch has been accepted."""

    def __init__(self) -> None:
        self._entries: dict[int | None, bytes] = {None: REPLAY}
        self._encoded_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._encoded_bytes + _ENTRY_BYTES * self._count

    @property
    def _count(self) -> int:
        return len(self._entries) - 1

    def signatures_of(self, batch: Batch) -> list[bytes]:
        """The signature of each of the batch's instructions."""
        if batch.signatures:
            self._require_room_for(batch)
        if not batch.calls:
            encoded = list(map(bytes, map(_signature_of, batch.instructions)))
            return [REPLAY if x == _JSON_REPLAY else x for x in encoded]
        if batch.instructions:
            raise InvalidRequestError("the batch has `instructions` and `calls`; expected one")
        numbers = list(map(_signature_of, batch.calls))
        try:
            if not batch.signatures:
                return list(map(self._entries.__getitem__, numbers))
            first = batch.first_signature
            named = dict(enumerate(map(bytes, batch.signatures), first))
            named |= {x: self._entries[x] for x in set(numbers) if x is None or x < first}
            return list(map(named.__getitem__, numbers))
        except KeyError as error:
            raise InvalidRequestError(f"no signature has the number {error}") from None

    def update(self, batch: Batch) -> None:
        """Enter the batch's signatures, in place of all from its `first_signature` on."""
        for number in range(batch.first_signature, self._count):
            self._encoded_bytes -= len(self._entries.pop(number))
        self._entries.update(enumerate(map(bytes, batch.signatures), batch.first_signature))
        self._encoded_bytes += sum(map(len, batch.signatures))

    def _require_room_for(self, batch: Batch) -> None:
        first = batch.first_signature
        if first > self._count:
            raise InvalidRequestError(
                f"`first_signature` is {first}; expected at most {self._count}, the table's length"
            )
        replaced = sum(len(self._entries[number]) for number in range(first, self._count))
        nbytes = self._encoded_bytes - replaced + sum(map(len, batch.signatures))
        if (count := first + len(batch.signatures)) > MAX_SIGNATURES or nbytes > MAX_TABLE_BYTES:
            raise LimitError(
                f"the table would have {count} signatures of {nbytes} bytes; the most are "
                f"{MAX_SIGNATURES} and {MAX_TABLE_BYTES}, so number them from 0 again"
            )
