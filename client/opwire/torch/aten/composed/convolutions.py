"""The convolutions that name one of PyTorch's own algorithms. Here all are the same one."""

from typing import Any

import torch

from opwire.torch.aten.table import kernel


def _require_window(weight: torch.Tensor, kernel_size: list[int]) -> None:
    if list(weight.shape[2:]) != list(kernel_size):
        raise ValueError(f"kernel_size is {kernel_size}; expected {list(weight.shape[2:])}")


@kernel("_slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d")
def _plain(x: torch.Tensor, weight: torch.Tensor, kernel_size: list[int], *rest: Any) -> Any:
    _require_window(weight, kernel_size)
    return (torch.conv2d if weight.ndim == 4 else torch.conv3d)(x, weight, *rest)


@kernel("_slow_conv2d_backward.output_mask")
def _plain_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
    _, stride, padding, wanted = rest
    geometry = stride, padding, [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *geometry, wanted)


@kernel("_conv_depthwise2d conv_depthwise3d")
def _depthwise(x: torch.Tensor, *rest: Any) -> Any:
    return _plain(x, *rest, x.shape[1])


@kernel("slow_conv_transpose2d slow_conv_transpose3d")
def _transposed(x: torch.Tensor, weight: torch.Tensor, kernel_size: list[int], *rest: Any) -> Any:
    _require_window(weight, kernel_size)
    spread = torch.conv_transpose2d if weight.ndim == 4 else torch.conv_transpose3d
    names = ("bias", "stride", "padding", "output_padding", "dilation")
    return spread(x, weight, **dict(zip(names, rest, strict=False)))


@kernel("_nnpack_spatial_convolution")
def _nnpack(x: torch.Tensor, weight: torch.Tensor, bias: Any, padding: Any, stride: Any = 1) -> Any:
    return torch.conv2d(x, weight, bias, stride, padding)
