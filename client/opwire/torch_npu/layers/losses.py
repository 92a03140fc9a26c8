"""Cross-entropy losses."""

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.torch_npu.operands import indices_of, nothing, probability, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_cross_entropy_loss", "npu_softmax_cross_entropy_with_logits"]


@operator(spelled={"features": "self"})
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    """-Σ labels · log_softmax(self), for each row of two (B, C) tensors."""
    self = shaped("self", self, "B", "C")
    labels = wide_as(self, "labels", labels, *self.shape)
    return cast(-xp.sum(labels * nn.log_softmax(wide(self)), -1), self.dtype)


@operator(unsupported="lse_square_scale_for_zloss return_zloss")
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss of (N, C) logits, their log-probabilities, and two empty tensors.

    A reduced loss has shape (1,).
    """
    x = shaped("input", input, "N", "C")
    target = indices_of("target", target, len(x), beside=x)
    weight = None if weight is None else wide_as(x, "weight", weight, x.shape[1])
    logs = nn.log_softmax(wide(x))
    if probability("label_smoothing", label_smoothing):
        loss = nn.cross_entropy(
            logs,
            target,
            weight,
            ignore_index=ignore_index,
            reduction=reduction,  # type: ignore[arg-type]
            label_smoothing=label_smoothing,
        )
    else:
        loss = nn.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)  # type: ignore[arg-type]
    return (
        cast(loss, x.dtype).reshape(loss.size),
        cast(logs, x.dtype),
        nothing(x, x.dtype),
        nothing(x, x.dtype),
    )
