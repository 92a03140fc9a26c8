"""Layers written in PyTorch's own operators, so that autograd differentiates them step by step."""

import math
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table

from opwire.torch.aten.table import composite, kernel, operators

# PyTorch decomposes these, but not their backward operators.
for _name in ("grid_sampler_2d", "multi_margin_loss", "multilabel_margin_loss_forward"):
    composite(_name)(decomposition_table[operators(_name)[0]])


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


@composite("_thnn_fused_lstm_cell")
def _lstm_cell(
    of_input: Any, of_state: Any, cell: Any, input_bias: Any = None, state_bias: Any = None
) -> Any:
    gates = _biased(of_input, input_bias) + _biased(of_state, state_bias)
    admit, keep, candidate, emit = gates.chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@composite("_thnn_fused_gru_cell")
def _gru_cell(
    of_input: Any, of_state: Any, state: Any, input_bias: Any = None, state_bias: Any = None
) -> Any:
    fresh, old = (
        _biased(*x).chunk(3, -1) for x in ((of_input, input_bias), (of_state, state_bias))
    )
    reset, keep = (fresh[0] + old[0]).sigmoid(), (fresh[1] + old[1]).sigmoid()
    candidate = (fresh[2] + reset * old[2]).tanh()
    return candidate + keep * (state - candidate), candidate


@composite("_weight_norm")
def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> Any:
    wide = direction.to(torch.promote_types(direction.dtype, torch.float32))
    scaled = wide * (length / torch.norm_except_dim(wide, 2, dim))
    return scaled.to(torch.result_type(direction, length))


@kernel("rrelu_with_noise")
def _rrelu(
    x: torch.Tensor,
    slopes: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * slopes.uniform_(lower, upper, generator=generator).masked_fill_(x > 0, 1)


@kernel("rrelu_with_noise_")
def _rrelu_in_place(x: torch.Tensor, *args: Any) -> Any:
    return x.copy_(_rrelu(x, *args))


def _at_once(differences: int) -> int:
    """How many items of this size to take together: all pairs' differences would outgrow memory."""
    return max(2**22 // max(differences, 1), 1)


@composite("_cdist_forward")
def _cdist(x1: torch.Tensor, x2: torch.Tensor, p: float, _: Any) -> Any:
    stacks = math.prod(np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]))
    parts = torch.split(x1, _at_once(stacks * x2.shape[-2:].numel()), -2)
    gaps = (part[..., :, None, :] - x2[..., None, :, :] for part in parts)
    return torch.cat([torch.linalg.vector_norm(gap, p, -1) for gap in gaps], -2)


@composite("_pdist_forward")
def _pdist(x: torch.Tensor, p: float = 2) -> Any:
    pairs = torch.triu_indices(len(x), len(x), 1, device=x.device)
    parts = torch.split(pairs, _at_once(x.shape[1]), 1)
    return torch.cat([torch.linalg.vector_norm(x[a] - x[b], p, -1) for a, b in parts])


@composite("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    count = len(offsets) - include_last_offset
    places = torch.arange(len(ids), device=ids.device)
    # What belongs to no bag goes to an extra one.
    bags = (torch.searchsorted(offsets, places, right=True) - 1).masked_fill(
        ids == padding_idx, count
    )
    rows = torch.embedding(weight, ids, padding_idx, by_frequency, sparse)
    rows = rows if sample_weights is None else rows * sample_weights[:, None]
    pooled = rows.new_zeros(count + 1, rows.shape[1]).scatter_reduce(
        0, bags[:, None].expand_as(rows), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    # The rest only serve PyTorch's own backward operator.
    return pooled[:count].clone(), *(bags.new_empty(0) for _ in range(3))


@composite("embedding_renorm_")
def _embedding_renorm(weight: torch.Tensor, ids: torch.Tensor, limit: float, p: float) -> Any:
    with torch.no_grad():
        rows = weight[ids]
        norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
        weight[ids] = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return weight
