"""A layer, its batch normalisation and its activation in one cell."""

from typing import Any

from opwire.mindspore.nn.activations import CLASSES, get_activation
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.linear import Conv2d, Dense
from opwire.mindspore.nn.normalization import BatchNorm1d, BatchNorm2d

__all__ = ["Conv2dBnAct", "DenseBnAct"]


class _Combined(Cell):
    def _finish(self, batchnorm: Cell | None, activation: Any, alpha: float) -> None:
        self.has_bn, self.has_act = batchnorm is not None, activation is not None
        self.batchnorm = batchnorm
        leaky = activation == "leakyrelu"
        self.activation = CLASSES["LeakyReLU"](alpha) if leaky else get_activation(activation)

    def _after(self, x: Any) -> Any:
        x = x if self.batchnorm is None else self.batchnorm(x)
        return x if self.activation is None else self.activation(x)


class Conv2dBnAct(_Combined):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        pad_mode: str = "same",
        padding: Any = 0,
        dilation: Any = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bn: bool = False,
        momentum: float = 0.997,
        eps: float = 1e-5,
        activation: Any = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        window = kernel_size, stride, pad_mode, padding, dilation
        self.conv = Conv2d(
            in_channels, out_channels, *window, group, has_bias, weight_init, bias_init
        )
        self._finish(
            BatchNorm2d(out_channels, eps, momentum) if has_bn else None, activation, alpha
        )

    def construct(self, x: Any) -> Any:
        return self._after(self.conv(x))


class DenseBnAct(_Combined):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Any = "normal",
        bias_init: Any = "zeros",
        has_bias: bool = True,
        has_bn: bool = False,
        momentum: float = 0.9,
        eps: float = 1e-5,
        activation: Any = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        self.dense = Dense(in_channels, out_channels, weight_init, bias_init, has_bias)
        self._finish(
            BatchNorm1d(out_channels, eps, momentum) if has_bn else None, activation, alpha
        )

    def construct(self, x: Any) -> Any:
        return self._after(self.dense(x))
