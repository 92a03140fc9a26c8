"""Training the lightning indexer to score keys as the attention itself weights them."""

import math
from collections.abc import Callable
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import real, require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import by_shared_heads
from opwire.prims import dtypes
from opwire.torch_npu.attention.layouts import Lengths, Packing, by_heads
from opwire.torch_npu.attention.scoring import CAUSAL_FROM_LAST, Scoring, softmax_parts, with_rope
from opwire.torch_npu.operands import among, indices_of, of_kind, shaped
from opwire.torch_npu.quantization.formats import divided
from opwire.torch_npu.signatures import operator
from opwire.transforms import vjp

__all__ = [
    "npu_dense_lightning_indexer_grad_kl_loss",
    "npu_dense_lightning_indexer_softmax_lse",
    "npu_sparse_lightning_indexer_grad_kl_loss",
]

_NO_LIMIT = 9223372036854775807
_NULLABLE = "layout sparse_mode pre_tokens next_tokens"
# The loss takes the logarithm of no probability below this.
_LEAST = 1e-8


class _Batch:
    """The indexer's operands, and how any tensor of their queries or keys becomes (B, N, S, D)."""

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        lengths: tuple[Lengths, Lengths],
        layout: str,
        sparse_mode: int,
    ) -> None:
        require_choice("layout", layout, ("BSND", "TND"))
        among("sparse_mode", sparse_mode, CAUSAL_FROM_LAST)
        query, key = of_kind("query_index", operands[0]), of_kind("key_index", operands[1])
        self.operands = query, key, shaped("weights", operands[2], *query.shape[:-1], beside=query)
        self._layout, self._packings = layout, []
        query, key = by_heads("query_index", query, layout), by_heads("key_index", key, layout, 1)
        self._extents = [(len(x), x.shape[2]) for x in (query, key)]
        if layout == "TND":
            queries = Packing.by_ends("actual_seq_qlen", lengths[0], query)
            keys = Packing.by_ends("actual_seq_klen", lengths[1], key, len(queries))
            self._packings = [queries, keys]
            query, key = queries.padded(query[..., :1]), keys.padded(key[..., :1])
        sizes = tuple(x.sizes for x in self._packings) or (None, None)
        end = Scoring(1, mode=CAUSAL_FROM_LAST).limits(query, key.shape[2], *sizes)[1]
        limit = key.shape[2] if end is None else end[..., None]
        self.seen = xp.broadcast_to(
            xp.arange(key.shape[2], device=key.device) < limit,
            (len(query), query.shape[2], key.shape[2]),
        )[:, None]

    def _padded(self, name: str, x: Tensor, side: int) -> Tensor:
        samples, steps = self._extents[side]
        shaped(name, x, samples, "N", steps, "D", kinds=dtypes.REAL)
        return self._packings[side].padded(x) if self._packings else x

    def queries(self, name: str, x: Tensor) -> Tensor:
        return self._padded(name, by_heads(name, x, self._layout, kinds=dtypes.REAL), 0)

    def keys(self, name: str, x: Tensor) -> Tensor:
        return self._padded(name, by_heads(name, x, self._layout), 1)

    def statistic(self, name: str, x: Tensor) -> Tensor:
        """As (B, N, S, 1), from one that has the keys' heads, the queries and a group of heads."""
        x = shaped(name, x, *["B"] * (not self._packings), "N2", "S", "G")
        x = (x[None] if self._packings else x).mT
        return self._padded(name, wide(x).reshape(len(x), -1, x.shape[3], 1), 0)

    def laid_out(self, statistic: Tensor) -> Tensor:
        return (self._packings[0].packed(statistic)[0] if self._packings else statistic)[..., 0]

    def scores(self, query: Tensor, key: Tensor, weights: Tensor) -> Tensor:
        """The indexer's, as (B, 1, queries, keys)."""
        query, key = self.queries("query_index", query), self.keys("key_index", key)
        by_head = nn.relu(by_shared_heads(wide(query), wide(key).mT))
        weights = cast(self.queries("weights", weights[..., None]), by_head.dtype)
        return xp.swapaxes(weights.transpose(0, 2, 3, 1) @ xp.swapaxes(by_head, 1, 2), 1, 2)

    def target(
        self,
        operands: tuple[Tensor, Tensor],
        ropes: tuple[Tensor | None, Tensor | None],
        largest: Tensor,
        total: Tensor,
        scale: float,
    ) -> Tensor:
        """The attention's weights, averaged over its heads. Hidden keys get 0."""
        query, key = (
            wide(padded(name, with_rope(f"{name}_rope", of_kind(name, x), rope)))
            for name, padded, x, rope in zip(
                ("query", "key"), (self.queries, self.keys), operands, ropes, strict=True
            )
        )
        scores = by_shared_heads(query, key.mT) * real("scale_value", scale)
        shifted = xp.where(self.seen, scores - self.statistic("softmax_max", largest), -math.inf)
        weights = divided(xp.exp(shifted), self.statistic("softmax_sum", total))
        return xp.mean(weights, 1, keepdims=True)


def _divergence(
    scored: tuple[Tensor, Callable[..., Any]],
    statistics: tuple[Tensor, Tensor],
    seen: Tensor,
    target: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the indexer's operands, and the loss."""
    (scores, pullback), (largest, total) = scored, statistics
    chances = divided(xp.exp(xp.where(seen, scores - largest, -math.inf)), total)
    logs = xp.log(xp.maximum(target, _LEAST)) - xp.log(xp.maximum(chances, _LEAST))
    of_query, of_key, of_weights = pullback(cast(chances - target, scores.dtype))
    return of_query, of_key, of_weights, xp.sum(target * logs).reshape(1)


@operator(nullable=_NULLABLE)
def npu_dense_lightning_indexer_softmax_lse(
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    *,
    actual_seq_qlen: Lengths = None,
    actual_seq_klen: Lengths = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
) -> tuple[Tensor, Tensor]:
    """Each token's largest causal score in `npu_lightning_indexer`, and its softmax's sum.

    Both are (B, 1, S), or (1, T) in layout TND.
    """
    batch = _Batch(
        (query_index, key_index, weights), (actual_seq_qlen, actual_seq_klen), layout, sparse_mode
    )
    largest, total = softmax_parts(batch.scores(*batch.operands), batch.seen)[1:]
    return batch.laid_out(largest), batch.laid_out(total)


@operator(nullable=_NULLABLE)
def npu_dense_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_max_index: Tensor,
    softmax_sum_index: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_klen: Lengths = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of a loss in the indexer's three operands, and the loss.

    That is Σ over tokens of KL(the attention's mean weights ‖ the softmax of the indexer's scores).
    The attention's statistics are (B, N2, S, G), or (N2, T, G), for N2 groups of G heads.
    """
    batch = _Batch(
        (query_index, key_index, weights), (actual_seq_qlen, actual_seq_klen), layout, sparse_mode
    )
    largest, total = (
        batch.statistic(name, of_kind(name, x)[..., None])
        for name, x in (
            ("softmax_max_index", softmax_max_index),
            ("softmax_sum_index", softmax_sum_index),
        )
    )
    target = batch.target(
        (query, key), (query_rope, key_rope), softmax_max, softmax_sum, scale_value
    )
    return _divergence(vjp(batch.scores, *batch.operands), (largest, total), batch.seen, target)


@operator(nullable=_NULLABLE, unsupported="sinks")
def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_klen: Lengths = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`npu_dense_lightning_indexer_grad_kl_loss` over the keys that each token names."""
    batch = _Batch(
        (query_index, key_index, weights), (actual_seq_qlen, actual_seq_klen), layout, sparse_mode
    )
    leading = batch.operands[0].shape[:-2]
    places = indices_of("sparse_indices", sparse_indices, *leading, 1, "n", beside=batch.seen)
    places = batch.queries("sparse_indices", places)
    exists = (places >= 0) & (places < batch.seen.shape[3])

    def named(x: Tensor) -> Tensor:
        return xp.take_along_axis(x, xp.where(exists, places, 0))

    seen = exists & named(batch.seen)
    target = batch.target(
        (query, key), (query_rope, key_rope), softmax_max, softmax_sum, scale_value
    )
    scored = vjp(lambda *operands: named(batch.scores(*operands)), *batch.operands)
    statistics = softmax_parts(scored[0], seen)[1:]
    return _divergence(scored, statistics, seen, xp.where(seen, named(target), 0))
