"""Recognises the instructions that the engine may fuse with those before them."""

from collections.abc import Sequence

import msgspec

from opwire.prims.core import PRIMITIVES, Kind
from opwire.wire.messages import Operand

# A product only ever starts a fusion.
_LINKS = frozenset(name for name, x in PRIMITIVES.items() if x.fuses and x.kind is not Kind.PRODUCT)
# A link carries so little that a chain cannot make its batch too large to send.
_MOST_BYTES, _MOST_OPERANDS = 4096, 32


class _Named(msgspec.Struct):
    op: str


_decode = msgspec.msgpack.Decoder(_Named).decode


def is_link(signature: bytes | None, inputs: Sequence[Operand]) -> bool:
    if signature is None or len(inputs) > _MOST_OPERANDS:
        return False
    held = (x[0] if isinstance(x, tuple) else x for x in inputs)
    if len(signature) + sum(len(x) for x in held if isinstance(x, bytes)) > _MOST_BYTES:
        return False
    return _decode(signature).op in _LINKS
