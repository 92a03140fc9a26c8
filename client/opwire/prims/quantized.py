"""Products with weights that are stored as 8-bit or 4-bit integers."""

from typing import Any, Literal

from opwire.prims import dtypes
from opwire.prims.core import (
    primitive,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_shape,
)
from opwire.prims.layout import Layout, Spec

Shift = Literal["none", "zero_points", "offsets"]
# Rounded activations lie from minus this to this.
LARGEST_ACTIVATION = 127


def quantized_outputs(weight: Spec | Layout, depth: int, bits: int) -> int:
    """How many rows of `depth` numbers a weight holds."""
    rows, columns = weight.shape
    if bits == 4 and 2 * columns == depth:
        return rows
    if columns != depth:
        halved = f", or (outputs, {depth // 2})" if bits == 4 and depth % 2 == 0 else ""
        expected = f"(outputs{' / 2' if bits == 4 else ''}, {depth}){halved}"
        raise ValueError(
            f"weight has shape {weight.shape}; expected {expected}, for {bits}-bit weights "
            f"and {depth} inputs"
        )
    return rows * 8 // bits


def _quantized_work(x: Layout, *_: Layout, out: Layout, **__: Any) -> int:
    return out.size * x.shape[1]


@primitive(work=_quantized_work)
def quantized_matmul(
    x: Spec,
    weight: Spec,
    scales: Spec,
    *rest: Spec,
    bits: Literal[4, 8],
    group_size: int,
    shift: Shift,
    activation_group_size: int,
) -> Spec:
    """x · wᵀ + bias, for an (M, K) x and the (N, K) matrix w that `weight` stands for.

    `weight` holds integers q, which are signed if its dtype is. With 4 bits, a byte holds two
    neighbours along either axis, the first in its low half. Each `group_size` numbers of a row
    share a scale and a shift, which broadcast to (N, groups). Then w is q · scale,
    (q - zero_point) · scale or q · scale + offset, and is not rounded to the dtype of x.

    `rest` is the shifts, if there are any, and then an optional bias. Unless
    `activation_group_size` is 0, each group of that many elements of a row of x is first rounded
    to whole multiples of its largest magnitude / 127.
    """
    require_dtype("x", x, dtypes.FLOATING)
    require_dtype("weight", weight, frozenset({dtypes.int8, dtypes.uint8}))
    require_rank("x", x, 2, 2)
    require_rank("weight", weight, 2, 2)
    depth = x.shape[1]
    outputs = quantized_outputs(weight, depth, bits)
    if not 1 <= group_size <= max(depth, 1):
        raise ValueError(f"group_size is {group_size}; expected 1 to {max(depth, 1)}")
    if not 0 <= activation_group_size <= group_size or (
        activation_group_size and group_size < depth and group_size % activation_group_size
    ):
        raise ValueError(
            f"activation_group_size is {activation_group_size}; "
            f"expected a divisor of the weight's group size, {group_size}"
        )
    shifts = shift != "none"
    if len(rest) - shifts not in (0, 1):
        raise TypeError(f"got {3 + len(rest)} inputs; expected {3 + shifts} or {4 + shifts}")
    require_dtype("scales", scales, dtypes.FLOATING)
    for name, each in (("scales", scales), *[(shift, y) for y in rest[:shifts]]):
        require_dtype(name, each, dtypes.REAL)
        require_broadcasts_to(name, each, (outputs, max(-(-depth // group_size), 1)))
    for bias in rest[shifts:]:
        require_dtype("bias", bias, dtypes.FLOATING)
        require_shape("bias", bias, (outputs,))
    return Spec(x.dtype, (x.shape[0], outputs))
