"""Attention for inference, and the rotary embedding."""

import math

import numpy as np

import opwire.array_api as xp
from opwire import prims
from opwire.aclnn.ops.operands import FLOATS, one_of, refuse, require_dtype_of
from opwire.aclnn.status import require_present
from opwire.aclnn.table import Other, Out, operator
from opwire.array_api.arguments import at_least, require_choice
from opwire.array_api.conversion import constant
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.attending import attend
from opwire.prims import dtypes
from opwire.prims.core import require_broadcasts_to, require_dtype, require_rank
from opwire.prims.layout import Shape

_HALF, _INTERLEAVE, _QUARTER, _INTERLEAVE_HALF = range(4)
_DEFAULT_MASK, _ALL_MASK, _LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL, _BAND = range(5)
# Wider than any sequence, and safe to add to.
_WIDEST_BAND = 2**48


@operator("rotary_position_embedding", FLOATS)
def RotaryPositionEmbedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int, out: Out) -> Tensor:
    """x · cos + rotated(x) · sin. Modes 0 to 3 pair halves, neighbours, quarters, or neighbours
    that are first sorted into halves.
    """
    require_dtype_of(x, cos=cos, sin=sin)
    require_rank("x", x.layout.spec, 1)
    *rows, depth = x.shape
    parts = 4 if one_of("mode", mode, 0, 1, 2, 3) == _QUARTER else 2
    if depth % parts:
        raise ValueError(f"x has shape {x.shape}; expected a last extent that {parts} divides")
    for name, table in (("cos", cos), ("sin", sin)):
        require_broadcasts_to(name, table.layout.spec, x.shape)
        if table.shape[-1:] != (depth,):
            raise ValueError(f"{name} has shape {table.shape}; expected a last extent of {depth}")
    if mode == _INTERLEAVE_HALF:
        x = x.reshape(*rows, depth // 2, 2).mT.reshape(x.shape)
    operands = [wide(t) for t in (x, cos, sin)]
    if mode == _QUARTER:  # each half is rotated on its own
        operands = [t.reshape(*t.shape[:-1], 2, depth // 2) for t in operands]
    return bind(prims.rotary_embedding, *operands, interleaved=mode == _INTERLEAVE).reshape(x.shape)


def _by_heads(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """`x` as (B, N, S, D)."""
    require_rank(name, x.layout.spec, len(layout), len(layout))
    if layout == "BSH" and x.shape[2] % heads == 0:
        return xp.swapaxes(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 1, 2)
    if layout == "BSH" or x.shape[layout.index("N")] != heads:
        raise ValueError(f"{name} has shape {x.shape}; expected {heads} heads, in layout {layout}")
    return x if layout == "BNSD" else xp.swapaxes(x, 1, 2)


def _only(name: str, tensors: list[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(f"{name} has {len(tensors)} tensors; expected one, for the whole batch")
    return tensors[0]


def _lengths(name: str, given: Shape | None, batch: int, most: int) -> Tensor:
    """Each sample's length, as (B, 1) or one for all."""
    if not given:
        return scalar(most, dtypes.int64)
    if (
        1 < len(given) < batch
        or not 0 <= min(given[:batch] or given) <= max(given[:batch] or given) <= most
    ):
        raise ValueError(f"{name} is {list(given)}; expected 1 or {batch} lengths, up to {most}")
    return constant(np.array(given[:batch], np.int64)[:, None], None)


def _fitted(name: str, x: Tensor, scores: Shape) -> Tensor:
    """A mask or bias for the scores. It may be padded, or repeated by its strides."""
    if x.ndim == 2:
        x = x[:, None, None] if scores[2] == 1 and len(x) == scores[0] else x[None, None]
    elif x.ndim == 3:
        x = x[:, None]
    require_rank(name, x.layout.spec, 4, 4)
    x = x[:, :, : scores[2], : scores[3]]
    require_broadcasts_to(name, x.layout.spec, scores)
    return x[tuple(slice(None if stride else 1) for stride in x.strides)]


@operator("fused_infer_attention_score_v2", dtypes.HALF)
def FusedInferAttentionScoreV2(
    query: Tensor,
    key: list[Tensor],
    value: list[Tensor],
    pseShiftOptional: Tensor | None,
    attenMaskOptional: Other | None,
    actualSeqLengthsOptional: Shape | None,
    actualSeqLengthsKvOptional: Shape | None,
    deqScale1Optional: Other | None,
    quantScale1Optional: Other | None,
    deqScale2Optional: Other | None,
    quantScale2Optional: Other | None,
    quantOffset2Optional: Other | None,
    antiquantScaleOptional: Other | None,
    antiquantOffsetOptional: Other | None,
    blockTableOptional: Other | None,
    queryPaddingSizeOptional: Other | None,
    kvPaddingSizeOptional: Other | None,
    keyAntiquantScaleOptional: Other | None,
    keyAntiquantOffsetOptional: Other | None,
    valueAntiquantScaleOptional: Other | None,
    valueAntiquantOffsetOptional: Other | None,
    keySharedPrefixOptional: Other | None,
    valueSharedPrefixOptional: Other | None,
    actualSharedPrefixLenOptional: Shape | None,
    numHeads: int,
    scaleValue: float,
    preTokens: int,
    nextTokens: int,
    inputLayout: str,
    numKeyValueHeads: int,
    sparseMode: int,
    innerPrecise: int,
    blockSize: int,
    antiquantMode: int,
    softmaxLseFlag: bool,
    keyAntiquantMode: int,
    valueAntiquantMode: int,
    attentionOut: Out,
    softmaxLse: Out | None,
) -> tuple[Tensor, Tensor | None]:
    """softmax(scale · query · keyᵀ + pse) · value, in layout BSH, BSND, BNSD or BNSD_BSND.

    The mask is true where a key is hidden. Quantisation, paging, left padding and shared
    prefixes are refused.
    """
    refuse(
        deqScale1=deqScale1Optional,
        quantScale1=quantScale1Optional,
        deqScale2=deqScale2Optional,
        quantScale2=quantScale2Optional,
        quantOffset2=quantOffset2Optional,
        antiquantScale=antiquantScaleOptional,
        antiquantOffset=antiquantOffsetOptional,
        blockTable=blockTableOptional,
        queryPaddingSize=queryPaddingSizeOptional,
        kvPaddingSize=kvPaddingSizeOptional,
        keyAntiquantScale=keyAntiquantScaleOptional,
        keyAntiquantOffset=keyAntiquantOffsetOptional,
        valueAntiquantScale=valueAntiquantScaleOptional,
        valueAntiquantOffset=valueAntiquantOffsetOptional,
        keySharedPrefix=keySharedPrefixOptional,
        valueSharedPrefix=valueSharedPrefixOptional,
        actualSharedPrefixLen=actualSharedPrefixLenOptional or None,
    )
    require_choice("inputLayout", inputLayout, ("BSH", "BSND", "BNSD", "BNSD_BSND"))
    one_of("innerPrecise", innerPrecise, 0, 1, 2, 3)
    one_of("sparseMode", sparseMode, 0, 1, 2, 3, 4)
    layout, shared = inputLayout[:4], at_least(0, "numKeyValueHeads", numKeyValueHeads) or numHeads
    q = _by_heads("query", query, layout, at_least(1, "numHeads", numHeads))
    k = _by_heads("key", _only("key", key), layout, shared)
    v = _by_heads("value", _only("value", value), layout, shared)
    batch, _, queries, keys = scores = (*q.shape[:3], k.shape[2])
    own_queries = _lengths("actualSeqLengths", actualSeqLengthsOptional, batch, queries)
    first, end = None, _lengths("actualSeqLengthsKv", actualSeqLengthsKvOptional, batch, keys)
    mask = None if pseShiftOptional is None else _fitted("pseShift", pseShiftOptional, scores)

    # A single query has no mode and no band: it obeys its mask.
    mode = sparseMode if queries > 1 else _ALL_MASK
    if attenMaskOptional is None:
        if mode > _DEFAULT_MASK and queries > 1:
            raise ValueError(f"attenMask is null; sparseMode {mode} requires one")
    else:
        kinds = frozenset({dtypes.bool_, dtypes.int8, dtypes.uint8})
        require_dtype("attenMask", attenMaskOptional.layout.spec, kinds)
        if mode <= _ALL_MASK:  # the other modes take a fixed triangle, which need not be read
            hidden = cast(_fitted("attenMask", attenMaskOptional, scores), dtypes.bool_)
            mask = ~hidden if mask is None else xp.where(hidden, -math.inf, mask)
        if mode != _ALL_MASK:
            is_causal = mode in (_LEFT_UP_CAUSAL, _RIGHT_DOWN_CAUSAL)
            band = (_WIDEST_BAND, 0) if is_causal else (preTokens, nextTokens)
            before, after = (max(min(n, _WIDEST_BAND), -_WIDEST_BAND) for n in band)
            diagonal = xp.arange(queries) + (end - own_queries if mode >= _RIGHT_DOWN_CAUSAL else 0)
            first, end = diagonal - before, xp.minimum(diagonal + (after + 1), end)
    if actualSeqLengthsOptional and queries > 1:
        end = xp.where(xp.arange(queries) < own_queries, end, 0)

    result, largest, total = attend(q, k, v, scale=scaleValue, first=first, end=end, mask=mask)
    if inputLayout != "BNSD":
        result = xp.swapaxes(result, 1, 2)
    if inputLayout == "BSH":
        result = result.reshape(batch, queries, numHeads * v.shape[3])
    if not softmaxLseFlag:
        return result, softmaxLse
    require_present(softmaxLse=softmaxLse)
    return result, xp.where(total == 0, -math.inf, largest + xp.log(total))[..., None]
