"""`mindspore.mint.nn.functional`. `opwire.nn` already has PyTorch's signatures."""

from collections.abc import Callable
from typing import Any

from opwire import nn
from opwire.array_api.dispatch import copy_into
from opwire.array_api.tensor import Tensor
from opwire.mindspore import later
from opwire.mindspore.functions import arrays
from opwire.mindspore.functions.registry import unserved
from opwire.mindspore.later import layers
from opwire.mindspore.tensors import lifted

Function = Callable[..., Any]

_AS_IN_OPWIRE = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d batch_norm conv1d conv2d
    conv3d conv_transpose2d embedding fold gelu glu group_norm hardsigmoid hardswish interpolate
    layer_norm leaky_relu linear logsigmoid mish normalize one_hot pad prelu selu
    sigmoid softplus tanh unfold
"""
_AS_IN_OPS = "adaptive_max_pool2d grid_sample hardshrink pixel_shuffle softshrink"
# Each loss's arguments after the input and the target, which `opwire.nn` takes only by keyword.
_LOSSES = {
    "binary_cross_entropy": "weight reduction",
    "binary_cross_entropy_with_logits": "weight reduction pos_weight",
    "cross_entropy": "weight ignore_index reduction label_smoothing",
    "kl_div": "reduction log_target",
    "l1_loss": "reduction",
    "mse_loss": "reduction",
    "nll_loss": "weight ignore_index reduction",
    "smooth_l1_loss": "reduction beta",
}


def _loss(function: Function, names: list[str]) -> Function:
    def call(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(input, target, **dict(zip(names[: len(args)], args, strict=True)), **kwargs)

    return call


def _optionally_in_place(function: Function, settings: int) -> Function:
    """`inplace` follows so many other settings."""

    def call(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if not (inplace or any(args[settings:])):
            return function(input, *args[:settings], **kwargs)
        # The gradient may keep the operand, which is about to be overwritten.
        copy_into([input], [function(input.copy(), *args[:settings], **kwargs)])
        return input

    return call


def _along(function: Function) -> Function:
    def call(input: Tensor, dim: int | None = None, dtype: Any = None) -> Any:
        usual = 0 if input.ndim in (0, 1, 3) else 1
        return function(input, usual if dim is None else dim, dtype=dtype)

    return call


def _max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    geometry = kernel_size, stride, padding, dilation
    return later.FUNCTIONS["max_pool2d"](input, *geometry, return_indices, ceil_mode)


FUNCTIONS: dict[str, Function] = {
    **{name: getattr(nn, name) for name in _AS_IN_OPWIRE.split()},
    **{name: later.FUNCTIONS[name] for name in _AS_IN_OPS.split()},
    **{name: _loss(getattr(nn, name), others.split()) for name, others in _LOSSES.items()},
    **{name: _optionally_in_place(getattr(nn, name), 0) for name in ("relu", "relu6", "silu")},
    "avg_pool2d": layers.average_pool(2, None),
    "avg_pool3d": layers.average_pool(3, None),
    "dropout": _optionally_in_place(later.FUNCTIONS["dropout"], 2),
    "dropout2d": _optionally_in_place(layers.plane_dropout, 2),
    "elu": _optionally_in_place(nn.elu, 1),
    "hardtanh": _optionally_in_place(nn.hardtanh, 2),
    "flatten": lambda input, start_dim=0, end_dim=-1: arrays.flatten(
        input, start_dim=start_dim, end_dim=end_dim
    ),
    "log_softmax": _along(nn.log_softmax),
    "max_pool2d": _max_pool2d,
    "softmax": _along(nn.softmax),
}
_NAMESPACE = "mindspore.mint.nn.functional"
LIFTED = {name: lifted(unserved(name, f, _NAMESPACE)) for name, f in FUNCTIONS.items()}
globals().update(LIFTED)
