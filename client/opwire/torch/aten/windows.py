"""Convolution, pooling, resampling and padding, forward and backward."""

import math
from functools import lru_cache, partial
from typing import Any

import torch

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.nn.geometry import over_batch, padding_pairs, per_axis
from opwire.nn.pooling import adaptive_max_pool_with_places, maxima_places, pooling_attrs
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_same_dtype
from opwire.prims.layout import Shape, memory_order
from opwire.torch.aten.gradients import differentiated, is_observed, pulled_back
from opwire.torch.aten.indexing import checked
from opwire.torch.aten.operands import widened
from opwire.torch.aten.table import LAYERED, Function, aten, composite, lowering


def _order_of(x: Tensor) -> Shape | None:
    """A channels-last input gives a channels-last result, and any other a row-major one."""
    if x.layout.contiguous or x.ndim < 4:
        return None
    order = memory_order(x.layout)
    return order if order == (0, *range(2, x.ndim), 1) else None


def _laid_out_as(x: Tensor, result: Tensor) -> Tensor:
    order = _order_of(x)
    return (
        result
        if _order_of(result) == order and (order or result.layout.contiguous)
        else bind(prims.copy, result, order=order)
    )


def _geometry(x: Tensor, stride: Shape, padding: Shape, dilation: Shape) -> dict[str, Any]:
    require_rank("input", x.layout.spec, 3, 5)
    return _geometry_of_rank(x.ndim - 2, stride, padding, dilation)


@lru_cache(maxsize=256)
def _geometry_of_rank(rank: int, stride: Shape, padding: Shape, dilation: Shape) -> dict[str, Any]:
    return {
        "stride": per_axis("stride", stride, rank),
        "padding": tuple((n, n) for n in per_axis("padding", padding, rank)),
        "dilation": per_axis("dilation", dilation, rank),
    }


@lowering("convolution_overrideable")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = rest
    geometry = _geometry(x, stride, padding, dilation)
    if transposed:
        require_dtype("input", x.layout.spec, dtypes.FLOATING)
        require_same_dtype(input=x.layout.spec, weight=weight.layout.spec)
        spread = getattr(nn, f"conv_transpose{x.ndim - 2}d")
        y = spread(x, weight, bias, output_padding=output_padding, groups=groups, **geometry)
    else:
        biases = () if bias is None else (bias,)
        y = bind(prims.conv, x, weight, *biases, groups=groups, order=_order_of(x), **geometry)
    return _laid_out_as(x, y)


@lowering("convolution_backward_overrideable")
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = rest
    of_x = of_weight = of_bias = None
    if transposed:
        of_x, of_weight = pulled_back(
            lambda x, weight: _convolution(x, weight, None, *rest[:-1]), grad, x, weight
        )
    else:
        attrs = {"groups": groups, **_geometry(x, stride, padding, dilation)}
        if wanted[0]:
            of_x = bind(
                prims.conv_transpose, grad, weight, extents=x.shape[2:], order=_order_of(x), **attrs
            )
        if wanted[1]:
            of_weight = bind(prims.conv_weight_gradient, x, grad, window=weight.shape[2:], **attrs)
    if wanted[2]:
        of_bias = xp.sum(grad, (0, *range(2, grad.ndim)))
    return of_x, of_weight, of_bias


def _pooling(
    x: Tensor,
    window: Shape,
    stride: Shape = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> dict[str, Any]:
    return pooling_attrs(x, window, stride or None, padding, dilation, ceil_mode)


@lowering("max_pool2d")
def _maxima(x: Tensor, *geometry: Any) -> Tensor:
    order = _order_of(x)
    return over_batch(
        x, 2, lambda x: bind(prims.max_pool, x, order=order, **_pooling(x, *geometry))
    )


def _to_the_maxima(geometry: Any, grad: Tensor, x: Tensor) -> Tensor:
    batch, grad = (t if t.ndim == 4 else t[None] for t in (x, grad))
    return bind(prims.max_pool_scatter, batch, grad, **_pooling(batch, *geometry)).reshape(x.shape)


def _max_pool2d(x: torch.Tensor, *geometry: Any) -> Any:
    """PyTorch's own node keeps no indices, but has no forward mode."""
    if is_observed(x):
        return aten.max_pool2d_with_indices(x, *geometry)[0]
    return aten.max_pool2d.default._op_dk(torch._C.DispatchKey.Autograd, x, *geometry)


LAYERED[aten.max_pool2d.default, "AutogradPrivateUse1"] = _max_pool2d


@composite("max_pool2d_backward")
def _max_pool2d_backward(grad: torch.Tensor, x: torch.Tensor, *geometry: Any) -> Any:
    if is_observed(grad):
        _, indices = aten.max_pool2d_with_indices(x, *geometry)
        spread = grad.new_zeros(x.shape).flatten(-2)
        return spread.scatter_add(-1, indices.flatten(-2), grad.flatten(-2)).view(x.shape)
    windows = [tuple(part) if isinstance(part, list) else part for part in geometry]
    return differentiated(partial(_to_the_maxima, windows), grad, x)


def _max_pool_with_indices(rank: int, x: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    values = over_batch(x, rank, lambda x: bind(prims.max_pool, x, **_pooling(x, *geometry)))
    return values, over_batch(x, rank, lambda x: maxima_places(x, _pooling(x, *geometry)))


def _flat(x: Tensor, rank: int) -> Tensor:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _to_winners(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    blank = _flat(xp.zeros_like(x), rank)
    winners = _flat(rest[-1], rank)
    return xp.scatter_along_axis(blank, winners, _flat(grad, rank), mode="add").reshape(x.shape)


def _max_unpool(rank: int, x: Tensor, winners: Tensor, size: Shape, *_: Any) -> Tensor:
    blank = xp.zeros((*x.shape[:-rank], math.prod(size)), dtype=x.dtype, device=x.device)
    places = checked(_flat(winners, rank), blank.shape[-1])
    return xp.scatter_along_axis(blank, places, _flat(x, rank)).reshape(*x.shape[:-rank], *size)


def _average(
    rank: int,
    grad: Tensor | None,
    x: Tensor,
    window: Shape,
    stride: Shape = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """Average pooling of `x`, or given a gradient, its transpose."""
    dtype = x.dtype
    if divisor:  # the result is scaled again
        x, grad = (widened(x), None) if grad is None else (x, widened(grad))
    batch = x if x.ndim == rank + 2 else x[None]
    attrs = _pooling(batch, window, stride, padding, 1, ceil_mode)
    counted = padding_pairs(padding if count_include_pad else 0, rank)
    attrs["counted"] = attrs["padding"] if divisor else counted
    if grad is None:
        result = bind(prims.avg_pool, batch, order=_order_of(x) if batch is x else None, **attrs)
    else:
        grad = grad if grad.ndim == rank + 2 else grad[None]
        result = bind(prims.avg_pool_transpose, grad, extents=batch.shape[2:], **attrs)
    result = cast(result * (math.prod(attrs["window"]) / divisor), dtype) if divisor else result
    return result if batch is x else result[0]


def _adaptive_average_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    attrs = {"mode": "area", "align_corners": False, "zooms": (0.0,) * rank}
    spread = partial(bind, prims.resample_transpose, extents=x.shape[-rank:], **attrs)
    return over_batch(grad, rank, spread)


for _rank in (2, 3):
    lowering(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    lowering(f"adaptive_max_pool{_rank}d")(partial(adaptive_max_pool_with_places, _rank))
    lowering(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward")(
        partial(_to_winners, _rank)
    )
    lowering(f"max_unpool{_rank}d")(partial(_max_unpool, _rank))
    lowering(f"avg_pool{_rank}d")(partial(_average, _rank, None))
    lowering(f"avg_pool{_rank}d_backward")(partial(_average, _rank))
    lowering(f"_adaptive_avg_pool{_rank}d")(getattr(nn, f"adaptive_avg_pool{_rank}d"))
    lowering(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))


def _resampling(mode: str, old: Shape, new: Shape, options: Any) -> dict[str, Any]:
    corners, *scales = (False, *options) if mode.startswith("nearest") else options
    scales += [None] * (len(new) - len(scales))
    # PyTorch ignores the scale of an axis that it can copy.
    zooms = tuple(
        0.0 if not scale or (mode == "linear" and n == m) else float(scale)
        for scale, n, m in zip(scales, old, new, strict=True)
    )
    return {"mode": mode, "align_corners": corners, "zooms": zooms}


def _upsample(mode: str, x: Tensor, size: Shape, *options: Any) -> Tensor:
    attrs = _resampling(mode, x.shape[2:], size, options)
    return bind(prims.resample, x, extents=size, order=_order_of(x), **attrs)


def _upsample_backward(mode: str, grad: Tensor, size: Shape, shape: Shape, *options: Any) -> Tensor:
    attrs = _resampling(mode, shape[2:], size, options)
    return bind(prims.resample_transpose, grad, extents=shape[2:], **attrs)


for _mode, _names in {
    "nearest": [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    "nearest-exact": [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    "cubic": ["upsample_bicubic2d"],
}.items():
    for _name in _names:
        lowering(_name)(partial(_upsample, _mode))
        lowering(f"{_name}_backward")(partial(_upsample_backward, _mode))


def _pad_backward(pad: Function, grad: Tensor, x: Tensor, amounts: Shape) -> Any:
    wide = widened(grad)  # a corner sums along each axis in turn
    like = xp.broadcast_to(scalar(0, wide.dtype), x.shape)
    return cast(pulled_back(lambda x: pad(x, amounts), wide, like)[0], grad.dtype)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    _pad = partial(nn.pad, mode=_mode)  # type: ignore[arg-type]
    for _rank in (1, 2, 3):
        lowering(f"{_name}_pad{_rank}d")(_pad)
        lowering(f"{_name}_pad{_rank}d_backward")(partial(_pad_backward, _pad))


def _patches(window: Shape, dilation: Shape, padding: Shape, stride: Shape) -> dict[str, Any]:
    pairs = padding_pairs(padding, 2)
    return {"window": window, "dilation": dilation, "padding": pairs, "stride": stride}


@lowering("im2col")
def _im2col(x: Tensor, *geometry: Shape) -> Tensor:
    return over_batch(x, 2, lambda x: bind(prims.im2col, x, **_patches(*geometry)))


@lowering("col2im")
def _col2im(columns: Tensor, size: Shape, *geometry: Shape) -> Tensor:
    return over_batch(
        columns, 1, lambda x: bind(prims.col2im, x, extents=size, **_patches(*geometry))
    )
