"""The overflow flag that loss scalers read."""

from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.nn import overflow
from opwire.torch_npu.signatures import operator

__all__ = ["npu_alloc_float_status", "npu_clear_float_status", "npu_get_float_status"]


@operator()
def npu_alloc_float_status(self: Tensor) -> Tensor:
    """Start watching the context of `self` for overflow, and return eight zeros."""
    return overflow.watch(tensor(self).device)


@operator(unsupported="mode")
def npu_clear_float_status(self: Tensor, mode: int = 0) -> Tensor:
    """Forget any overflow so far, watch for more, and return eight zeros."""
    return overflow.clear(tensor(self).device)


@operator(unsupported="mode")
def npu_get_float_status(self: Tensor, mode: int = 0) -> Tensor:
    """Eight floats. The first is 1 if finite inputs have given inf or NaN since the last clear.

    A float32 `self` of shape (8,) receives them too.
    """
    return overflow.read(tensor(self))
