"""Layers written in PyTorch's own operators, so that autograd differentiates them step by step."""

from functools import partial
from typing import Any

import torch
from torch import is_grad_enabled
from torch._decomp import decomposition_table

from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.nn.sampling import sample_grid
from opwire.prims.dtypes import float32, float64
from opwire.torch.aten.fallback import run_on_cpu
from opwire.torch.aten.gradients import differentiated, is_observed, pulled_back
from opwire.torch.aten.table import (
    Function,
    Operator,
    aten,
    call_lowering,
    composite,
    kernel,
    raised,
)

# Among PyTorch's numbers for the modes of a bag.
_MEAN, _MAX = 1, 2

_CUBIC = 2
_PADDINGS = dict(enumerate(("zeros", "border", "reflection")))


def _held_on_the_edges(grid: Any, extents: Any, reflects: bool, corners: bool) -> Any:
    """There PyTorch's decomposition takes a slope towards a pixel of 0, and its kernel none."""
    folded = ((grid - 1) % 4 - 2).abs() - 1 if reflects else grid
    held = []
    for points, extent in zip(folded.unbind(-1), reversed(extents), strict=True):
        pixel = points * ((extent - corners) / 2) + (extent - 1) / 2
        held.append((pixel <= 0) | (pixel >= extent - 1))
    return grid.detach().where(torch.stack(held, -1), grid)


@composite("grid_sampler_2d")
def _grid_sample(x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Any:
    """`mode` numbers bilinear, nearest and bicubic."""
    if x.ndim != 4 or grid.shape[3:] != (2,):
        raise ValueError(
            f"input has shape {tuple(x.shape)} and grid has {tuple(grid.shape)}; "
            "expected 4 axes each, with 2 in the grid's last"
        )
    if mode not in (0, 1) or padding not in _PADDINGS or is_observed(x, grid):
        if mode == 0 and padding:
            grid = _held_on_the_edges(grid, x.shape[2:], padding == 2, corners)
        return decomposition_table[aten.grid_sampler_2d.default](x, grid, mode, padding, corners)
    sample = partial(sample_grid, nearest=bool(mode), padding=_PADDINGS[padding], corners=corners)
    gradients = None
    if mode == 0 and grid.requires_grad:
        gradients = partial(_gradients, partial(sample, by_differences=True))
    return differentiated(sample, x, grid, gradients=gradients).contiguous()


def _gradients(function: Function, grad: Tensor, *inputs: Tensor) -> Any:
    return tuple(pulled_back(function, grad, *inputs))


def _sample_volume(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    if x.ndim != 5 or grid.ndim != 5 or mode not in (0, 1) or padding not in _PADDINGS:
        raise ValueError(
            f"input has shape {x.shape}, grid has {grid.shape}, and the modes are {mode} and "
            f"{padding}; expected 5 axes each, and bilinear or nearest sampling"
        )
    return sample_grid(x, grid, nearest=bool(mode), padding=_PADDINGS[padding], corners=corners)


def _sample_volume_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    mode, padding, corners, wanted = options
    # The grid's gradient is a difference of eight sums over the channels, which nearly cancel.
    dtype = float64 if wanted[1] and mode == 0 and x.dtype is float32 else x.dtype
    sample = partial(_sample_volume, mode=mode, padding=padding, corners=corners)
    of_x, of_grid = pulled_back(sample, cast(grad, dtype), cast(x, dtype), grid)
    return cast(of_x, x.dtype), cast(of_grid, grid.dtype)


def _unless_cubic(op: Operator, lowered: Function, /, *args: Any) -> Any:
    """PyTorch's tricubic mode is missing. The mode is the first argument that is no tensor."""
    if next(x for x in args if not torch.is_tensor(x)) == _CUBIC:
        return run_on_cpu(op, *args)
    return raised(call_lowering(lowered, args, {}))


kernel("grid_sampler_3d")(partial(_unless_cubic, aten.grid_sampler_3d.default, _sample_volume))
kernel("grid_sampler_3d_backward")(
    partial(_unless_cubic, aten.grid_sampler_3d_backward.default, _sample_volume_backward)
)


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return _wide(gates) if bias is None else _wide(gates) + bias


@composite("_thnn_fused_lstm_cell")
def _lstm_cell(
    of_input: Any, of_state: Any, cell: Any, input_bias: Any = None, state_bias: Any = None
) -> Any:
    gates = _biased(of_input, input_bias) + _biased(of_state, state_bias)
    admit, keep, candidate, emit = gates.chunk(4, -1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new = keep * cell + admit * candidate
    results = emit * new.tanh(), new, torch.cat((admit, keep, candidate, emit), -1)
    dtype = torch.promote_types(of_input.dtype, cell.dtype)
    return tuple(x.to(dtype) for x in results)


@composite("_thnn_fused_gru_cell")
def _gru_cell(
    of_input: Any, of_state: Any, state: Any, input_bias: Any = None, state_bias: Any = None
) -> Any:
    fresh, old = (
        _biased(*x).chunk(3, -1) for x in ((of_input, input_bias), (of_state, state_bias))
    )
    reset, keep = (fresh[0] + old[0]).sigmoid(), (fresh[1] + old[1]).sigmoid()
    candidate = (fresh[2] + reset * old[2]).tanh()
    workspace = torch.cat((reset, keep, candidate, state, old[2]), -1)
    dtype = torch.promote_types(of_input.dtype, state.dtype)
    return (candidate + keep * (state - candidate)).to(dtype), workspace.to(dtype)


@composite("_weight_norm")
def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> Any:
    wide = _wide(direction)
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
    # Or each use of a row would round its scaled gradient before they are added.
    is_scaled = mode == _MEAN or sample_weights is not None
    table = _wide(weight) if is_scaled and weight.requires_grad and is_grad_enabled() else weight
    rows = _wide(torch.embedding(table, ids, padding_idx, by_frequency, sparse))
    rows = rows if sample_weights is None else rows * sample_weights[:, None]
    pooled = rows.new_zeros(count + 1, rows.shape[1])
    if mode == _MAX:
        spread = bags[:, None].expand_as(rows)
        pooled = pooled.scatter_reduce(0, spread, rows, "amax", include_self=False)
    else:
        pooled = pooled.index_add(0, bags, rows)
    if mode == _MEAN:
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        pooled = pooled / sizes.clamp(min=1)[:, None]
    # The rest only serve PyTorch's own backward operator.
    return pooled[:count].to(weight.dtype, copy=True), *(bags.new_empty(0) for _ in range(3))


@composite("embedding_renorm_")
def _embedding_renorm(weight: torch.Tensor, ids: torch.Tensor, limit: float, p: float) -> Any:
    with torch.no_grad():
        rows = _wide(weight[ids])
        norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
        rows = torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
        weight[ids] = rows.to(weight.dtype)
    return weight
