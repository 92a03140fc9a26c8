"""The vendor's groups of dtypes, and its promotion, which is PyTorch's."""

from functools import reduce

import numpy as np

from opwire.aclnn.descriptors import Number
from opwire.array_api.arguments import wrap_axis
from opwire.array_api.conversion import constant
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import broadcast_to
from opwire.prims import dtypes
from opwire.prims.core import require_dtype
from opwire.prims.dtypes import DType

FLOATS = dtypes.HALF | {dtypes.float32}
INTEGERS = dtypes.SIGNED | {dtypes.uint8}
REALS = dtypes.FLOATING | INTEGERS
ORDERED = REALS | dtypes.BOOLEAN
NUMBERS = REALS | dtypes.COMPLEX
ARITHMETIC = NUMBERS | dtypes.BOOLEAN

_KINDS = (dtypes.BOOLEAN, dtypes.INTEGRAL, dtypes.FLOATING, dtypes.COMPLEX)
# What a scalar of each kind makes of a tensor of a narrower kind.
_DEFAULTS = (dtypes.bool_, dtypes.int64, dtypes.float32, dtypes.complex64)


def _kind(dtype: DType) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if dtype in kind)


def require_castable(name: str, dtype: DType, target_name: str, target: DType) -> None:
    if _kind(dtype) > _kind(target):
        raise TypeError(f"{name} is {dtype}, which {target_name}, of dtype {target}, cannot hold")


def require_dtype_of(x: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None:
            require_dtype(name, other.layout.spec, frozenset({x.dtype}))


def promote(first: DType, second: DType) -> DType:
    """Unlike in NumPy, no integer widens a float."""
    inexact = dtypes.INEXACT & {first, second}
    return next(iter(inexact)) if len(inexact) == 1 else dtypes.promote_types(first, second)


def common_dtype(*operands: Tensor | Number) -> DType:
    """A scalar counts only if it is of a wider kind than every tensor."""
    dtype = reduce(promote, [x.dtype for x in operands if isinstance(x, Tensor)])
    kind = max(_kind(x.dtype) for x in operands)
    return promote(dtype, _DEFAULTS[kind]) if kind > _kind(dtype) else dtype


def converted(x: Tensor | Number, dtype: DType) -> Tensor:
    if isinstance(x, Tensor):
        return cast(x, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        return constant((x.array if dtype in dtypes.COMPLEX else x.array.real).astype(dtype), None)


def working(*operands: Tensor | Number, inexact: bool = False) -> list[Tensor]:
    """The operands in the dtype that they are computed in, which for 16-bit floats is float32."""
    dtype = common_dtype(*operands)
    if inexact and dtype not in dtypes.INEXACT:
        dtype = dtypes.float32
    return [converted(x, dtypes.accumulator(dtype)) for x in operands]


def filled(value: Number, like: Tensor) -> Tensor:
    return broadcast_to(converted(value, like.dtype), like.shape)


def with_axis(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """`x` and a non-negative axis of it. A tensor with no axes counts as having one."""
    x = x if x.ndim else x[None]
    return x, wrap_axis(dim, x.shape, name="dim")


def one_of(name: str, value: int, *choices: int) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value}; expected one of {', '.join(map(str, choices))}")
    return value


def check_math_type(cubeMathType: int) -> int:
    """It only allows less precision, so opwire may always use more."""
    return one_of("cubeMathType", cubeMathType, 0, 1, 2, 3, 4)


def refuse(**unsupported: object) -> None:
    for name, value in unsupported.items():
        if value is not None:
            raise ValueError(f"{name} is not supported; expected null")
