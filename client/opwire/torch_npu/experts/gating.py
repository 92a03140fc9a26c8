"""Choosing each token's experts from its scores."""

import math

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import integer, real
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.operands import indices_of, nothing, of_kind, shaped, wide_as, zero_or_one
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_backward",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_gating_top_k_softmax_v2",
]


def _count(name: str, k: int, most: int) -> int:
    if not 1 <= integer(name, k) <= most:
        raise ValueError(f"{name} is {k}; expected 1 to {most}")
    return int(k)


def _chosen(experts: Tensor, finished: Tensor | None, count: int) -> Tensor:
    """As int32, with the number of experts for a token that is finished."""
    if finished is not None:
        done = shaped(
            "finished", finished, *experts.shape[:-1], kinds=dtypes.BOOLEAN, beside=experts
        )
        experts = xp.where(done[..., None], count, experts)
    return cast(experts, dtypes.int32)


def _scores(x: Tensor) -> Tensor:
    x = of_kind("x", x)
    require_rank("x", x.layout.spec, 2, 3)
    return x


@operator()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's `k` largest softmax weights, their experts, and rows numbered by column."""
    x = _scores(x)
    weights, experts = xp.top_k(nn.softmax(x), _count("k", k, x.shape[-1]))
    rows = xp.arange(experts.size, dtype=dtypes.int32, device=x.device).reshape(k, *x.shape[:-1])
    return weights, _chosen(experts, finished, x.shape[-1]), xp.moveaxis(rows, 0, -1).copy()


@operator(nullable="renorm output_softmax")
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor,
    *,
    k: int = 1,
    finished: Tensor | None = None,
    renorm: int = 0,
    output_softmax: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's `k` largest weights, their experts, and the whole softmax if it is asked for.

    With `renorm`, the softmax is of the `k` largest scores alone, and the whole one is not given.
    """
    x, renorm = _scores(x), zero_or_one("renorm", renorm)
    whole = wide(x) if renorm else nn.softmax(wide(x))
    weights, experts = xp.top_k(whole, _count("k", k, x.shape[-1]))
    weights = cast(nn.softmax(weights) if renorm else weights, x.dtype)
    return (
        weights,
        _chosen(experts, finished, x.shape[-1]),
        whole if output_softmax and not renorm else nothing(x),
    )


def within_best_groups(
    scores: Tensor, groups: int, kept: int, ranked_by: int, fill: float
) -> Tensor:
    """`scores`, with `fill` outside the `kept` groups whose `ranked_by` best sum to the most."""
    tokens, experts = scores.shape
    if experts % groups:
        raise ValueError(f"there are {experts} experts; expected a multiple of {groups} groups")
    grouped = scores.reshape(tokens, groups, experts // groups)
    merits = (
        xp.max(grouped, -1) if ranked_by == 1 else xp.sum(xp.top_k(wide(grouped), ranked_by)[0], -1)
    )
    best = xp.top_k(merits, kept)[1]
    is_kept = xp.scatter_along_axis(nothing(scores, dtypes.bool_, merits.shape), best, True)
    return xp.where(is_kept[..., None], grouped, fill).reshape(scores.shape)


@operator(unsupported="input_ids tid2eid")
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weights and `k` experts, from its `k_group` best groups; and all its scores.

    Scores are a softmax, or sigmoids if `norm_type` is 1. `bias` counts only for the choice.
    A group ranks by its best score, or its two best if `group_select_mode` is 1. Sigmoids are
    scaled to sum to 1, and with `renorm` so is a softmax. `out_flag` changes nothing.
    """
    x, sigmoids = shaped("x", x, "T", "E"), zero_or_one("norm_type", norm_type)
    scores = ranked = (nn.sigmoid if sigmoids else nn.softmax)(wide(x))
    if bias is not None:
        ranked = scores + wide_as(x, "bias", bias, x.shape[1])
    groups = _count("group_count", group_count, x.shape[1])
    kept, ranked_by = (
        _count("k_group", k_group, groups),
        1 + zero_or_one("group_select_mode", group_select_mode),
    )
    if kept < groups:
        ranked = within_best_groups(ranked, groups, kept, ranked_by, -math.inf)
    experts = xp.top_k(ranked, _count("k", k, x.shape[1] // groups * kept))[1]
    weights = xp.take_along_axis(scores, experts)
    if zero_or_one("renorm", renorm) or sigmoids:
        weights = weights / (xp.sum(weights, -1, keepdims=True) + real("eps", eps))
    weights = cast(weights * real("routed_scaling_factor", routed_scaling_factor), x.dtype)
    return weights, cast(experts, dtypes.int32), scores


@operator(unsupported="renorm", spelled={"expert_idx": "expertIdx"})
def npu_moe_gating_top_k_backward(
    x_norm: Tensor,
    grad_y: Tensor,
    expertIdx: Tensor,  # noqa: N803
    *,
    renorm: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> Tensor:
    """The gradient of `npu_moe_gating_top_k` in its input, from its scores and its experts."""
    scores = wide(shaped("x_norm", x_norm, "T", "E"))
    grad = shaped("grad_y", grad_y, len(scores), "k", beside=scores)
    experts = indices_of("expertIdx", expertIdx, *grad.shape, beside=scores)
    chosen, of_chosen = (
        xp.take_along_axis(scores, experts),
        cast(grad, scores.dtype) * real("routed_scaling_factor", routed_scaling_factor),
    )
    if zero_or_one("norm_type", norm_type):
        total = xp.sum(chosen, -1, keepdims=True) + real("eps", eps)
        of_chosen = (of_chosen - xp.sum(of_chosen * chosen, -1, keepdims=True) / total) / total
        own = of_chosen * chosen * (1 - chosen)
        shared = xp.broadcast_to(scalar(0, scores.dtype), scores.shape)
    else:
        own = of_chosen * chosen
        shared = -xp.sum(own, -1, keepdims=True) * scores
    return cast(xp.scatter_along_axis(shared, experts, own, mode="add"), grad.dtype)
