"""The operators of the Ascend Transformer Boost library. Most write their results into `out`.

The vendor keeps these few under `torch_npu.atb`, and the others in `torch_npu` itself.
"""

from opwire.torch_npu.atb.attention import (
    _npu_flash_attention_prefix_v2,
    _npu_flash_attention_v2,
    _npu_paged_attention_v2,
    _npu_paged_attention_v2_get_workspace,
)
from opwire.torch_npu.atb.latent import (
    _npu_multi_head_latent_attention_get_workspace,
    npu_multi_head_latent_attention,
    npu_ring_mla,
)
from opwire.torch_npu.atb.layers import npu_paged_cache_load
from opwire.torch_npu.atb.preprocess import npu_mla_preprocess

__all__ = [
    "_npu_flash_attention_prefix_v2",
    "_npu_flash_attention_v2",
    "_npu_multi_head_latent_attention_get_workspace",
    "_npu_paged_attention_v2",
    "_npu_paged_attention_v2_get_workspace",
    "npu_mla_preprocess",
    "npu_multi_head_latent_attention",
    "npu_paged_cache_load",
    "npu_ring_mla",
]
