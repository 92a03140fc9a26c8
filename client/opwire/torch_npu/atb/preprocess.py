"""What comes before multi-head latent attention, with int8 weights."""

from typing import NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.attention.pages import write_tokens
from opwire.torch_npu.layers.normalization import over_gamma
from opwire.torch_npu.layers.rotary import rotated
from opwire.torch_npu.operands import as_rows, of_kind, shaped, spread_over, wide_as
from opwire.torch_npu.products.scaling import product, rescaled
from opwire.torch_npu.quantization.formats import dynamically, quantized
from opwire.torch_npu.signatures import ATB, operator

_EPSILON = 1e-5
_PER_TOKEN, _PER_TENSOR = "per_token_quant_symm", "per_tensor_quant_asymm"


def _unblocked(x: Tensor) -> Tensor:
    """Matrices, from the (..., pieces of a row, rows, a piece) of the format FRACTAL_NZ."""
    return xp.swapaxes(x, -3, -2).reshape(*x.shape[:-3], x.shape[-2], -1)


class _Projection(NamedTuple):
    """An RMS norm, a quantiser and an int8 product. The vendor's names end in `number`."""

    number: int
    gamma: Tensor
    beta: Tensor
    descale: Tensor
    scale: Tensor | None
    offset: Tensor | None
    bias: Tensor | None

    def of(self, x: Tensor, name: str, weight: Tensor, mode: str) -> Tensor:
        scale, offset = f"quant_scale{self.number}", f"quant_offset{self.number}"
        if any((given is None) != (mode == _PER_TOKEN) for given in (self.scale, self.offset)):
            raise ValueError(f'expected {scale} and {offset} with quant_mode "{_PER_TENSOR}" alone')
        y, by_row = over_gamma(wide(x), self.gamma, self.beta, _EPSILON)[0], None
        if self.scale is None or self.offset is None:
            y, by_row = dynamically(y, dtypes.int8)
        else:
            y = y / spread_over(y, scale, self.scale) + spread_over(y, offset, self.offset)
            y = quantized(y, dtypes.int8)
        weight = of_kind(name, weight, frozenset({dtypes.int8}), beside=x)
        weight = as_rows(_unblocked(weight)) if weight.ndim == 4 else weight
        weight = shaped(name, weight, "N", x.shape[1], kinds=dtypes.INTEGRAL)
        sums, by_column = product(y, weight.T, None), (f"descale{self.number}", self.descale)
        return rescaled(sums, None, by_column, ("", by_row), self.bias)


@operator(ATB, writes="kv_cache kv_cache_rope", out="q_out0 kv_cache_out0 q_out1 kv_cache_out1")
def npu_mla_preprocess(
    input: Tensor,
    gamma0: Tensor,
    beta0: Tensor,
    wdqkv: Tensor,
    descale0: Tensor,
    gamma1: Tensor,
    beta1: Tensor,
    wuq: Tensor,
    descale1: Tensor,
    gamma2: Tensor,
    cos: Tensor,
    sin: Tensor,
    wuk: Tensor,
    kv_cache: Tensor,
    kv_cache_rope: Tensor,
    slotmapping: Tensor,
    *,
    quant_scale0: Tensor | None = None,
    quant_offset0: Tensor | None = None,
    bias0: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    quant_offset1: Tensor | None = None,
    bias1: Tensor | None = None,
    ctkv_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    cache_mode: str | None = None,
    quant_mode: str | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The query without positions, the latent cache, the query with them, and the cache of ropes.

    The tokens go through an RMS norm and `wdqkv`, to a latent key, a rope and a latent query. The
    last goes through another norm and `wuq`, and its first features through each head's `wuk`.
    In cache mode "int8_nzcache", the query is multiplied by each head's `q_nope_scale`, the latent
    key is divided by `ctkv_scale`, and both are rounded to int8.
    """
    cache_mode, mode = cache_mode or "krope_ctkv", quant_mode or _PER_TOKEN
    require_choice("cache_mode", cache_mode, ("krope_ctkv", "nzcache", "int8_nzcache"))
    require_choice("quant_mode", mode, (_PER_TOKEN, _PER_TENSOR))
    x, absorbed = shaped("input", input, "T", "H"), of_kind("wuk", wuk)
    absorbed = _unblocked(absorbed) if absorbed.ndim == 4 else absorbed
    heads, depth, width = shaped("wuk", absorbed, "N", "D", "H").shape
    cos, sin = (shaped(name, y, len(x), "R")[:, None] for name, y in (("cos", cos), ("sin", sin)))
    first = _Projection(0, gamma0, beta0, descale0, quant_scale0, quant_offset0, bias0)
    second = _Projection(1, gamma1, beta1, descale1, quant_scale1, quant_offset1, bias1)

    joint, end = first.of(x, "wdqkv", wdqkv, mode), width + cos.shape[2]
    key = over_gamma(joint[:, :width], gamma2, None, _EPSILON)[0]
    key_rope = rotated("the key", joint[:, None, width:end], "half", cos=cos, sin=sin)
    both = second.of(joint[:, end:], "wuq", wuq, mode).reshape(len(x), heads, depth + cos.shape[2])
    rope = rotated("the query", both[..., depth:], "half", cos=cos, sin=sin)
    query = xp.swapaxes(xp.swapaxes(cast(both[..., :depth], x.dtype), 0, 1) @ absorbed, 0, 1)
    if cache_mode != "int8_nzcache":
        key = cast(key, x.dtype)
    elif ctkv_scale is None or q_nope_scale is None:
        raise ValueError('cache_mode is "int8_nzcache"; expected ctkv_scale and q_nope_scale')
    else:
        scales = wide_as(x, "q_nope_scale", q_nope_scale, heads)[:, None]
        query = quantized(wide(query) * scales, dtypes.int8)
        key = quantized(key / spread_over(key, "ctkv_scale", ctkv_scale), dtypes.int8)
    write_tokens(
        ("slotmapping", slotmapping),
        cache_mode != "krope_ctkv",
        kv_cache=(kv_cache, key),
        kv_cache_rope=(kv_cache_rope, cast(key_rope, x.dtype)),
    )
    return query, kv_cache, cast(rope, x.dtype), kv_cache_rope
