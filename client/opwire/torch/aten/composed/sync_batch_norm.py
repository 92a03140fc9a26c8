"""The steps of `SyncBatchNorm`, between which the ranks exchange their statistics."""

from typing import Any

import torch
from torch import Tensor

from opwire.torch.aten.table import kernel


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    """The axes but that of the channels."""
    return [0, *range(2, x.ndim)]


def _spread(values: Tensor, x: Tensor) -> Tensor:
    """A value for each channel, to broadcast against `x`."""
    return _wide(values).reshape(-1, *[1] * (x.ndim - 2))


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt() if eps else variance.rsqrt().where(variance != 0, 0)


@kernel("batch_norm_stats")
def _statistics(x: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, _inverse_deviation(variance, eps)


@kernel("batch_norm_gather_stats_with_counts")
def _joined(x: Tensor, means: Tensor, inverses: Tensor, *rest: Any) -> Any:
    """The statistics of all ranks together, from a row for each."""
    running_mean, running_var, momentum, eps, counts = rest
    counts = _wide(counts).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = (inverses.square().reciprocal() - eps).where(inverses != 0, 0)
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, seen in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(_wide(running) * (1 - momentum) + seen * momentum)
    return mean.to(means.dtype), _inverse_deviation(squares / total, eps).to(means.dtype)


@kernel("batch_norm_gather_stats")
def _joined_evenly(x: Tensor, means: Tensor, *rest: Any) -> Any:
    return _joined(x, means, *rest[:-1], means.new_full(means.shape[:1], rest[-1]))


@kernel("batch_norm_elemt")
def _normalized(x: Tensor, weight: Any, bias: Any, mean: Tensor, inverse: Tensor, _: float) -> Any:
    y = (x - _spread(mean, x)) * _spread(inverse if weight is None else inverse * weight, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


@kernel("batch_norm_backward_reduce")
def _sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *wanted: bool
) -> Any:
    plain = _wide(grad).sum(_others(x))
    centred = (grad * (x - _spread(mean, x))).sum(_others(x))
    dtype = plain.dtype if weight is None else weight.dtype
    return (
        *((plain, centred) if wanted[0] else (None, None)),
        (centred * inverse).to(dtype) if wanted[1] else None,
        plain.to(dtype, copy=True) if wanted[2] else None,
    )


@kernel("batch_norm_backward_elemt")
def _gradient(grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *rest: Any) -> Tensor:
    weight, plain, centred, counts = rest
    total = counts.sum()
    along = (x - _spread(mean, x)) * _spread(inverse.square() * centred / total, x)
    scale = _spread(inverse if weight is None else inverse * weight, x)
    return ((grad - _spread(plain / total, x) - along) * scale).to(x.dtype)
