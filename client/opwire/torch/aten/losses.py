"""Losses and distances, in PyTorch's own operators, so that autograd differentiates them."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.linalg import vector_norm
from torch.nn.functional import pad

from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.torch.aten.indexing import MEAN
from opwire.torch.aten.table import KERNELS, LAYERED, aten, composite, kernel, operators
from opwire.torch.tensors import from_opwire, to_opwire

# PyTorch decomposes it, but not its backward operator.
composite("multi_margin_loss")(decomposition_table[aten.multi_margin_loss.default])


def _unless_empty(backward: Any, grad: Any, x: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's decompositions of these divide by the number of elements."""
    return backward(grad, x, *rest) if x.numel() else torch.zeros_like(x)


for _op in operators("mse_loss_backward huber_loss_backward smooth_l1_loss_backward"):
    KERNELS[_op] = partial(_unless_empty, decomposition_table[_op])


def _class_weights(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> Any:
    """Each target's, in float32: in 16 bits their sum would round or overflow."""
    counts = target != ignored
    if weight is None:
        return counts.float()
    return weight[target.where(counts, 0).long()].float().where(counts, 0)


def _nll_loss(usual: Any, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    weight, reduction, ignored = rest
    if x.itemsize > 2 or not reduction:
        return usual(x, target, *rest)
    weights = _class_weights(target, weight, ignored)
    loss, total = (usual(x, target, None, 0, ignored)[0] * weights).sum(), weights.sum()
    return (loss / total if reduction == MEAN else loss).to(x.dtype), total.to(x.dtype)


for _op in operators("nll_loss_forward nll_loss2d_forward"):
    KERNELS[_op] = partial(_nll_loss, decomposition_table[_op])


@kernel("nll_loss2d_backward")
def _nll_loss2d_backward(grad: Any, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    weight, reduction, ignored, total = rest
    if x.itemsize == 2 and reduction == MEAN:
        total = _class_weights(target, weight, ignored).sum()
    usual = decomposition_table[aten.nll_loss2d_backward.default]
    return usual(grad, x, target, weight, reduction, ignored, total).to(x.dtype)


@kernel("binary_cross_entropy")
def _binary_cross_entropy(x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    checked = (from_opwire(bind(prims.checked_probabilities, to_opwire(t))) for t in (x, target))
    return decomposition_table[aten.binary_cross_entropy.default](*checked, *rest)


@kernel("binary_cross_entropy_with_logits")
def _with_logits(x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """In float32 or wider: its two terms nearly cancel for a confident, right answer."""
    wide = torch.promote_types(target.dtype, torch.float32)
    if not (x.is_floating_point() and target.is_floating_point()):
        raise TypeError(f"input is {x.dtype} and target is {target.dtype}; expected floats")
    operands = [t.to(wide) if torch.is_tensor(t) else t for t in (x, target, *rest)]
    usual = decomposition_table[aten.binary_cross_entropy_with_logits.default]
    return usual(*operands).to(target.dtype)


def _with_logits_above_autograd(x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's formula for the gradient would round each of its steps to 16 bits."""
    loss = aten.binary_cross_entropy_with_logits.default
    if x.dtype is target.dtype and x.dtype in (torch.float16, torch.bfloat16):
        return loss(*[t.float() if torch.is_tensor(t) else t for t in (x, target, *rest)]).to(
            x.dtype
        )
    return loss._op_dk(torch._C.DispatchKey.Autograd, x, target, *rest)


LAYERED[aten.binary_cross_entropy_with_logits.default, "AutogradPrivateUse1"] = (
    _with_logits_above_autograd
)


@composite("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """With the other classes in order, each label's hinges are one running sum."""
    scores, labels = (t if t.ndim > 1 else t.reshape(1, t.numel()) for t in (x, target))
    classes = scores.shape[1]
    if x.ndim > 2 or not classes or labels.shape != scores.shape or not x.is_floating_point():
        raise ValueError(
            f"input is {x.dtype} of shape {tuple(x.shape)}, and target has {tuple(target.shape)}; "
            "expected floats in one or two axes, with some classes, and equal shapes"
        )
    listed = (labels == -1).cumsum(1) == 0
    scores = scores.double()  # since the sums cancel
    margins = 1 - scores.gather(1, labels.where(listed, 0))
    is_label = listed.new_zeros(len(labels), classes + 1)
    is_label = is_label.scatter(1, labels.where(listed, classes), True)[:, :-1]
    others = (-scores).masked_fill(is_label | scores.isnan(), math.inf).sort().values
    counts = torch.searchsorted(others, margins).where(listed & ~margins.isnan(), 0)
    hinges = counts * margins.where(counts > 0, 0) - pad(others.cumsum(1), (1, 0)).gather(1, counts)
    losses = hinges.sum(1) / classes
    loss = (losses.view(x.shape[:-1]), losses.mean(), losses.sum())[reduction]
    return loss.to(x.dtype), is_label.to(x.dtype).view(target.shape)


def _at_once(differences: int) -> int:
    """How many items of this size to take together: all pairs' differences would outgrow memory."""
    return max(2**22 // max(differences, 1), 1)


def _all_pairs(x1: torch.Tensor, x2: torch.Tensor, p: float) -> Any:
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    if p not in (0, math.inf) or not differences.requires_grad:
        return vector_norm(differences, p, -1)
    # A norm would share its slope among equal largest gaps, and have none at all for p = 0.
    distances, gaps = vector_norm(differences.detach(), p, -1), differences.abs()
    sloped = gaps.where((gaps == distances[..., None]) & gaps.isfinite() & bool(p), 0)
    return distances + (sloped - sloped.detach()).sum(-1)


@composite("_cdist_forward")
def _cdist(x1: torch.Tensor, x2: torch.Tensor, p: float, _: Any) -> Any:
    if not (x1.is_floating_point() and x2.is_floating_point()):
        raise TypeError(f"x1 is {x1.dtype} and x2 is {x2.dtype}; expected floating-point dtypes")
    if x1.dtype is x2.dtype and x1.itemsize == 2:  # or each difference would round
        return _cdist(x1.float(), x2.float(), p, None).to(x1.dtype)
    stacks = math.prod(np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]))
    parts = torch.split(x1, _at_once(stacks * x2.shape[-2:].numel()), -2)
    return torch.cat([_all_pairs(part, x2, p) for part in parts], -2)


@composite("_pdist_forward")
def _pdist(x: torch.Tensor, p: float = 2) -> Any:
    parts: list[torch.Tensor] = []
    count, start = len(x), 0
    while start < count or not parts:
        rest = x[start:]
        block = _all_pairs(rest[: _at_once(rest.numel())], rest, p)
        parts.append(pad(block, (start, 0)))
        start += len(block)
    above = torch.ones(count, count, dtype=torch.bool, device=x.device).triu(1).view(-1)
    places = above.nonzero_static(size=count * (count - 1) // 2)[:, 0]
    return torch.cat(parts).view(-1).index_select(0, places)
