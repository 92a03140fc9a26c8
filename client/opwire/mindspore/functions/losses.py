"""Loss functions."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.mindspore.functions.registry import Floats, Integers, Reals, operator
from opwire.nn.losses import Reduction
from opwire.prims import dtypes
from opwire.prims.core import require_shape


@operator()
def nll_loss(
    inputs: Floats,
    target: Integers,
    weight: Floats | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Minus the log-probability of each target class. Smoothing adds an unweighted term."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}; expected 0 to 1")
    scores, axis = wide(inputs), min(inputs.ndim - 1, 1)
    if not axis and target.shape == (1,):
        target = target[0]
    loss = nn.nll_loss(scores, target, weight, ignore_index=ignore_index, reduction=reduction)
    if label_smoothing:
        spread = xp.where(target == ignore_index, 0, -xp.mean(scores, axis))
        spread = spread if reduction == "none" else getattr(xp, reduction)(spread)
        loss = (1 - label_smoothing) * loss + label_smoothing * spread
    return cast(loss, inputs.dtype)


@operator()
def cross_entropy(
    inputs: Floats,
    target: Reals,
    weight: Floats | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of logits against class numbers, or against probabilities."""
    if target.dtype not in dtypes.FLOATING and target.shape == inputs.shape != (1,):
        target = cast(target, inputs.dtype)  # one-hot rows
    if target.dtype in dtypes.FLOATING:
        return nn.cross_entropy(
            inputs, target, weight, reduction=reduction, label_smoothing=label_smoothing
        )
    scores = nn.log_softmax(wide(inputs), min(inputs.ndim - 1, 1))
    loss = nll_loss(scores, target, weight, ignore_index, reduction, label_smoothing)
    return cast(loss, inputs.dtype)


@operator()
def smooth_l1_loss(
    logits: Floats, labels: Floats, beta: float = 1.0, reduction: Reduction = "none"
) -> Tensor:
    """Quadratic in the error below `beta` and linear above. A reduced loss has shape (1,)."""
    require_shape("labels", labels.layout.spec, logits.shape)
    loss = nn.smooth_l1_loss(logits, labels, reduction=reduction, beta=beta)
    return loss if reduction == "none" else loss[None]


@operator()
def mse_loss(logits: Floats, labels: Floats, reduction: Reduction = "mean") -> Tensor:
    """The squared error."""
    return nn.mse_loss(logits, labels, reduction=reduction)


@operator()
def kl_div(logits: Floats, labels: Floats, reduction: Reduction = "mean") -> Tensor:
    """labels · (log(labels) - logits). `reduction` may also be "batchmean"."""
    require_shape("labels", labels.layout.spec, logits.shape)
    return nn.kl_div(logits, labels, reduction=reduction)


@operator()
def binary_cross_entropy_with_logits(
    logits: Floats,
    label: Floats,
    weight: Floats | None = None,
    pos_weight: Floats | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross entropy of sigmoid(logits) against `label`."""
    require_shape("label", label.layout.spec, logits.shape)
    return nn.binary_cross_entropy_with_logits(
        logits, label, weight, reduction=reduction, pos_weight=pos_weight
    )
