"""Recognises the instructions that the engine may fuse with those before them."""

import msgspec

from opwire import prims
from opwire.wire.messages import Instruction

_LINKS = frozenset(
    primitive.name
    for primitive in (
        *prims.ELEMENTWISE,
        *(prims.where, prims.leaky_relu, prims.elu, prims.activation_jacobian, prims.standardize),
        *(prims.copy, prims.cast, prims.copy_into),
        *(prims.reduce_sum, prims.reduce_mean, prims.reduce_max, prims.reduce_min),
    )
)
# A link carries so little that a chain cannot make its batch too large to send.
_MOST_BYTES, _MOST_OPERANDS = 4096, 32


class _Named(msgspec.Struct):
    op: str


_decode = msgspec.msgpack.Decoder(_Named | None).decode


def is_link(instruction: Instruction) -> bool:
    if len(instruction.inputs) > _MOST_OPERANDS:
        return False
    held = (x[0] if isinstance(x, tuple) else x for x in instruction.inputs)
    if len(instruction.signature) + sum(len(x) for x in held if isinstance(x, bytes)) > _MOST_BYTES:
        return False
    signature = _decode(instruction.signature)
    return signature is not None and signature.op in _LINKS
