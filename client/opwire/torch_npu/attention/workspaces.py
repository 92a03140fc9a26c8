"""What programs ask before they capture attention in a graph. opwire needs no workspace."""

import inspect
from collections.abc import Callable
from typing import Any

from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.attention.inference import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from opwire.torch_npu.operands import nothing
from opwire.torch_npu.signatures import operator

__all__ = [
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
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
