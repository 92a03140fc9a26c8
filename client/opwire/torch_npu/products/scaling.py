"""What the quantised products share: packed operands, and the scales of their sums."""

from functools import reduce
from typing import TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.functions.affine import wide_product
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_rank
from opwire.prims.dtypes import DType
from opwire.torch_npu.groups import Groups, for_rows
from opwire.torch_npu.operands import of_kind, spread_over
from opwire.torch_npu.quantization.formats import converted, quantized, unpack_int4, unpack_scale
from opwire.torch_npu.tensors.formats import Format

Named: TypeAlias = tuple[str, Tensor | None]

_NZ_RANK = 5


def rescaled(
    sums: Tensor, groups: Groups | None, by_column: Named, by_row: Named, bias: Tensor | None
) -> Tensor:
    """Sums times their scales, in float32. An int32 bias is added first, and any other last."""
    if bias is not None:
        bias = of_kind("bias", bias, dtypes.FLOATING | {dtypes.int32}, beside=sums)
        if bias.dtype is dtypes.int32:
            sums, bias = sums + for_rows(sums, "bias", bias, groups), None
    # The factors are looked up first, so that nothing comes between the steps that fuse.
    like = xp.broadcast_to(scalar(0, dtypes.float32, sums.device), sums.shape)
    factors = []
    if by_column[1] is not None:
        factors.append(
            for_rows(like, by_column[0], unpack_scale(by_column[0], by_column[1], like)[0], groups)
        )
    if by_row[1] is not None:
        factor = of_kind(by_row[0], by_row[1], beside=like)
        factors.append(
            spread_over(like, by_row[0], factor[:, None] if factor.ndim == 1 else factor)
        )
    added = None if bias is None else for_rows(like, "bias", bias, groups)
    y = reduce(xp.multiply, factors, cast(sums, dtypes.float32))
    return y if added is None else y + added


def requantized(y: Tensor, groups: Groups | None, name: str, scale: Tensor) -> Tensor:
    """Scaled sums as int8, with the offset that a packed scale holds."""
    offset = unpack_scale(name, scale, y)[1]
    return quantized(y if offset is None else y + for_rows(y, name, offset, groups), dtypes.int8)


def unpacked_weight(name: str, weight: Tensor, depth: int) -> Tensor:
    """Matrices of `depth` rows. Those of int32 hold int4, packed along either axis."""
    require_rank(name, weight.layout.spec, 2)
    if weight.dtype is dtypes.int32:
        weight = unpack_int4(weight) if weight.shape[-2] == depth else unpack_int4(weight.mT).mT
    if weight.shape[-2] != depth:
        raise ValueError(f"{name} has shape {weight.shape}; expected (..., {depth}, N)")
    return weight


def unblocked(weight: Tensor) -> Tensor:
    """A stack of matrices, from one whose shape shows the blocks of the format FRACTAL_NZ."""
    if weight.ndim != _NZ_RANK:
        return weight
    count, across, down, rows, columns = weight.shape
    # A format is only a label here, so a view of a matrix that was cast to it has not been cut up.
    label = weight.buffer.storage_format
    is_view = label is not None and len(label[0]) < _NZ_RANK and label[1] == Format.FRACTAL_NZ
    return (weight if is_view else weight.transpose(0, 2, 3, 1, 4)).reshape(
        count, down * rows, across * columns
    )


def dequantized(weight: Tensor, scale: Named, offset: Named, dtype: DType) -> Tensor:
    """(weight + offset) · scale. Each has a row for a matrix, or one for each run of its rows."""
    *stack, depth, columns = weight.shape
    y = converted(weight)
    for (name, value), combine in ((offset, xp.add), (scale, xp.multiply)):
        if value is not None:
            factor = unpack_scale(name, value, y)[0]
            factor = factor[..., None, :] if factor.ndim < weight.ndim else factor
            if not (runs := factor.shape[-2]) or depth % runs:
                raise ValueError(
                    f"{name} has shape {factor.shape}; expected runs that divide {depth} rows"
                )
            y = y.reshape(*stack, runs, depth // runs, columns)
            y = combine(y, spread_over(y, name, factor[..., None, :]))
    return cast(y, dtype).reshape(weight.shape)


def product(x: Tensor, weight: Tensor, groups: Groups | None, *, widens: bool = True) -> Tensor:
    """x · weight, or each group's. Sums of int8 are int32, and with `widens` none is rounded."""
    if x.dtype in dtypes.FLOAT8:  # bfloat16 holds every one of them
        x, weight = converted(x, dtypes.bfloat16), converted(weight, dtypes.bfloat16)
    if x.dtype is not weight.dtype:
        raise TypeError(
            f"the weight has dtype {weight.dtype}; expected {x.dtype}, or scales for it"
        )
    widens &= x.dtype in dtypes.HALF
    if groups is not None:
        return bind(prims.grouped_matmul, x, weight, groups.ends, widens=widens)
    if x.dtype is dtypes.int8:
        return bind(prims.int8_matmul, x, weight)
    return wide_product(x, weight) if widens else x @ weight


def int8_by_int4(
    x: Tensor, weight: Tensor, groups: Groups | None, scale: Named, assist: Named
) -> Tensor:
    """x · (weight · scale), in float32.

    The vendor takes 8 from `x`, and the caller's `assist` matrix is meant to add that back.
    """
    y = cast(x, dtypes.float32)
    y = product(
        y if assist[1] is None else y - 8, dequantized(weight, scale, ("", None), y.dtype), groups
    )
    return y if assist[1] is None else y + for_rows(y, assist[0], assist[1], groups)
