"""The back end "hccl" of `torch.distributed`, which is also `torch_npu.distributed`.

A group's back end is PyTorch's own Gloo. The device has kernels for the operators of `c10d`, to
which every collective comes, and those use Gloo on the CPU.
"""

import torch

__all__ = ["is_available", "is_hccl_available"]


def is_available() -> bool:
    """False only where PyTorch was built without Gloo."""
    return torch.distributed.is_available() and torch.distributed.is_gloo_available()


is_hccl_available = is_available
