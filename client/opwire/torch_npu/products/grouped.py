"""`npu_grouped_matmul`: each expert's tokens times its own weight."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.arguments import integer
from opwire.array_api.dispatch import bind, writing
from opwire.array_api.promotion import cast, tensor, wide
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.torch_npu.groups import ENDS, SIZES, Groups, for_rows, host_ends
from opwire.torch_npu.layers.activations import fast_gelu
from opwire.torch_npu.operands import among, of_kind, shaped, target, tensor_list, wide_as
from opwire.torch_npu.products.scaling import (
    dequantized,
    int8_by_int4,
    product,
    requantized,
    rescaled,
    unblocked,
    unpacked_weight,
)
from opwire.torch_npu.quantization.formats import QUANTIZED, converted, unpack_int4
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = ["npu_grouped_matmul", "npu_grouped_matmul_add", "npu_grouped_matmul_add_"]

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: nn.relu,
    2: lambda y: nn.gelu(y, "tanh"),
    4: fast_gelu,
    5: nn.silu,
}
_ANY = dtypes.REAL | dtypes.FLOAT8
Tensors: TypeAlias = Sequence[Tensor] | None


class Layer(NamedTuple):
    """A weight and what goes with it. Those of a grouped product have a first axis of groups."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    offset: Tensor | None = None
    antiquant_scale: Tensor | None = None
    antiquant_offset: Tensor | None = None

    def apply(
        self,
        x: Tensor,
        groups: Groups | None,
        per_token_scale: Tensor | None = None,
        *,
        widens: bool = True,
    ) -> Tensor:
        """The layer's result. Only a plain product, without `widens`, is rounded."""
        mixed = x.dtype is dtypes.int8 and self.weight.dtype is dtypes.int32
        x = unpack_int4(x) if x.dtype is dtypes.int32 else x
        weight = unpacked_weight("weight", unblocked(self.weight), x.shape[-1])
        by_column, by_row = ("scale", self.scale), ("per_token_scale", per_token_scale)
        if mixed:
            y = int8_by_int4(x, weight, groups, by_column, ("bias", self.bias))
            if self.offset is not None:
                offset = wide_as(
                    y, "offset", self.offset, *weight.shape[:-2], "runs", weight.shape[-1]
                )
                runs = cast(x, y.dtype).reshape(len(x), offset.shape[-2], -1)
                y = y + product(xp.sum(runs, -1), offset, groups)
            return rescaled(y, groups, ("", None), by_row, None)
        if self.offset is not None:
            raise ValueError("offset is supported only for int8 by int4; expected None")
        if self.antiquant_scale is not None:
            weight = dequantized(
                weight,
                ("antiquant_scale", self.antiquant_scale),
                ("antiquant_offset", self.antiquant_offset),
                of_kind("x", x).dtype,
            )
        elif self.antiquant_offset is not None:
            raise ValueError("got antiquant_offset without antiquant_scale; expected both")
        if self.scale is not None and self.scale.ndim == weight.ndim and self.scale.shape[-2] > 1:
            x, weight, by_column = (
                converted(x),
                dequantized(weight, by_column, ("", None), dtypes.float32),
                ("", None),
            )
        y = product(x, weight, groups, widens=widens or self.bias is not None)
        if by_column[1] is None and per_token_scale is None:
            return y if self.bias is None else y + for_rows(y, "bias", self.bias, groups)
        return rescaled(y, groups, by_column, by_row, self.bias)


def _listed(name: str, values: Tensors) -> list[Tensor]:
    return [] if values is None or values in ([], ()) else tensor_list(name, values, _ANY)


def _stacked_layer(lists: dict[str, list[Tensor]]) -> Layer:
    """One layer for all the groups. A list with a tensor for each is copied into a stack."""
    apart = lists["weight"][0].ndim == 2

    def stacked(name: str, x: list[Tensor]) -> Any:
        if not x:
            return None
        is_one_groups = apart and x[0].ndim <= 1 + (name == "weight")
        return xp.stack(x) if len(x) > 1 or is_one_groups else x[0]

    return Layer(*[stacked(name, x) for name, x in lists.items()])


def _separate_layers(lists: dict[str, list[Tensor]], count: int) -> list[Layer]:
    columns = []
    for name, listed in lists.items():
        is_stack = len(listed) == 1 and (
            lists["weight"][0].ndim > 2 or (count > 1 and listed[0].ndim > 1 + (name == "weight"))
        )
        column = list(xp.unstack(listed[0])) if is_stack else listed or [None] * count  # type: ignore[list-item]
        if len(column) != count:
            raise ValueError(f"{name} has {len(column)} groups; expected {count}, as x is cut")
        columns.append(column)
    return list(map(Layer, *columns))


def _outer_operands(
    parts: list[Tensor], weights: list[Tensor], group_list: Any, kind: int
) -> tuple[Tensor, Tensor, Tensor]:
    if len(parts) > 1 or group_list is None:
        raise ValueError("group_type is 2; expected one tensor in x, and a group_list")
    x = shaped("x", parts[0], "M", "K")
    y = shaped(
        "weight",
        weights[0] if len(weights) == 1 else xp.concat(weights),
        x.shape[1],
        "N",
        kinds=frozenset({x.dtype}),
    )
    return x.T, y, Groups.of("group_list", group_list, kind, y).ends


def _weight_gradients(
    parts: list[Tensor], weights: list[Tensor], group_list: Any, kind: int, widens: bool
) -> list[Tensor]:
    """The products for `group_type` 2, in which the groups cut the axis that is summed over."""
    x, y, ends = _outer_operands(parts, weights, group_list, kind)
    return [bind(prims.grouped_outer, x, y, ends, widens=widens and x.dtype in dtypes.HALF)]


@operator(
    nullable="split_item group_list_type act_type",
    unsupported="activation_input activation_quant_scale activation_quant_offset x_dtype "
    "weight_dtype scale_dtype per_token_scale_dtype",
)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: Any = None,
    x_dtype: Any = None,
    weight_dtype: Any = None,
    scale_dtype: Any = None,
    per_token_scale_dtype: Any = None,
) -> list[Tensor]:
    """x · weight + bias for each group of rows, with that group's (K, N) weight.

    `group_list` cuts one `x` by ends (type 0), sizes (1) or pairs of a group and its size (2).
    Without it the lists pair up. `split_item` 2 or 3 gives one result for all the rows; otherwise
    a `group_list` on the device is waited for. `group_type` 2 cuts K, and gives (groups, M, N).

    The scales are those of `npu_quant_matmul` and `npu_weight_quant_batchmatmul`, for each group.
    `tuning_config` is a hint for Ascend's tiling, and changes no value.
    """
    if integer("split_item", split_item) not in range(4):
        raise ValueError(f"split_item is {split_item}; expected 0 to 3")
    if group_type not in (None, -1, 0, 2):
        raise ValueError(f"group_type is {group_type}; expected None, -1, 0 or 2")
    kind, activation = (
        among("group_list_type", group_list_type, 0, 1, 2),
        _ACTIVATIONS.get(among("act_type", act_type, 0, *_ACTIVATIONS)),
    )
    parts, by_rows = (
        tensor_list("x", x, QUANTIZED | dtypes.FLOATING),
        _listed("per_token_scale", per_token_scale),
    )
    given = zip(
        Layer._fields[1:], (bias, scale, offset, antiquant_scale, antiquant_offset), strict=True
    )
    lists = {
        "weight": tensor_list("weight", weight, _ANY),
        **{name: _listed(name, values) for name, values in given},
    }
    dtype = parts[0].dtype if output_dtype is None else dtype_argument("output_dtype", output_dtype)
    widens = bool(activation) or dtype is not parts[0].dtype
    if group_type == 2:
        if extra := [
            name
            for name, listed in (
                *lists.items(),
                ("per_token_scale", by_rows),
                ("act_type", act_type),
            )
            if listed
        ][1:]:
            raise ValueError(f"{extra[0]} is not supported with group_type 2")
        return [
            cast(y, dtype)
            for y in _weight_gradients(parts, lists["weight"], group_list, kind, widens)
        ]

    def result(layer: Layer, rows: Tensor, groups: Groups | None, by_row: Tensor | None) -> Tensor:
        require_rank("x", rows.layout.spec, 2, 2 if groups else 6)
        y = layer.apply(rows, groups, by_row, widens=widens)
        y = (
            activation(y if y.dtype in dtypes.FLOATING else cast(y, dtypes.float32))
            if activation
            else y
        )
        if dtype in dtypes.FLOATING or dtype is y.dtype:
            return cast(y, dtype)
        if dtype is not dtypes.int8 or layer.scale is None:
            raise TypeError(f"output_dtype is {dtype}; expected a float, or int8 with a scale")
        return requantized(y, groups, "scale", layer.scale)

    if len(by_rows) not in (0, len(parts)):
        raise ValueError(
            f"per_token_scale has {len(by_rows)} tensors; expected {len(parts)}, as x has"
        )
    if group_list is not None and len(parts) == 1:
        if split_item >= 2:
            layer = _stacked_layer(lists)
            groups = Groups.of("group_list", group_list, kind, parts[0], len(layer.weight))
            return [result(layer, parts[0], groups, by_rows[0] if by_rows else None)]
        ends = host_ends(
            "group_list", group_list, among("group_list_type", kind, ENDS, SIZES), len(parts[0])
        )
        parts, by_rows = (
            [whole[start:end] for whole in listed for start, end in pairwise(ends)]
            for listed in (parts, by_rows)
        )
    layers = _separate_layers(lists, len(parts))
    results = [
        result(layer, part, None, by_rows[n] if by_rows else None)
        for n, (layer, part) in enumerate(zip(layers, parts, strict=True))
    ]
    return results if split_item < 2 else [xp.concat(results)]


@operator(nullable="group_list_type", unsupported="transpose_x transpose_weight group_type")
def npu_grouped_matmul_add(
    self: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """`self` plus xᵀ · weight for each group of their rows: a step of accumulating gradients."""
    self, kind = of_kind("self", self), among("group_list_type", group_list_type, ENDS, SIZES)
    x, y, ends = _outer_operands(
        [shaped("x", x, "K", "M").T], [tensor(weight, self)], group_list, kind
    )
    shape, widens = (ends.size, x.shape[1], y.shape[1]), x.dtype in dtypes.HALF
    if self.size != math.prod(shape):
        raise ValueError(f"self has shape {self.shape}; expected {shape}, or as many elements")
    base = wide(self).reshape(shape)
    if base.dtype is dtypes.accumulator(x.dtype):
        sums = bind(prims.add_grouped_outer, base, x, y, ends, widens=widens)
    else:
        sums = base + bind(prims.grouped_outer, x, y, ends, widens=widens)
    return cast(sums, self.dtype).reshape(self.shape)


@operator(
    writes="self", nullable="group_list_type", unsupported="transpose_x transpose_weight group_type"
)
def npu_grouped_matmul_add_(
    self: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """`npu_grouped_matmul_add`, in place."""
    with writing(target("self", self)):
        return self.fill(
            npu_grouped_matmul_add(self, x, weight, group_list, group_list_type=group_list_type)
        )
