"""What comes before multi-head latent attention: the queries, and the writes to its two caches."""

from typing import Any, NamedTuple, Self

import opwire.array_api as xp
from opwire.array_api.arguments import real, require_choice
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.attention.caches import for_cache, write_latents
from opwire.torch_npu.layers.normalization import over_gamma
from opwire.torch_npu.layers.rotary import interleave_rotated
from opwire.torch_npu.operands import (
    among,
    as_rows,
    indices_of,
    nothing,
    of_kind,
    shaped,
    spread_over,
    target,
)
from opwire.torch_npu.products.scaling import product, rescaled
from opwire.torch_npu.quantization.formats import divided, dynamically
from opwire.torch_npu.signatures import operator

__all__ = [
    "npu_mla_prolog",
    "npu_mla_prolog_v2",
    "npu_mla_prolog_v3",
    "npu_mla_prolog_v3_functional",
]

_OPERANDS = dtypes.FLOATING | {dtypes.int8}


class _Prolog(NamedTuple):
    """The arguments that the three versions share."""

    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    cache_index: Any
    kv_cache: Tensor
    kr_cache: Tensor
    dequant_scale_x: Tensor | None
    dequant_scale_w_dq: Tensor | None
    dequant_scale_w_uq_qr: Tensor | None
    dequant_scale_w_dkv_kr: Tensor | None
    quant_scale_ckv: Tensor | None
    quant_scale_ckr: Tensor | None
    smooth_scales_cq: Tensor | None
    rmsnorm_epsilon_cq: float
    rmsnorm_epsilon_ckv: float
    cache_mode: str

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        return cls(*[arguments[name] for name in cls._fields])

    def _linear(self, x: Tensor, name: str, by_row: Tensor | None) -> Tensor:
        weight = shaped(
            f"weight_{name}", getattr(self, f"weight_{name}"), x.shape[1], "N", kinds=_OPERANDS
        )
        scale = f"dequant_scale_w_{name}"
        if (x.dtype is dtypes.int8) != (getattr(self, scale) is not None):
            raise ValueError(
                f"weight_{name} has dtype {weight.dtype}; expected {scale} with int8 alone"
            )
        return rescaled(
            product(x, weight, None),
            None,
            (scale, getattr(self, scale)),
            ("dequant_scale_x", by_row),
            None,
        )

    def run(
        self, query_scale: float = 1.0, key_scale: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The two parts of the query, the first's scales, the latent query and its scales."""
        require_choice("cache_mode", self.cache_mode, ("PA_BSND", "PA_NZ"))
        tokens = of_kind("token_x", self.token_x, _OPERANDS)
        require_rank("token_x", tokens.layout.spec, 2, 3)
        x, leading = as_rows(tokens), tokens.shape[:-1]
        absorbed = shaped("weight_uk", self.weight_uk, "N", "D", "H")
        (heads, depth, width), dtype = absorbed.shape, absorbed.dtype
        cos, sin = (
            as_rows(shaped(name, getattr(self, name), *leading, "R"))[:, None]
            for name in ("rope_cos", "rope_sin")
        )
        # Ascend stores the queries' products in the dtype of floating-point tokens.
        between = x.dtype if x.dtype in dtypes.HALF else dtypes.float32
        latent = (
            over_gamma(
                wide(cast(self._linear(x, "dq", self.dequant_scale_x), between)),
                self.rmsnorm_gamma_cq,
                None,
                self.rmsnorm_epsilon_cq,
            )[0]
            * query_scale
        )
        latent_scale = None
        if tensor(self.weight_uq_qr).dtype is dtypes.int8:
            smoothing = self.smooth_scales_cq
            latent, latent_scale = dynamically(
                latent
                if smoothing is None
                else latent * spread_over(latent, "smooth_scales_cq", smoothing),
                dtypes.int8,
            )
        else:
            latent = cast(latent, dtype)
        both = cast(self._linear(latent, "uq_qr", latent_scale), between).reshape(
            len(x), heads, depth + cos.shape[-1]
        )
        query = xp.swapaxes(xp.swapaxes(cast(both[..., :depth], dtype), 0, 1) @ absorbed, 0, 1)
        rope, scales = interleave_rotated("the query", both[..., depth:], cos, sin), nothing(x)
        kv_cache, kr_cache = target("kv_cache", self.kv_cache), target("kr_cache", self.kr_cache)
        cache_scale = self.quant_scale_ckv
        if x.dtype is dtypes.int8 and cache_scale is not None:  # the attention will be all int8
            cache_scale = of_kind("quant_scale_ckv", cache_scale).reshape(-1)[:1]
            query, scales = dynamically(query, dtypes.int8)
            scales = scales[..., None]
            rope = divided(wide(cast(rope, dtype)) * cache_scale, scales)
        joint = self._linear(x, "dkv_kr", self.dequant_scale_x)
        keys = (
            over_gamma(joint[:, :width], self.rmsnorm_gamma_ckv, None, self.rmsnorm_epsilon_ckv)[0]
            * key_scale
        )
        turned = interleave_rotated("the key", joint[:, None, width:], cos, sin)[:, 0]
        write_latents(
            (
                "cache_index",
                indices_of("cache_index", self.cache_index, *leading, beside=x).reshape(len(x)),
            ),
            self.cache_mode == "PA_NZ",
            kv_cache=(kv_cache, for_cache(keys, kv_cache, ("quant_scale_ckv", cache_scale))),
            kr_cache=(
                kr_cache,
                for_cache(turned, kr_cache, ("quant_scale_ckr", self.quant_scale_ckr)),
            ),
        )
        return (
            query.reshape(*leading, heads, width),
            cast(rope, dtype).reshape(*leading, *rope.shape[1:]),
            scales,
            latent.reshape(*leading, latent.shape[1]),
            nothing(x) if latent_scale is None else latent_scale[:, None],
        )


@operator(writes="kv_cache kr_cache")
def npu_mla_prolog(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens' queries, without and with positions; and the caches, which get the tokens' keys.

    The query is the RMS norm of x · `weight_dq`, times `weight_uq_qr`. Its first features are
    multiplied by each head's `weight_uk`, and the rest go through `npu_interleave_rope`.
    x · `weight_dkv_kr` is cached as `npu_kv_rmsnorm_rope_cache` does it.
    """
    query, rope, *_ = _Prolog.among(locals()).run()
    return query, rope, kv_cache, kr_cache


@operator(writes="kv_cache kr_cache")
def npu_mla_prolog_v2(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    cache_index: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`npu_mla_prolog`, and the query's scales. It is int8 if the tokens and `kv_cache` are."""
    query, rope, scales, *_ = _Prolog.among(locals()).run()
    return query, rope, kv_cache, kr_cache, scales


_UNSUPPORTED = (
    "actual_seq_len k_nope_clip_alpha ckvkr_repo_mode quant_scale_repo_mode tile_size "
    "token_x_dtype weight_dq_dtype weight_uq_qr_dtype weight_dkv_kr_dtype kv_cache_dtype"
)


@operator(writes="kv_cache kr_cache", unsupported=_UNSUPPORTED)
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: Any = None,
    weight_dq_dtype: Any = None,
    weight_uq_qr_dtype: Any = None,
    weight_dkv_kr_dtype: Any = None,
    kv_cache_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The queries and scales of `npu_mla_prolog_v2`, then the latent query and its scales.

    The last two are empty without `query_norm_flag`. The operands' dtypes say what the modes do.
    """
    prolog = _Prolog.among(locals())
    among("weight_quant_mode", weight_quant_mode, 0, 1, 2)
    among("kv_cache_quant_mode", kv_cache_quant_mode, 0, 1, 2)
    among("query_quant_mode", query_quant_mode, 0, 1)
    query, rope, scales, latent, latent_scales = prolog.run(
        real("qc_qr_scale", qc_qr_scale), real("kc_scale", kc_scale)
    )
    if not query_norm_flag:
        latent, latent_scales = nothing(query, latent.dtype), nothing(query)
    return query, rope, scales, latent, latent_scales


@operator(unsupported=_UNSUPPORTED)
def npu_mla_prolog_v3_functional(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-05,
    rmsnorm_epsilon_ckv: float = 1e-05,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = 128,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: Any = None,
    weight_dq_dtype: Any = None,
    weight_uq_qr_dtype: Any = None,
    weight_dkv_kr_dtype: Any = None,
    kv_cache_dtype: Any = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The results of `npu_mla_prolog_v3`, then copies of the two caches with its writes."""
    arguments = dict(locals())
    for name in ("kv_cache", "kr_cache"):
        arguments[name] = xp.asarray(arguments[name], copy=True)
    return *npu_mla_prolog_v3(**arguments), arguments["kv_cache"], arguments["kr_cache"]
