"""Shows `FlopCounterMode` the matrix products inside the device's fused operators."""

from typing import Any

import torch


def is_counting() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def linear_backward(x: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, wanted: Any) -> Any:
    """A decomposition, which the counter looks for when it has no formula. The device skips it."""
    matrix, count = weight if weight.ndim == 2 else weight[None], x.shape[:-1].numel()
    rows, flat = x.reshape(count, x.shape[-1]), grad.reshape(count, len(matrix))
    return (
        (flat @ matrix.conj()).view(x.shape) if wanted[0] else None,
        (flat.T @ rows.conj()).view(weight.shape) if wanted[1] else None,
        grad if wanted[2] else None,
    )
