"""The back end "hccl" of `torch.distributed`, which is also `torch_npu.distributed`.

A group's back end is PyTorch's own Gloo. The device has kernels for the operators of `c10d`, to
which every collective comes, and those use Gloo on the CPU.
"""

import importlib

import torch

__all__ = ["is_available", "is_hccl_available"]


def is_available() -> bool:
    """False only where PyTorch was built without Gloo."""
    return torch.distributed.is_available() and torch.distributed.is_gloo_available()


is_hccl_available = is_available


def register() -> None:
    if is_available():  # else the classes that the back end is built on do not exist
        importlib.import_module(f"{__name__}.backend").register()
