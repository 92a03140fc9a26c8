"""Autocast: which operators run in 16 bits, which in float32, and which in their widest input."""

from functools import partial, reduce
from typing import Any

import torch

from opwire.torch.aten.table import LAYERED, Operator, operators
from opwire.torch.device import NAME

_KEY = "AutocastPrivateUse1"
_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))

_NARROW = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv1d.padding conv2d
    conv2d.padding conv3d conv3d.padding conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear
    lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1 group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm
    log log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim
    pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax.int softplus sum
    sum.dim_IntList tan triplet_margin_loss
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""


def _is_eligible(x: Any) -> bool:
    return (
        isinstance(x, torch.Tensor)
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not x.is_cpu
    )


def _converted(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list):
        return [_converted(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) else x


def _run(op: Operator, policy: str, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.float32 if policy is _FLOAT32 else torch.get_autocast_dtype(NAME)
    if policy is _WIDEST:
        dtype = reduce(torch.promote_types, [x.dtype for x in args if _is_eligible(x)], dtype)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_converted(list(args), dtype), **kwargs)


for _policy in (_NARROW, _FLOAT32, _WIDEST):
    LAYERED.update({(op, _KEY): partial(_run, op, _policy) for op in operators(_policy)})
