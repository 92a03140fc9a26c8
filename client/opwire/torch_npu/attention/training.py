"""`npu_fusion_attention` in its three versions, and their explicit gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import opwire.array_api as xp
from opwire.array_api import recording
from opwire.array_api.arguments import at_least, integers, real, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.random import keys
from opwire.torch_npu.attention.backward import Problem, share_of_gradients
from opwire.torch_npu.attention.layouts import Lengths, Packing, Sizes, by_heads, laid_out
from opwire.torch_npu.attention.scoring import (
    CAUSAL_FROM_LAST,
    MASK_ALONE,
    NO_BAND,
    Attended,
    Dropout,
    Scoring,
    masked_by,
    with_rope,
)
from opwire.torch_npu.layers.dropout import kept_by, key_of
from opwire.torch_npu.operands import among, nothing, of_kind, probability, shaped, zero_or_one
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.tensors.bits import flags_of

__all__ = [
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v2",
    "npu_fusion_attention_grad_v3",
    "npu_fusion_attention_v2",
    "npu_fusion_attention_v3",
]

# The sparse modes that are causal from the last key, after a prefix that every query sees.
_PREFIX_MODES = (5, 6)
_NO_LIMIT = 2147483647
# The offset that a compiled call reports, whose draws differ from one replay to the next.
_UNKNOWN = -1


class _Call(NamedTuple):
    """What the versions and their gradients share, under the first version's names."""

    head_num: int
    input_layout: str
    atten_mask: Tensor | None
    scale: float
    keep_prob: float
    band: tuple[int, int]
    inner_precise: int
    actual_seq_qlen: Lengths
    actual_seq_kvlen: Lengths
    sparse_mode: int
    softmax_layout: str
    prefix: Lengths
    pse_type: int = 1

    @property
    def _statistics(self) -> str:
        return "TND" if self.input_layout == "TND" else "BNSD"

    def run(
        self, kept: Callable[[int], Tensor], *operands: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        found = self._posed(kept, *operands).attended()
        result = laid_out(found.result, self.input_layout)
        return result, *found.statistics(self._statistics), nothing(result, result.dtype)

    def _posed(
        self,
        kept: Callable[[int], Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        pse: Tensor | None = None,
        query_rope: Tensor | None = None,
        key_rope: Tensor | None = None,
        sink: Tensor | None = None,
    ) -> Problem:
        layout = self.input_layout
        require_choice("input_layout", layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
        require_choice("softmax_layout", self.softmax_layout, ("", "TND")[: 1 + (layout == "TND")])
        among("inner_precise", self.inner_precise, 0, 1, 2, 3)
        query = by_heads("query", query, layout, at_least(1, "head_num", self.head_num))
        heads: int | str = (
            "N" if "N" in layout else shaped("key", key, *layout).shape[2] // max(query.shape[3], 1)
        )
        key = by_heads("key", key, layout, heads)
        value = by_heads("value", value, layout, key.shape[1])
        query, key = (
            with_rope(name, x, None if rope is None else by_heads(name, rope, layout, x.shape[1]))
            for name, x, rope in (("query_rope", query, query_rope), ("key_rope", key, key_rope))
        )
        scoring = self._scoring(kept, pse, sink)
        if layout == "TND":
            queries = Packing.by_ends("actual_seq_qlen", self.actual_seq_qlen, query)
            keys = Packing.by_ends("actual_seq_kvlen", self.actual_seq_kvlen, key, len(queries))
            scoring = self._with_prefix(scoring, len(queries), key)
            return Problem(scoring, (query, key, value), (queries, keys))
        for name in ("actual_seq_qlen", "actual_seq_kvlen"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} is not supported in layout {layout}; expected None")
        return Problem(self._with_prefix(scoring, len(query), key), (query, key, value))

    def _with_prefix(self, scoring: Scoring, sequences: int, key: Tensor) -> Scoring:
        is_given = self.prefix is not None and len(self.prefix) > 0
        if is_given != (self.sparse_mode in _PREFIX_MODES):
            raise ValueError(f"sparse_mode is {self.sparse_mode}; expected prefix with 5 or 6 only")
        if not is_given:
            return scoring
        lengths = Sizes.of("prefix", self.prefix, sequences, key.shape[2], key)
        return scoring._replace(mode=CAUSAL_FROM_LAST, prefix=lengths.values)

    def _scoring(
        self, kept: Callable[[int], Tensor], pse: Tensor | None, sink: Tensor | None
    ) -> Scoring:
        mode = among("sparse_mode", self.sparse_mode, *range(5), *_PREFIX_MODES)
        hidden, mode = masked_by(
            self.atten_mask, CAUSAL_FROM_LAST if mode in _PREFIX_MODES else mode
        )
        scale = real("scale", self.scale)
        before_scaling = zero_or_one("pse_type", self.pse_type)
        bias = (
            None
            if pse is None
            else (
                "pse",
                wide(of_kind("pse", pse)) * scale if before_scaling else of_kind("pse", pse),
            )
        )
        # Here the vendor asks that mode 0's band agree with the mask, so the mask alone decides.
        band = integers("the band", self.band)[:2] if mode else NO_BAND
        return Scoring(
            scale,
            hidden,
            mode or MASK_ALONE,
            (band[0], band[1]),
            bias,
            sinks=sink,
            dropout=Dropout(self.dropout_p, kept) if self.dropout_p else None,
        )

    @property
    def dropout_p(self) -> float:
        return 1 - probability("keep_prob", self.keep_prob)

    def numbered(
        self, dropout_mask: Tensor | None, seed: int, offset: int, query: Tensor, *others: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
        """`run`, and then the seed, the offset and the length of its dropout."""
        counts, query = [0], tensor(query)

        def kept(count: int) -> Tensor:
            counts.append(count)
            if dropout_mask is None:
                key = (
                    _given_key(seed, offset, query)
                    if is_seeded
                    else keys.next_key(None, query.device)
                )
                return kept_by(key, count, self.dropout_p)
            return flags_of("dropout_mask", tensor(dropout_mask, query), count)

        is_seeded = bool(seed or offset)
        if dropout_mask is None and self.dropout_p and not is_seeded:
            seed, offset = (0, _UNKNOWN) if recording.thread.recorder else keys.get_state()
        results = self.run(kept, query, *others)
        return *results, (seed + 2**63) % 2**64 - 2**63, offset, counts[-1]

    def gradients(
        self,
        key: Callable[[], Tensor],
        dy: Tensor,
        saved: Sequence[Tensor | None],
        *operands: Tensor | None,
    ) -> Any:
        """The gradient of each of `run`'s operands, or an empty tensor for one that is None.

        `saved` has the forward call's two statistics and its result.
        """
        given = {place: tensor(x, dy) for place, x in enumerate(operands) if x is not None}
        like, names = given[0], ("softmax_max", "softmax_sum", "attention_in")
        for name, x in zip(names, saved, strict=True):
            if x is None:
                raise ValueError(f"{name} is None; expected the forward call's")

        def posed(*values: Tensor) -> Problem:
            moving = dict(zip(given, values, strict=True))
            inputs: Any = map(moving.get, range(len(operands)))
            return self._posed(lambda count: kept_by(key(), count, self.dropout_p), *inputs)

        result, grad = (
            by_heads(name, x, self.input_layout, self.head_num)  # type: ignore[arg-type]
            for name, x in ((names[2], saved[2]), ("dy", dy))
        )
        largest, total = (
            by_heads(name, x, self._statistics, self.head_num)[..., 0]  # type: ignore[arg-type]
            for name, x in zip(names[:2], saved, strict=False)
        )
        whole = Attended(result, largest, total)
        found = dict(
            zip(given, share_of_gradients(posed, whole, grad, *given.values()), strict=True)
        )
        return [found[n] if n in found else nothing(like, like.dtype) for n in range(len(operands))]


@operator(unsupported="padding_mask")
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """softmax(scale · (query · keyᵀ + pse)) · value, in layout BSH, SBH, BSND, BNSD or TND.

    `atten_mask` is true where a key is hidden. Given one, `sparse_mode` 2 and 3 are causal from
    the first and the last key, and 4 is a band; these do not read it. Modes 5 and 6 are mode 3,
    with each sequence's first `prefix` keys seen by all its queries. After the result come each
    row's largest score and sum of weights, an empty tensor, and dropout's seed, offset and length.
    """
    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale,
        keep_prob,
        (pre_tockens, next_tockens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
    )
    return call.numbered(dropout_mask, seed, offset, query, key, value, pse, None, None, sink)


@operator(unsupported="padding_mask q_start_idx kv_start_idx")
def npu_fusion_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: Lengths = None,
    kv_start_idx: Lengths = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """`npu_fusion_attention`, with features for positions. `pse_type` 0 does not scale `pse`."""
    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale,
        keep_prob,
        (pre_tokens, next_tokens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
        pse_type,
    )
    return call.numbered(
        dropout_mask, seed, offset, query, key, value, pse, query_rope, key_rope, sink
    )


@operator(
    unsupported="padding_mask",
    out="attention_score softmax_max softmax_sum softmax_out seed offset",
    workspace=True,
)
def npu_fusion_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_fusion_attention`, with dropout's seed and offset as tensors, for graphs."""
    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale,
        keep_prob,
        (pre_tockens, next_tockens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
    )
    query = tensor(query)
    drawn = (
        keys.next_key(None, query.device) if call.dropout_p else nothing(query, dtypes.uint64, (2,))
    )
    results = call.run(
        lambda count: kept_by(drawn, count, call.dropout_p),
        query,
        key,
        value,
        pse,
        None,
        None,
        sink,
    )
    return *results, cast(drawn[:1], dtypes.int64), cast(drawn[1:], dtypes.int64)


def _given_key(seed: int, offset: int, like: Tensor) -> Tensor:
    if offset == _UNKNOWN:
        raise ValueError("offset is that of a compiled call; use npu_fusion_attention_v3 there")
    return key_of(seed, offset, tensor(like))


@operator(unsupported="padding_mask")
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_fusion_attention` in the query, key, value, `pse` and `sink`.

    The statistics and `attention_in` may be those of more keys than these, as in ring attention.
    The results are then these keys' share.
    """
    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale_value,
        keep_prob,
        (pre_tockens, next_tockens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
    )
    found = call.gradients(
        partial(_given_key, seed, offset, dy),
        dy,
        (softmax_max, softmax_sum, attention_in),
        query,
        key,
        value,
        pse,
        None,
        None,
        sink,
    )
    return (*found[:4], found[6])


@operator(unsupported="padding_mask q_start_idx kv_start_idx")
def npu_fusion_attention_grad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Lengths = None,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: Lengths = None,
    kv_start_idx: Lengths = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_fusion_attention_grad`, with the gradients of the two ropes before that of `sink`."""
    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale_value,
        keep_prob,
        (pre_tokens, next_tokens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
        pse_type,
    )
    return tuple(
        call.gradients(
            partial(_given_key, seed, offset, dy),
            dy,
            (softmax_max, softmax_sum, attention_in),
            query,
            key,
            value,
            pse,
            query_rope,
            key_rope,
            sink,
        )
    )


@operator(unsupported="padding_mask", out="dq dk dv dpse dsink", workspace=True)
def npu_fusion_attention_grad_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    prefix: Lengths = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_fusion_attention_grad`, with the seed and the offset as tensors."""

    def drawn() -> Tensor:
        if seed is None or offset is None:
            raise ValueError("keep_prob is below 1; expected the forward call's seed and offset")
        words = [
            of_kind(name, x, dtypes.INTEGRAL, beside=tensor(dy)).reshape(1)
            for name, x in (("seed", seed), ("offset", offset))
        ]
        return cast(xp.concat(words), dtypes.uint64)

    call = _Call(
        head_num,
        input_layout,
        atten_mask,
        scale_value,
        keep_prob,
        (pre_tockens, next_tockens),
        inner_precise,
        actual_seq_qlen,
        actual_seq_kvlen,
        sparse_mode,
        softmax_layout,
        prefix,
    )
    found = call.gradients(
        drawn,
        dy,
        (softmax_max, softmax_sum, attention_in),
        query,
        key,
        value,
        pse,
        None,
        None,
        sink,
    )
    return (*found[:4], found[6])
