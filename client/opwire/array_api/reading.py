"""Brings tensors' values to this process."""

from collections.abc import Sequence
from typing import Any

from opwire.array_api import recording, tracing
from opwire.array_api.dispatch import mixed_contexts
from opwire.array_api.tensor import Tensor, tensor_method
from opwire.runtime.transfer import download
from opwire.wire.messages import Operand
from opwire.wire.pieces import Array


def to_numpy(
    tensors: Sequence[Tensor], *, as_array: bool = True, out: Sequence[Array] = ()
) -> list[Array]:
    """The values of tensors of one context, read in one wait.

    `as_array` is False where they are only looked at, which a gradient then allows.
    `out` may have a row-major array of each one's shape and dtype.
    """
    plain = [
        x if x.buffer.traced is None else tracing.readable(x, as_array=as_array) for x in tensors
    ]
    recording.require_values(plain)
    context = plain[0].device
    for x in plain:
        if x.buffer.context not in (None, context):
            raise mixed_contexts(context, x.device)
    return download(context, [(operand_of(x), x.layout) for x in plain], out)


@tensor_method("numpy")
def numpy(self: Tensor) -> Array:
    """Wait for the values and return a copy of them."""
    return to_numpy([self])[0]


tensor_method("__bool__")(lambda x: bool(only_element(x)))
tensor_method("__format__")(lambda x, spec: format(only_element(x), spec) if spec else str(x))


def operand_of(x: Tensor) -> Operand:
    return (x.buffer.handle, x.offset) if x.offset else x.buffer.handle


def only_element(x: Tensor) -> Any:
    if x.size != 1:
        raise ValueError(
            f"a tensor of shape {x.shape} is not one number; index it, or use any() or all()"
        )
    return to_numpy([x], as_array=False)[0].item()
