"""Products with 8-bit and 4-bit weights.

Each of PyTorch's devices has a packing of its own for 4 bits. This one has CUDA's shape, and holds
the rows as `quantized_linear` takes them.
"""

from opwire import nn
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.prims.core import require_dtype, require_rank, require_shape
from opwire.torch.aten.table import lowering


@lowering("_weight_int8pack_mm", direct=True)
def _int8_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    require_dtype("x", x.layout.spec, dtypes.FLOATING)
    require_rank("x", x.layout.spec, 2, 2)
    require_dtype("weight", weight.layout.spec, frozenset({dtypes.int8}))
    require_shape("scales", scales.layout.spec, weight.shape[:1])
    return nn.quantized_linear(x, weight, scales)


@lowering("_convert_weight_to_int4pack", direct=True)
def _packed(pairs: Tensor, tiles: int) -> Tensor:
    """A byte of `pairs` has its first number in its high half. Each is raised by 8."""
    require_dtype("weight", pairs.layout.spec, frozenset({dtypes.uint8}))
    require_rank("weight", pairs.layout.spec, 2, 2)
    if tiles not in (2, 4, 8):
        raise ValueError(f"innerKTiles is {tiles}; expected 2, 4 or 8")
    if pairs.shape[0] % 8 or pairs.shape[1] % (8 * tiles):
        raise ValueError(f"weight has shape {pairs.shape}; expected multiples of {(8, 8 * tiles)}")
    signed = cast((pairs >> 4 | pairs << 4) ^ 0x88, dtypes.int8).reshape(-1)
    shape = (pairs.shape[0] // 8, pairs.shape[1] // (8 * tiles), 32, tiles // 2)
    return reinterpreted(signed, dtypes.int32).reshape(shape)


@lowering("_weight_int4pack_mm", direct=True)
def _int4_product(x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    require_dtype("x", x.layout.spec, dtypes.FLOATING)
    require_rank("x", x.layout.spec, 2, 2)
    require_dtype("weight", packed.layout.spec, frozenset({dtypes.int32}))
    require_rank("weight", packed.layout.spec, 4, 4)
    rows, depth = 8 * packed.shape[0], packed.shape[1] * packed.shape[2] * packed.shape[3]
    if group_size < 1 or depth % group_size:
        raise ValueError(f"qGroupSize is {group_size}; expected a divisor of {depth}")
    require_shape("qScaleAndZeros", scales_and_zeros.layout.spec, (depth // group_size, rows, 2))
    weight = reinterpreted(packed.reshape(-1), dtypes.int8).reshape(rows, depth // 2)
    scales, offsets = scales_and_zeros[..., 0].T, scales_and_zeros[..., 1].T
    return nn.quantized_linear(x, weight, scales, bits=4, group_size=group_size, offsets=offsets)
