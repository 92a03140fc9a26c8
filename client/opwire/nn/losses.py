"""Losses. `reduction` gives their "mean" or "sum", or with "none" the loss of each element."""

from typing import Literal, TypeAlias, get_args

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import integer, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, tensor
from opwire.array_api.tensor import Tensor
from opwire.nn.activations import log_softmax
from opwire.nn.precision import widened
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss",
    "kl_div", "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

Reduction: TypeAlias = Literal["none", "mean", "sum"]
# Keeps the loss of a confident wrong answer finite.
_LEAST_LOGARITHM = -100.0


def _reduced(losses: Tensor, reduction: str, dtype: DType, count: Tensor | None = None) -> Tensor:
    require_choice("reduction", reduction, get_args(Reduction))
    if reduction == "mean":
        losses = xp.mean(losses) if count is None else xp.sum(losses) / count
    return cast(xp.sum(losses) if reduction == "sum" else losses, dtype)


def _paired(x: Tensor, target: Tensor) -> tuple[DType, list[Tensor]]:
    """The target may not enlarge `x`: (N, 1) against (N,) is nearly always a mistake."""
    dtype, (x, target) = widened(x, target)
    if xp.broadcast_shapes(x.shape, target.shape) != x.shape:
        raise ValueError(f"target has shape {target.shape}; expected that of x, {x.shape}")
    return dtype, [x, target]


def _weighted(name: str, losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    weight = tensor(weight, losses)
    require_broadcasts_to(name, weight.layout.spec, losses.shape)
    return losses * cast(weight, losses.dtype)


@api("nn")
def mse_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """(x - target)²."""
    dtype, (x, target) = _paired(x, target)
    return _reduced(xp.square(x - target), reduction, dtype)


@api("nn")
def l1_loss(x: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """|x - target|."""
    dtype, (x, target) = _paired(x, target)
    return _reduced(xp.abs(x - target), reduction, dtype)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = xp.abs(error)
    return xp.where(size < delta, 0.5 * xp.square(error), delta * (size - 0.5 * delta))


@api("nn")
def huber_loss(
    x: Tensor, target: Tensor, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """(x - target)² / 2 up to an error of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"delta is {delta}; expected a positive number")
    dtype, (x, target) = _paired(x, target)
    return _reduced(_huber(x - target, float(delta)), reduction, dtype)


@api("nn")
def smooth_l1_loss(
    x: Tensor, target: Tensor, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` with `beta` for its delta, divided by `beta`."""
    if not beta >= 0:
        raise ValueError(f"beta is {beta}; expected 0 or more")
    if beta == 0:
        return l1_loss(x, target, reduction=reduction)
    dtype, (x, target) = _paired(x, target)
    return _reduced(_huber(x - target, float(beta)) / float(beta), reduction, dtype)


@api("nn")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """-target · log(x) - (1 - target) · log(1 - x), with each logarithm at least -100.

    A value of either outside 0 to 1 raises `ValueError` at the next wait.
    """
    dtype, operands = _paired(x, target)
    x, target = (bind(prims.checked_probabilities, operand) for operand in operands)
    # The logarithms never see their poles, where the derivative would be NaN.
    never, always = x == 0, x == 1
    yes = xp.where(never, _LEAST_LOGARITHM, xp.log(xp.where(never, 1, x)))
    no = xp.where(always, _LEAST_LOGARITHM, xp.log1p(xp.where(always, 0, -x)))
    losses = (target - 1) * no - target * xp.maximum(yes, _LEAST_LOGARITHM)
    return _reduced(_weighted("weight", losses, weight), reduction, dtype)


@api("nn")
def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(x), with the positive term scaled by `pos_weight`."""
    dtype, (x, target) = _paired(x, target)
    positive = _weighted("pos_weight", target * bind(prims.softplus, -x), pos_weight)
    losses = positive + (1 - target) * bind(prims.softplus, x)
    return _reduced(_weighted("weight", losses, weight), reduction, dtype)


@api("nn")
def kl_div(
    x: Tensor,
    target: Tensor,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """target · (log(target) - x). "batchmean" divides the sum by the length of the first axis."""
    require_choice("reduction", reduction, (*get_args(Reduction), "batchmean"))
    dtype, (x, target) = _paired(x, target)
    if log_target:
        losses = xp.exp(target) * (target - x)
    else:
        losses = target * (xp.log(xp.where(target == 0, 1, target)) - x)
    if reduction == "batchmean":
        return cast(xp.sum(losses) / (x.shape[0] if x.ndim else 1), dtype)
    return _reduced(losses, reduction, dtype)


def _classes_last(x: Tensor) -> Tensor:
    require_rank("x", x.layout.spec, 1)
    return xp.moveaxis(x, min(1, x.ndim - 1), -1)


def _class_weights(weight: Tensor | None, scores: Tensor) -> Tensor | None:
    if weight is None:
        return None
    weight = tensor(weight, scores)
    require_shape("weight", weight.layout.spec, scores.shape[-1:])
    return cast(weight, scores.dtype)


def _by_class_number(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The losses for log-probabilities with the classes last, and the weight of all that count."""
    positions: Shape = scores.shape[:-1]
    require_dtype("target", target.layout.spec, dtypes.INTEGRAL)
    require_shape("target", target.layout.spec, positions)
    counts = target != integer("ignore_index", ignore_index)
    classes = bind(prims.checked_ids, xp.where(counts, target, 0), count=scores.shape[-1])
    chosen = xp.take_along_axis(scores, classes[..., None])[..., 0]
    shares = cast(counts, scores.dtype)
    if weight is not None:
        shares = xp.where(counts, xp.take(weight, classes, 0), 0)
        chosen = chosen * shares
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * xp.mean(
            _weighted("weight", scores, weight), -1
        )
    return xp.where(counts, -chosen, 0), xp.sum(shares)


@api("nn")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Minus the log-probability that (N, C, ...) or (C,) gives to each target class."""
    dtype, (x,) = widened(tensor(x, target))
    scores = _classes_last(x)
    weight = _class_weights(weight, scores)
    losses, count = _by_class_number(scores, tensor(target, x), weight, ignore_index, 0)
    return _reduced(losses, reduction, dtype, count)


@api("nn")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the logits' `log_softmax`. `target` has class numbers, or probabilities."""
    if not 0 <= (smoothing := float(label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; expected 0 to 1")
    dtype, (x,) = widened(tensor(x, target))
    require_rank("x", x.layout.spec, 1)
    scores, target = _classes_last(log_softmax(x, min(1, x.ndim - 1))), tensor(target, x)
    weight = _class_weights(weight, scores)
    if target.dtype not in dtypes.FLOATING:
        losses, count = _by_class_number(scores, target, weight, ignore_index, smoothing)
        return _reduced(losses, reduction, dtype, count)
    require_shape("target", target.layout.spec, x.shape)
    target = _classes_last(cast(target, x.dtype))
    if smoothing:
        target = (1 - smoothing) * target + smoothing / max(scores.shape[-1], 1)
    return _reduced(-xp.sum(_weighted("weight", scores * target, weight), -1), reduction, dtype)
