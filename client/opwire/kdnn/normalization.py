"""Layer, batch and group normalization, which differ only in which elements share statistics."""

from typing import Any, NamedTuple, TypeAlias

from opwire import prims
from opwire.array_api.arguments import integer, real
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import (
    FLOAT32,
    FLOATS,
    SPATIAL_RANKS,
    alike,
    constant,
    laid_out_as,
    operand,
    own_or_float32,
    working,
)
from opwire.kdnn.tags import order_of, split_order
from opwire.nn.standardizing import gradients, normalized
from opwire.prims.dtypes import DType, float32, int8, uint8
from opwire.prims.layout import Shape
from opwire.prims.reduction import reduced_shape

__all__ = [
    "batch_normalization", "batch_normalization_backward", "group_normalization",
    "group_normalization_backward", "layer_normalization", "layer_normalization_backward",
]  # fmt: skip

Three: TypeAlias = tuple[Tensor, Tensor, Tensor]
Maybe: TypeAlias = TensorLike | None


class _Sets(NamedTuple):
    """A source, seen under a `shape` in which each set of elements runs along `axes`."""

    source: Tensor
    shape: Shape
    order: Shape
    axes: Shape
    # The axes along which a scale or a shift repeats.
    shared_axes: Shape
    channels: int
    parameter_dtypes: frozenset[DType] = FLOAT32

    @property
    def statistic_shape(self) -> Shape:
        return tuple(extent for axis, extent in enumerate(self.shape) if axis not in self.axes)

    def statistic(self, name: str, value: TensorLike) -> Tensor:
        x = operand(name, value, FLOAT32, self.statistic_shape, self.source)
        return x.reshape(reduced_shape(self.shape, self.axes))

    def parameter(self, name: str, value: TensorLike) -> Tensor:
        x = operand(name, value, self.parameter_dtypes, (self.channels,), self.source)
        return x.reshape(reduced_shape(self.shape, self.shared_axes))

    def forward(
        self, scale: Maybe, shift: Maybe, mean: Maybe, variance: Maybe, epsilon: float
    ) -> Three:
        weight = constant(1.0) if scale is None else self.parameter("scale", scale)
        bias = constant(0.0) if shift is None else self.parameter("shift", shift)
        if scale is not None and shift is not None:
            alike("shift", bias, weight)
        parameters = cast(weight, float32), cast(bias, float32)
        x = working(self.source.dtype, self.source)[0].reshape(self.shape)
        attrs: dict[str, Any] = {"eps": real("epsilon", epsilon), "order": self.order}
        if mean is not None and variance is not None:
            given = self.statistic("mean", mean), self.statistic("variance", variance)
            y = normalized(x, *parameters, given, **attrs)[0]
            statistics = [bind(prims.copy, each) for each in given]
        elif mean is None and variance is None:
            y, *statistics = normalized(x, *parameters, axes=self.axes, **attrs)
        else:
            raise ValueError("only one of mean and variance is given; expected both or neither")
        mean, variance = (each.reshape(self.statistic_shape) for each in statistics)
        return laid_out_as(self.source, y.reshape(self.source.shape)), mean, variance

    def backward(
        self,
        diff_dst: TensorLike,
        mean: TensorLike,
        variance: TensorLike,
        scale: Maybe,
        epsilon: float,
        use_global_stats: bool,
    ) -> Three:
        if use_global_stats not in (True, False):
            raise TypeError(f"use_global_stats is {use_global_stats!r}; expected True or False")
        x = self.source.reshape(self.shape)
        t = alike("diff_dst", diff_dst, self.source).reshape(self.shape)
        mean, variance = self.statistic("mean", mean), self.statistic("variance", variance)
        scale = constant(1.0) if scale is None else self.parameter("scale", scale)
        weight, eps = cast(scale, float32), real("epsilon", epsilon)
        operands, axes = (t, x, mean, variance), None if use_global_stats else self.axes
        dx, *sums = gradients(operands, weight, axes, self.shared_axes, eps, order=self.order)
        diff_scale, diff_shift = (cast(each.reshape(-1), scale.dtype) for each in sums)
        return laid_out_as(self.source, dx.reshape(self.source.shape)), diff_scale, diff_shift


def _layers(src: TensorLike) -> _Sets:
    x = operand("src", src, FLOATS, range(2, 6))
    last, order = x.ndim - 1, order_of(x.layout)
    return _Sets(x, x.shape, order, (last,), tuple(range(last)), x.shape[-1], own_or_float32(x))


def _channels(src: TensorLike) -> _Sets:
    x = operand("src", src, FLOATS, SPATIAL_RANKS)
    axes = (0, *range(2, x.ndim))
    return _Sets(x, x.shape, order_of(x.layout), axes, axes, x.shape[1])


def _groups(src: TensorLike, groups: int, kinds: frozenset[DType]) -> _Sets:
    x = operand("src", src, kinds, range(2, 6))
    groups, (batch, channels, *space) = integer("groups", groups), x.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"groups is {groups}; expected a divisor of the {channels} channels")
    shape, spatial = (batch, groups, channels // groups, *space), range(3, x.ndim + 1)
    order = split_order(order_of(x.layout), 1)
    return _Sets(x, shape, order, (2, *spatial), (0, *spatial), channels)


@api("kdnn")
def layer_normalization(
    src: TensorLike,
    scale: Maybe = None,
    shift: Maybe = None,
    mean: Maybe = None,
    variance: Maybe = None,
    *,
    epsilon: float = 1e-5,
) -> Three:
    """Normalize each line along the last axis: (dst, mean, variance)."""
    return _layers(src).forward(scale, shift, mean, variance, epsilon)


@api("kdnn")
def layer_normalization_backward(
    src: TensorLike,
    diff_dst: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    scale: Maybe = None,
    *,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
) -> Three:
    """The gradients of `layer_normalization`: (diff_src, diff_scale, diff_shift)."""
    return _layers(src).backward(diff_dst, mean, variance, scale, epsilon, use_global_stats)


@api("kdnn")
def batch_normalization(
    src: TensorLike,
    scale: Maybe = None,
    shift: Maybe = None,
    mean: Maybe = None,
    variance: Maybe = None,
    *,
    epsilon: float = 1e-5,
) -> Three:
    """Normalize each channel over the batch and space: (dst, mean, variance)."""
    return _channels(src).forward(scale, shift, mean, variance, epsilon)


@api("kdnn")
def batch_normalization_backward(
    src: TensorLike,
    diff_dst: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    scale: Maybe = None,
    *,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
) -> Three:
    """The gradients of `batch_normalization`: (diff_src, diff_scale, diff_shift)."""
    return _channels(src).backward(diff_dst, mean, variance, scale, epsilon, use_global_stats)


@api("kdnn")
def group_normalization(
    src: TensorLike,
    scale: Maybe = None,
    shift: Maybe = None,
    mean: Maybe = None,
    variance: Maybe = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
) -> Three:
    """Normalize each sample's `groups` runs of channels: (dst, mean, variance)."""
    return _groups(src, groups, FLOATS | {int8, uint8}).forward(
        scale, shift, mean, variance, epsilon
    )


@api("kdnn")
def group_normalization_backward(
    src: TensorLike,
    diff_dst: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    scale: Maybe = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
) -> Three:
    """The gradients of `group_normalization`: (diff_src, diff_scale, diff_shift)."""
    return _groups(src, groups, FLOATS).backward(
        diff_dst, mean, variance, scale, epsilon, use_global_stats
    )
