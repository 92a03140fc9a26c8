"""Filtering a distribution over tokens and drawing from it, in one call."""

import math
from functools import cache
from typing import Any

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import at_least, real, require_choice
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.random.keys import next_key
from opwire.torch_npu.operands import indices_of, nothing, shaped, wide_as
from opwire.torch_npu.signatures import operator

__all__ = ["npu_top_k_top_p_sample"]

# The vendor rounds `ks_max` up to a multiple of the first, and caps it at the second.
_K_MULTIPLE, _LARGEST_K = 8, 1024


@operator(nullable="eps is_need_logits top_k_guess ks_max input_is_logits post_sample")
def npu_top_k_top_p_sample(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    q: Tensor | None = None,
    eps: float = 1e-08,
    is_need_logits: bool = False,
    top_k_guess: int = 32,
    min_ps: Tensor | None = None,
    ks_max: int = 1024,
    input_is_logits: bool = True,
    post_sample: str = "qSample",
    generator: Any = None,
) -> tuple[Tensor, Tensor]:
    """A token for each row of (B, V) logits, and with `is_need_logits` those that it came from.

    A row keeps its `top_k` largest, then its nucleus of mass `top_p`, and then those at least
    `min_ps` times as likely as the first. A k outside 1 to `ks_max`, or a p of 1, keeps all.

    "multiNomial" draws among them, and "None" takes the likeliest. "qSample" takes the largest
    probability / (|q| + eps), where the i-th kept token meets column i. They are in falling order,
    or in their own if neither k nor p applies.
    """
    require_choice("post_sample", post_sample, ("qSample", "multiNomial", "None"))
    x = cast(shaped("logits", logits, "B", "V"), dtypes.float32)
    absent = -math.inf if input_is_logits else 0
    k = indices_of("top_k", top_k, len(x), beside=x)[:, None]
    p = wide_as(x, "top_p", top_p, len(x))[:, None]
    most = at_least(1, "ks_max", ks_max) + -ks_max % _K_MULTIPLE
    has_no_k = (k < 1) | (k > min(most, _LARGEST_K, x.shape[1]))

    order, ranks = xp.argsort(-x, -1), xp.arange(x.shape[1], device=x.device)
    kept = has_no_k | (ranks < k)
    chances = xp.where(kept, xp.take_along_axis(x, order), absent)
    chances = nn.softmax(chances) if input_is_logits else chances
    kept = kept & ((p >= 1) | (xp.cumulative_sum(chances, -1) - chances < p))
    if min_ps is not None:
        share = wide_as(x, "min_ps", min_ps, len(x))[:, None]
        kept = kept & (share < 1) & (chances >= chances[:, :1] * share)
    kept = kept | (ranks == 0)

    @cache
    def by_token() -> Tensor:
        return xp.scatter_along_axis(xp.zeros_like(kept), order, kept)

    if post_sample == "multiNomial":
        if q is not None:
            raise ValueError('q is not supported with "multiNomial"; expected None')
        key, weights = next_key(generator, x.device), xp.where(kept, chances, 0)
        drawn = bind(prims.draw_indices, key, weights, count=1, replace=True)
    elif post_sample == "qSample" and q is not None:
        in_own_order = order
        if min_ps is not None:
            in_own_order = xp.take_along_axis(xp.cumulative_sum(by_token(), -1), order) - 1
        columns = xp.where(has_no_k & (p >= 1) & kept, in_own_order, ranks)
        noise = xp.take_along_axis(wide_as(x, "q", q, *x.shape), columns)
        odds = xp.where(kept, chances / (abs(noise) + real("eps", eps)), -math.inf)
        drawn = xp.argmax(odds, -1, keepdims=True)
    else:
        drawn = nothing(x, dtypes.int64, (len(x), 1))
    return (
        xp.take_along_axis(order, drawn)[:, 0],
        xp.where(by_token(), x, absent) if is_need_logits else nothing(x),
    )
