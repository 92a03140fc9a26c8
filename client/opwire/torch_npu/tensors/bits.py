"""Signs packed eight to a byte, the least significant bit first."""

from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire.array_api.arguments import at_least
from opwire.array_api.conversion import constant
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.torch_npu.operands import shaped, zero_or_one
from opwire.torch_npu.signatures import operator
from opwire.torch_npu.type_codes import dtype_argument

__all__ = ["npu_sign_bits_pack", "npu_sign_bits_unpack", "sign_bits_pack", "sign_bits_unpack"]

_BITS = 1 << np.arange(8, dtype=np.uint8)


def packed(flags: Tensor, multiple: int = 1) -> Tensor:
    """Booleans as bytes, with zero bits up to a `multiple` of bytes."""
    flat = xp.pad(flags.reshape(flags.size), (0, -flags.size % (8 * multiple)))
    # A product sums rows of eight far faster than a reduction does.
    rows = cast(flat, dtypes.float32).reshape(flat.size // 8, 8)
    return cast(rows @ constant(_BITS.astype(np.float32), None), dtypes.uint8)


def _in_rows(x: Tensor, size: int, unit: str) -> Tensor:
    if x.size % at_least(1, "size", size):
        raise ValueError(f"size is {size}; expected a divisor of the {x.size} {unit}")
    return x.reshape(size, x.size // size)


@operator()
def npu_sign_bits_pack(self: Tensor, size: int) -> Tensor:
    """A set bit for each element that is 0 or more, as `size` rows of bytes."""
    return _in_rows(packed(shaped("self", self, "n") >= 0), size, "bytes")


@operator()
def sign_bits_pack(self: Tensor, size: int) -> Tensor:
    """Another name for `npu_sign_bits_pack`."""
    return npu_sign_bits_pack(self, size)


@operator(spelled={"x": "input"})
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: Any) -> Tensor:
    """1 for each set bit and -1 for each clear one, in `size` rows of float16 or float32."""
    input = shaped("input", input, "n", kinds=frozenset({dtypes.uint8}))
    wanted = dtype_argument("dtype", dtype, dtypes.float16, dtypes.float32)
    return _in_rows(xp.where(unpacked(input), scalar(1, wanted), -1), size, "bits")


@operator()
def sign_bits_unpack(x: Tensor, dtype: int, size: int) -> Tensor:
    """`npu_sign_bits_unpack`, with `dtype` second: 0 for float32, or 1 for float16."""
    wanted = dtypes.float16 if zero_or_one("dtype", dtype) else dtypes.float32
    return npu_sign_bits_unpack(x, size, wanted)


def unpacked(bits: Tensor) -> Tensor:
    """Undoes `packed`, into one row."""
    return ((bits[:, None] & constant(_BITS, None)) != 0).reshape(8 * bits.size)


def flags_of(name: str, bits: Tensor, count: int) -> Tensor:
    """The first `count` booleans of an argument that `packed` made."""
    bits = shaped(name, bits, "n", kinds=frozenset({dtypes.uint8}))
    if 8 * bits.size < count:
        raise ValueError(f"{name} has {bits.size} bytes; expected {count} bits")
    return unpacked(bits)[:count]
