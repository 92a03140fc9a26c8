"""Process groups by the names that torch_npu's products with a collective take as `hcom`."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from opwire.array_api.tensor import Tensor
from opwire.torch.device import NAME
from opwire.torch.tensors import from_opwire, to_opwire


def get_hccl_comm_name(backend: Any, rankid: int, init_comm: bool = True) -> str:
    """A method of a group's back end. The name is the group's own, and the same on every rank."""
    device = torch.device(NAME)
    for group, name in _world.pg_names.items():
        if device in group._device_types and group._get_backend(device) is backend:
            return name
    raise RuntimeError('get_hccl_comm_name: expected the back end "hccl" of a live process group')


def _raised(x: Tensor) -> torch.Tensor:
    if x.buffer.traced is not None:
        raise TypeError("a collective has no derivative")
    return from_opwire(x).contiguous()


class NamedGroup:
    def __init__(self, name: str) -> None:
        groups = {str(own): group for group, own in _world.pg_names.items()}
        if name not in groups:
            raise ValueError(f"hcom is {name!r}; expected a group's get_hccl_comm_name()")
        self._group = groups[name]
        self.size: int = self._group.size()

    def all_gather(self, x: Tensor) -> Tensor:
        own = _raised(x)
        whole = own.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(whole, own, self._group)
        return to_opwire(whole)

    def all_reduce(self, x: Tensor) -> Tensor:
        """This may overwrite `x`."""
        dist.all_reduce(total := _raised(x), group=self._group)
        return to_opwire(total)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        whole = _raised(x)
        own = whole.new_empty(len(x) // self.size, *x.shape[1:])
        dist.reduce_scatter_tensor(own, whole, group=self._group)
        return to_opwire(own)
