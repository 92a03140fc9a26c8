"""What programs ask before they capture attention in a graph: a workspace, and blank results."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from opwire.array_api.arguments import at_least, require_choice
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.torch_npu.attention.inference import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from opwire.torch_npu.attention.inference_call import LAYOUTS
from opwire.torch_npu.attention.layouts import by_heads, laid_out
from opwire.torch_npu.attention.pages import STORED
from opwire.torch_npu.attention.stored import Stored
from opwire.torch_npu.operands import nothing
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = [
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_infer_output",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_infer_output",
]


def workspace_for(function: Callable[..., Any], name: str, namespace: str = "torch_npu") -> Any:
    """An operator of that name, with the arguments of `function`."""
    signature = inspect.signature(function).replace(return_annotation=Tensor)

    def workspace(*args: Any, **kwargs: Any) -> Tensor:
        """An empty tensor, to pass as `workspace`. The arguments are those of the attention."""
        query, *_ = signature.bind_partial(*args, **kwargs).arguments.values()
        return nothing(tensor(query), dtypes.uint8)

    workspace.__name__, workspace.__module__ = name, function.__module__
    vars(workspace)["__signature__"] = signature
    return operator(namespace, writes="out" * ("out" in signature.parameters), served=False)(
        workspace
    )


_npu_fused_infer_attention_score_get_max_workspace = workspace_for(
    npu_fused_infer_attention_score, "_npu_fused_infer_attention_score_get_max_workspace"
)
_npu_fused_infer_attention_score_v2_get_max_workspace = workspace_for(
    npu_fused_infer_attention_score_v2, "_npu_fused_infer_attention_score_v2_get_max_workspace"
)


def _blank_results(
    query: Tensor,
    value: Tensor,
    input_layout: str,
    heads: int,
    shared: int,
    is_paged: bool,
    wants_lse: bool,
    dtype: DType | None,
) -> tuple[Tensor, Tensor]:
    require_choice("input_layout", input_layout, LAYOUTS)
    layout, _, wanted = input_layout.partition("_")
    query, shared = (
        by_heads("query", query, layout, at_least(1, "num_heads", heads)),
        shared or heads,
    )
    stored = (
        Stored("value", value).paged(shared, 0)
        if is_paged
        else by_heads("value", value, layout, shared, STORED)
    )
    width = math.prod(stored.shape[3:]) * (8 if stored.dtype is dtypes.int32 else 1)
    logs = (
        laid_out(nothing(query, shape=(*query.shape[:3], 1)), "TND" if "T" in layout else "BNSD")
        if wants_lse
        else nothing(query, shape=(1,))
    )
    return laid_out(
        nothing(query, dtype or query.dtype, (*query.shape[:3], width)), wanted or layout
    ), logs


@operator(served=False)
def _npu_fused_infer_attention_score_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    input_layout: str = "BSH",
    quant_scale2: Tensor | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_lse_flag: bool = False,
    query_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Tensors to pass to `npu_fused_infer_attention_score` as `out`."""
    dtype = None if quant_scale2 is None else dtypes.int8
    return _blank_results(
        query,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        block_table is not None,
        softmax_lse_flag,
        dtype,
    )


@operator(served=False, unsupported="query_dtype value_dtype")
def _npu_fused_infer_attention_score_v2_infer_output(
    query: Tensor,
    value: Tensor,
    *,
    query_dtype: Any = None,
    value_dtype: Any = None,
    input_layout: str = "BSH",
    quant_scale_out: Tensor | None = None,
    block_table: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    return_softmax_lse: bool = False,
    query_rope: Tensor | None = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """Tensors to pass to `npu_fused_infer_attention_score_v2` as `out`."""
    dtype = (
        dtype_argument("out_dtype", out_dtype)
        if out_dtype is not None
        else None
        if quant_scale_out is None
        else dtypes.int8
    )
    return _blank_results(
        query,
        value,
        input_layout,
        num_query_heads,
        num_key_value_heads,
        block_table is not None,
        return_softmax_lse,
        dtype,
    )
