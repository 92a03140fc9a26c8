"""The overflow flag that loss scalers read."""

from opwire.array_api.catalog import api
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.nn import overflow

__all__ = ["npu_alloc_float_status", "npu_clear_float_status", "npu_get_float_status"]


@api("torch_npu")
def npu_alloc_float_status(self: Tensor) -> Tensor:
    """Start watching the context of `self` for overflow, and return eight zeros."""
    return overflow.watch(tensor(self).device)


@api("torch_npu")
def npu_clear_float_status(self: Tensor) -> Tensor:
    """Forget any overflow so far, watch for more, and return eight zeros."""
    return overflow.clear(tensor(self).device)


@api("torch_npu")
def npu_get_float_status(self: Tensor) -> Tensor:
    """Eight floats. The first is 1 if finite inputs have given inf or NaN since the last clear.

    A float32 `self` of shape (8,) receives them too.
    """
    return overflow.read(tensor(self))
