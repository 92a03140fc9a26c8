"""Multi-head latent attention, whose keys have a part with positions and a part without."""

from typing import Any

import numpy as np

from opwire.array_api.arguments import real, require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import by_shared_heads
from opwire.prims import dtypes
from opwire.torch_npu.atb.attention import Paged, by_tokens, cache_of
from opwire.torch_npu.attention.layouts import Lengths, Packing, laid_out
from opwire.torch_npu.attention.merging import merged
from opwire.torch_npu.attention.pages import attend_in_place, can_attend_in_place
from opwire.torch_npu.attention.scoring import (
    CAUSAL_FROM_FIRST,
    CAUSAL_FROM_LAST,
    MASK_ALONE,
    Scoring,
    with_rope,
)
from opwire.torch_npu.attention.workspaces import workspace_for
from opwire.torch_npu.operands import shaped, wide_as
from opwire.torch_npu.signatures import ATB, operator


def _in_place(paged: Paged, width: int, scale: float) -> Tensor:
    """Attention that reads the latents where they lie. The ropes' scores are added as a mask."""
    (latents, ropes), query = paged.caches, paged.query
    scores = by_shared_heads(wide(query[..., width:]) * scale, wide(paged.gathered(ropes)).mT)
    scoring = Scoring(scale, bias=("k_rope", scores))
    return attend_in_place(
        scoring, query[..., :width], latents, latents, paged.table, None, paged.keys
    )


@operator(ATB, out="output lse", workspace=True)
def npu_multi_head_latent_attention(
    q_nope: Tensor,
    q_rope: Tensor,
    ctkv: Tensor,
    k_rope: Tensor,
    block_tables: Tensor,
    context_lens: Lengths,
    q_headnum: int,
    qk_scale: float,
    kv_headnum: int,
    return_lse: bool = False,
    *,
    mask: Tensor | None = None,
    qseqlen: Lengths = None,
    qk_descale: Tensor | None = None,
    pv_descale: Tensor | None = None,
    mask_type: str | None = None,
    calc_type: str | None = None,
    cache_mode: str | None = None,
) -> Any:
    """Paged attention in which `ctkv` is both the values and the first features of the keys.

    With `qseqlen`, a sequence has several queries. Mask type "mask_type_spec" adds a `mask` with a
    row for each, and "mask_type_free" is causal. With `return_lse`, the log-sum-exps come second.

    In cache mode "int8_nzcache", `q_nope` and `ctkv` are int8. For each head, `qk_descale` then
    multiplies their product, and `pv_descale` the result.
    """
    require_choice("cache_mode", cache_mode or "krope_ctkv", ("krope_ctkv", "int8_nzcache"))
    is_int8 = cache_mode == "int8_nzcache"
    if any((x is not None) != is_int8 for x in (qk_descale, pv_descale)):
        raise ValueError('expected qk_descale and pv_descale with cache_mode "int8_nzcache" alone')
    kinds = frozenset({dtypes.int8}) if is_int8 else dtypes.FLOATING
    require_choice(
        "calc_type",
        calc_type or "calc_type_undefined",
        ("calc_type_undefined", "calc_type_spec", "calc_type_ring"),
    )
    require_choice(
        "mask_type",
        kind := mask_type or "undefined",
        ("undefined", "mask_type_spec", "mask_type_free"),
    )
    query = by_tokens("q_nope", q_nope, q_headnum, kinds)
    rope = by_tokens("q_rope", q_rope, q_headnum)
    dtype = rope.dtype
    if qk_descale is not None:
        rope = wide(rope)
        scales = wide_as(rope, "qk_descale", qk_descale, q_headnum)
        query = cast(query, rope.dtype) * scales[:, None, None]
    paged = Paged(
        with_rope("q_rope", query, rope),
        cache_of("ctkv", ctkv, kv_headnum, kinds),
        cache_of("k_rope", k_rope, kv_headnum),
        block_tables,
        context_lens,
        qseqlen,
    )
    scoring = Scoring(
        real("qk_scale", qk_scale),
        mode=CAUSAL_FROM_LAST if kind == "mask_type_free" else MASK_ALONE,
        cuts=True,
    )
    if kind == "mask_type_spec":
        scoring = scoring._replace(
            bias=("mask", paged.by_rows(shaped("mask", mask, query.shape[2], "keys")))  # type: ignore[arg-type]
        )
    elif mask is not None and kind == "undefined":
        raise ValueError("got a mask without mask_type; expected its type")
    if (
        kind == "undefined"
        and not return_lse
        and can_attend_in_place(scoring, paged.query, *paged.caches)
    ):
        return laid_out(paged.packed(_in_place(paged, query.shape[3], scoring.scale)), "TND")
    values, ropes = map(paged.gathered, paged.caches)
    if is_int8:
        values, ropes = cast(values, query.dtype), cast(ropes, query.dtype)
    found = scoring.padded(
        paged.query, with_rope("k_rope", values, ropes), values, paged.queries, paged.keys
    )
    result = laid_out(paged.packed(found.result), "TND")
    if pv_descale is not None:
        result = cast(result * wide_as(result, "pv_descale", pv_descale, q_headnum)[:, None], dtype)
    return (
        (result, cast(laid_out(paged.packed(found.log_sum_exp()), "TND"), dtype))
        if return_lse
        else result
    )


@operator(ATB, out="output softmax_lse")
def npu_ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    *,
    pre_out: Tensor | None = None,
    prev_lse: Tensor | None = None,
    qk_scale: float = 1,
    kernel_type: str | None = None,
    mask_type: str | None = None,
    input_layout: str | None = None,
    calc_type: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention within packed sequences, joined to an earlier result; and the (N, T) log-sum-exps.

    `seqlen` has the lengths, or a row for the queries' and one for the keys'. Query i sees keys 0
    to i unless `mask_type` is "no_mask"; `mask` is not read. "calc_type_first_ring" joins nothing.
    """
    require_choice(
        "kernel_type",
        kernel_type or "kernel_type_default",
        ("kernel_type_default", "kernel_type_high_precision"),
    )
    require_choice("input_layout", input_layout or "type_bsnd", ("type_bsnd",))
    require_choice("mask_type", mask_type or "mask_type_triu", ("no_mask", "mask_type_triu"))
    require_choice(
        "calc_type", calc_type or "calc_type_default", ("calc_type_default", "calc_type_first_ring")
    )
    query = with_rope(
        "q_rope", by_tokens("q_nope", q_nope, head_num), by_tokens("q_rope", q_rope, head_num)
    )
    key = with_rope(
        "k_rope", by_tokens("k_nope", k_nope, kv_head_num), by_tokens("k_rope", k_rope, kv_head_num)
    )
    counts, lengths = seqlen if np.ndim(seqlen) == 2 else (seqlen, seqlen)
    queries = Packing.by_sizes("seqlen", counts, query)
    scoring = Scoring(
        real("qk_scale", qk_scale), mode=MASK_ALONE if mask_type == "no_mask" else CAUSAL_FROM_FIRST
    )
    found = scoring.packed(
        query,
        key,
        by_tokens("value", value, kv_head_num),
        queries,
        Packing.by_sizes("seqlen", lengths, key, len(queries)),
    )
    result, logs = found.result, found.log_sum_exp()
    if calc_type != "calc_type_first_ring":
        if pre_out is None or prev_lse is None:
            raise ValueError("pre_out or prev_lse is None; expected both after the first ring")
        earlier = wide_as(query, "prev_lse", prev_lse, head_num, query.shape[2])[None, ..., None]
        before = shaped("pre_out", by_tokens("pre_out", pre_out, head_num), *result.shape)
        result, logs = merged([result, before], [logs, earlier])
    return laid_out(result, "TND"), logs[0, ..., 0]


_npu_multi_head_latent_attention_get_workspace = workspace_for(
    npu_multi_head_latent_attention, "_npu_multi_head_latent_attention_get_workspace", ATB
)
