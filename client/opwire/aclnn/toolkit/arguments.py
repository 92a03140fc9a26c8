"""An operator's arguments, from the words in which `shim/descriptors.c` sends them."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opwire.aclnn.descriptors import DTYPES, Number, Placement, placement
from opwire.aclnn.status import NullError
from opwire.aclnn.table import Kind, Operator

# In place of a pointer's count of words.
_NULL, _DESTROYED = -1, -2


def _pointed_to(words: Sequence[int], at: int) -> tuple[Sequence[int] | int, int]:
    """The words behind a pointer, or why there are none; and where the next argument starts."""
    count = words[at]
    return (count, at + 1) if count < 0 else (words[at + 1 : at + 1 + count], at + 1 + count)


def _tensor(name: str, words: Sequence[int]) -> Placement:
    data_type, format, offset, address, rank, *extents = words
    try:
        shape, strides = tuple(extents[:rank]), tuple(extents[rank:]) or None
        return placement(shape, data_type, strides, offset, format, address)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _members(name: str, words: Sequence[int]) -> Iterator[Placement | None]:
    at = 0
    while at < len(words):
        member, at = _pointed_to(words, at)
        yield _value(f"a tensor of {name}", Kind.TENSOR, member)


def _scalar(_: str, words: Sequence[int]) -> Number:
    dtype = DTYPES[words[0]]
    return Number(dtype, struct.pack("2q", *words[1:])[: dtype.itemsize])


_POINTERS: dict[Kind, Callable[[str, Sequence[int]], Any]] = {
    Kind.TENSOR: _tensor,
    Kind.TENSORS: lambda name, words: list(_members(name, words)),
    Kind.SCALAR: _scalar,
    Kind.INTS: lambda _, words: tuple(words),
    Kind.TEXT: lambda _, words: bytes(words).decode(errors="replace"),
}


def _value(name: str, kind: Kind, found: Any) -> Any:
    if kind is Kind.DOUBLE:
        return struct.unpack("d", struct.pack("q", found))[0]
    if kind not in _POINTERS:
        return found
    if found == _DESTROYED:
        raise ValueError(
            f"{name} has been destroyed, or is no handle; expected a live {kind.value}"
        )
    return None if found == _NULL else _POINTERS[kind](name, found)


def arguments_of(operator: Operator, words: Sequence[int]) -> list[Any]:
    at, found = 0, []
    for name, kind, _, is_optional in operator.parameters:
        raw, at = _pointed_to(words, at) if kind in _POINTERS else (words[at], at + 1)
        # Before any other mistake, as the vendor reports it.
        if kind in _POINTERS and raw == _NULL and not is_optional:
            raise NullError(f"{name} is null; it is required")
        found.append((name, kind, raw))
    return [_value(*each) for each in found]
