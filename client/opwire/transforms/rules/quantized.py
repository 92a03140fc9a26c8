"""Quantised products. Derivatives and `vmap` expand the weight."""

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, wide
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import in_groups, joined
from opwire.transforms.rules.composite import composite


def _unpacked(weight: Tensor, depth: int) -> Tensor:
    axis = int(weight.shape[1] != depth)
    halves = xp.stack([weight << 4 >> 4, weight >> 4], axis=axis + 1)
    return halves.reshape(weight.shape[0] * (2 - axis), depth)


def _rounded(x: Tensor, size: int) -> Tensor:
    """The derivative passes straight through the rounding."""
    groups = in_groups(bind(prims.frozen, x), size)
    steps = xp.max(xp.abs(groups), 2, keepdims=True) / prims.LARGEST_ACTIVATION
    errors = xp.round(groups / xp.where(steps == 0, 1, steps)) * steps - groups
    return x + joined(errors, x.shape[1])


@composite(prims.quantized_matmul)
def _quantized_matmul(
    x: Tensor,
    weight: Tensor,
    *rest: Tensor,
    bits: int,
    group_size: int,
    shift: str,
    activation_group_size: int,
) -> Tensor:
    x, depth = wide(x), x.shape[1]
    scales, *others = (cast(y, x.dtype) for y in rest)
    values = in_groups(cast(_unpacked(weight, depth) if bits == 4 else weight, x.dtype), group_size)
    if shift == "zero_points":
        values = values - others.pop(0)[..., None]
    values = values * scales[..., None]
    if shift == "offsets":
        values = values + others.pop(0)[..., None]
    if activation_group_size:
        x = _rounded(x, activation_group_size)
    product = x @ joined(values, depth).T
    return product + others[0] if others else product
