"""A linear layer and its cross-entropy, in steps between which ranks that each hold part of the
vocabulary combine their sums.
"""

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import indices_of, shaped, wide_as
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.bits import packed, unpacked

__all__ = [
    "npu_fused_cross_entropy_loss_with_max_sum",
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
    "npu_fused_linear_online_max_sum",
]


def _layer(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    x = shaped("input", input, "N", "H")
    return x, shaped("weight", weight, "V", x.shape[1], kinds=frozenset({x.dtype}), beside=x)


def _softmax(logits: Tensor, logits_max: Tensor, sum_exp_logits: Tensor) -> Tensor:
    peaks = wide_as(logits, "logits_max", logits_max, len(logits))
    totals = wide_as(logits, "sum_exp_logits", sum_exp_logits, len(logits))
    return xp.exp(wide(logits) - peaks[:, None]) / totals[:, None]


@operator()
def npu_fused_linear_online_max_sum(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    return_logits: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The statistics of the logits `input @ weight.T`, for the words from one index to the other.

    Returns each row's largest logit, the sum of the exponentials below it, the target's logit
    below it, a set bit for each target that is another rank's, the targets counted from
    `vocab_start_index`, and the logits or None. Both indices are included.
    """
    x, weight = _layer(input, weight)
    target = shaped("target", target, len(x), kinds=dtypes.INTEGRAL, beside=x)
    first = at_least(0, "vocab_start_index", vocab_start_index)
    last = at_least(first, "vocab_end_index", vocab_end_index)
    logits = x @ weight.T
    peaks = xp.max(wide(logits), 1)
    totals = xp.sum(xp.exp(wide(logits) - peaks[:, None]), 1)
    elsewhere = (target < first) | (target > last)
    local = xp.where(elsewhere, 0, target - first)
    picked = xp.where(elsewhere, 0, xp.take_along_axis(logits, local[:, None], 1)[:, 0] - peaks)
    bits = ~packed(~elsewhere)  # the spare bits are set
    return peaks, totals, picked, bits, local, logits if return_logits else None


@operator(nullable="label_smoothing", unsupported="label_smoothing input weight")
def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor,
    sum_exp_logits: Tensor,
    predicted_logits: Tensor,
    *,
    label_smoothing: float = 0.0,
    input: Tensor | None = None,
    weight: Tensor | None = None,
    vocab_parallel_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss from all ranks' statistics, and the softmax of this rank's logits or None."""
    peaks = shaped("logits_max", logits_max, "N")
    totals = wide_as(peaks, "sum_exp_logits", sum_exp_logits, len(peaks))
    loss = xp.log(totals) - wide_as(peaks, "predicted_logits", predicted_logits, len(peaks))
    if vocab_parallel_logits is None:
        return loss, None
    logits = shaped("vocab_parallel_logits", vocab_parallel_logits, len(peaks), "V", beside=peaks)
    return loss, _softmax(logits, peaks, totals)


@operator(unsupported="label_smoothing")
def npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    target_mask: Tensor,
    masked_target: Tensor,
    label_smoothing: float = 0.0,
    logits_max: Tensor | None = None,
    sum_exp_logits: Tensor | None = None,
    softmax: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `input` and `weight`, from the softmax or else from its two statistics."""
    x, weight = _layer(input, weight)
    if softmax is not None:
        shares = wide_as(x, "softmax", softmax, len(x), len(weight))
    elif logits_max is None or sum_exp_logits is None:
        raise ValueError("softmax is None; expected it, or both logits_max and sum_exp_logits")
    else:
        shares = _softmax(x @ weight.T, logits_max, sum_exp_logits)
    bits = shaped("target_mask", target_mask, "bytes", kinds=frozenset({dtypes.uint8}), beside=x)
    if 8 * len(bits) < len(x):
        raise ValueError(f"target_mask has {len(bits)} bytes; expected {len(x)} bits or more")
    local = indices_of("masked_target", masked_target, len(x), beside=x)
    hits = cast(~unpacked(bits)[: len(x), None], shares.dtype)
    slopes = xp.scatter_along_axis(shares, local[:, None], -hits, 1, mode="add")
    slopes = slopes * wide_as(x, "grad", grad, len(x))[:, None]
    return cast(slopes @ wide(weight), x.dtype), cast(slopes.T @ wide(x), x.dtype)
