"""Composed functions work on 16-bit floats in float32, and round once."""

from opwire.array_api.promotion import promoted, wide
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import require_dtype
from opwire.prims.dtypes import DType


def widened(*values: TensorLike) -> tuple[DType, list[Tensor]]:
    """The values' common floating-point dtype, and each in the dtype that accumulates it."""
    operands = promoted(*values, to_inexact=True)
    require_dtype("x", operands[0].layout.spec, dtypes.FLOATING)
    dtype = operands[0].dtype
    return dtype, [wide(x) for x in operands]
