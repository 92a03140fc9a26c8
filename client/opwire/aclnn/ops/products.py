"""Matrix products, with plain and quantised weights, and the triangular solve."""

from typing import Annotated

import opwire.array_api as xp
from opwire import prims
from opwire.aclnn.descriptors import Number, scalar_value
from opwire.aclnn.ops.operands import (
    ARITHMETIC,
    FLOATS,
    ORDERED,
    check_math_type,
    common_dtype,
    converted,
    refuse,
    require_dtype_of,
    working,
)
from opwire.aclnn.table import Cast, InOut, Int8, Kind, Other, Out, Role, Weight, operator
from opwire.array_api.arguments import at_least
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar, wide
from opwire.array_api.tensor import Tensor
from opwire.array_api.views import restrided
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes, require_dtype, require_rank, require_shape
from opwire.prims.dtypes import DType
from opwire.prims.layout import Spec

_USE_FP16 = 2


def _multiplied(left: Tensor, right: Tensor, wanted: DType) -> Tensor:
    """Of matrices with one dtype. The float32 sums of 16-bit floats are rounded only if wanted."""
    if left.dtype in dtypes.HALF and wanted is not left.dtype:
        return bind(prims.biased_matmul, left, right, scalar(0, dtypes.float32))
    return bind(prims.matmul, left, right)


def _product(left: Tensor, right: Tensor, out: Tensor, cubeMathType: int) -> Tensor:
    dtype, halves = common_dtype(left, right), dtypes.HALF & {left.dtype, right.dtype}
    # This mode asks for 16-bit operands, so a 16-bit weight is not widened at each call.
    if check_math_type(cubeMathType) == _USE_FP16 and len(halves) == 1:
        (dtype,) = halves
    left, right = cast(left, dtype), cast(right, dtype)
    if min(left.ndim, right.ndim) < 2:
        return left @ right if out.dtype is dtype else wide(left) @ wide(right)
    return _multiplied(left, right, out.dtype)


@operator("matmul", FLOATS, Cast.SAFE)
def Matmul(self: Tensor, mat2: Tensor, out: Out, cubeMathType: Int8) -> Tensor:
    """self @ mat2. Leading axes broadcast, and either may be a vector."""
    return _product(self, mat2, out, cubeMathType)


@operator("mm", FLOATS, Cast.SAFE)
def Mm(self: Tensor, mat2: Tensor, out: Out, cubeMathType: Int8) -> Tensor:
    """The product of two matrices."""
    require_rank("self", self.layout.spec, 2, 2)
    require_rank("mat2", mat2.layout.spec, 2, 2)
    return _product(self, mat2, out, cubeMathType)


@operator("batch_matmul", FLOATS, Cast.SAFE)
def BatchMatMul(self: Tensor, mat2: Tensor, out: Out, cubeMathType: Int8) -> Tensor:
    """The products of two stacks of matrices. A stack of one is broadcast."""
    require_rank("self", self.layout.spec, 3, 3)
    require_rank("mat2", mat2.layout.spec, 3, 3)
    return _product(self, mat2, out, cubeMathType)


@operator("mv", FLOATS)
def Mv(self: Tensor, vec: Tensor, out: Out, cubeMathType: Int8) -> Tensor:
    """A matrix times a vector."""
    require_dtype_of(self, vec=vec)
    require_rank("self", self.layout.spec, 2, 2)
    require_shape("vec", vec.layout.spec, self.shape[1:])
    return _product(self, vec, out, cubeMathType)


@operator("ger", ARITHMETIC, Cast.SAFE)
def Ger(self: Tensor, vec2: Tensor, out: Out) -> Tensor:
    """The outer product of two vectors."""
    require_rank("self", self.layout.spec, 1, 1)
    require_rank("vec2", vec2.layout.spec, 1, 1)
    return xp.multiply(*working(self[:, None], vec2))


@operator("trans_matmul_weight", FLOATS | {dtypes.int8})
def TransMatmulWeight(mmWeightRef: Annotated[InOut, Role.PREPARED]) -> Tensor:
    """Let a weight be described as FRACTAL_NZ. Its bytes stay as they are."""
    require_rank("mmWeightRef", mmWeightRef.layout.spec, 2, 6)
    if not mmWeightRef.size:
        raise ValueError(f"mmWeightRef has shape {mmWeightRef.shape}; expected no empty axis")
    return mmWeightRef


def _per_group(name: str, x: Tensor, groups: int, columns: int) -> Tensor:
    """A scale or offset as (columns, groups): one for all, for each column or for each group."""
    allowed = [(groups, columns)] if groups > 1 else [(1,), (1, 1), (columns,), (1, columns)]
    if x.shape not in allowed:
        raise ValueError(f"{name} has shape {x.shape}; expected {' or '.join(map(str, allowed))}")
    return x.reshape(groups, x.size // groups).T


@operator("weight_quant_batch_matmul_v2", dtypes.HALF, Cast.ANY)
def WeightQuantBatchMatmulV2(
    x: Tensor,
    weight: Weight,
    antiquantScale: Tensor,
    antiquantOffsetOptional: Tensor | None,
    quantScaleOptional: Other | None,
    quantOffsetOptional: Other | None,
    biasOptional: Other | None,
    antiquantGroupSize: Annotated[int, Kind.INT],
    y: Out,
) -> Tensor:
    """x @ ((weight + offset) · scale) + bias, for INT8 or INT4 weights.

    Each `antiquantGroupSize` rows of the weight share a scale, or all do if that is 0.
    """
    refuse(quantScaleOptional=quantScaleOptional, quantOffsetOptional=quantOffsetOptional)
    stored, offset = weight.stored, antiquantOffsetOptional
    require_dtype("weight", stored.layout.spec, frozenset({dtypes.int8}))
    require_dtype_of(x, antiquantScale=antiquantScale, antiquantOffset=offset, y=y)
    require_rank("x", x.layout.spec, 2, 2)
    require_rank("weight", stored.layout.spec, 2, 2)
    depth, columns = (2 * n if a == weight.axis else n for a, n in enumerate(stored.shape))
    require_shape("weight", Spec(stored.dtype, (depth, columns)), (x.shape[1], columns))
    size = min(at_least(0, "antiquantGroupSize", antiquantGroupSize) or depth, depth) or 1
    groups = -(-depth // size) or 1
    operands = [x, stored.T, _per_group("antiquantScale", antiquantScale, groups, columns)]
    if offset is not None:
        require_shape("antiquantOffset", offset.layout.spec, antiquantScale.shape)
        operands.append(-_per_group("antiquantOffset", offset, groups, columns))
    if biasOptional is not None:
        require_dtype("bias", biasOptional.layout.spec, FLOATS)
        if biasOptional.shape not in ((columns,), (1, columns)):
            raise ValueError(f"bias has shape {biasOptional.shape}; expected {(columns,)}")
        operands.append(biasOptional.reshape(columns))
    return bind(
        prims.quantized_matmul,
        *operands,
        bits=8 if weight.axis is None else 4,
        group_size=size,
        shift="none" if offset is None else "zero_points",
        activation_group_size=0,
    )


@operator("triangular_solve", dtypes.INEXACT - dtypes.HALF)
def TriangularSolve(
    self: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool, xOut: Out, mOut: Out
) -> tuple[Tensor, Tensor]:
    """The X for which a triangle of A, or its transpose, times X is self. Also gives A."""
    require_dtype_of(self, A=A, mOut=mOut)
    require_rank("self", self.layout.spec, 2)
    require_rank("A", A.layout.spec, 2)
    stack = broadcast_shapes(self.shape[:-2], A.shape[:-2])
    right, matrix = (xp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (self, A))
    solved = bind(
        prims.solve_triangular,
        matrix.mT if transpose else matrix,
        right,
        upper=upper != transpose,
        unit=unitriangular,
    )
    return solved, matrix.copy()  # a copy, since xOut may overlap A


def _factor(name: str, value: Number | None, dtype: DType) -> Number:
    """A scalar of addr, checked against the compute type. Null means 1."""
    number = scalar_value(name, 1) if value is None else value
    require_dtype(name, Spec(number.dtype, ()), ORDERED)
    if number.dtype == dtypes.bool_ and dtype is not dtypes.bool_:
        raise TypeError(f"{name} is a bool and the tensors promote to {dtype}; expected a number")
    if number.dtype in dtypes.FLOATING and dtype not in dtypes.FLOATING:
        raise TypeError(f"{name} is {number.dtype} and no tensor is floating; expected an integer")
    return number


def added_outer(
    base: Tensor,
    vec1: Tensor,
    vec2: Tensor,
    beta: Number | None,
    alpha: Number | None,
    *,
    in_place: bool = False,
) -> Tensor:
    """addr, with its checks in the vendor's order."""
    base_name = "selfRef" if in_place else "self"
    for name, x in ((base_name, base), ("vec1", vec1), ("vec2", vec2)):
        require_dtype(name, x.layout.spec, ORDERED)
    dtype = common_dtype(base, vec1, vec2)
    beta, alpha = _factor("beta", beta, dtype), _factor("alpha", alpha, dtype)
    require_rank("vec1", vec1.layout.spec, 1, 1)
    require_rank("vec2", vec2.layout.spec, 1, 1)
    require_rank(base_name, base.layout.spec, 2 if in_place else 0, 2)
    shape = (*vec1.shape, *vec2.shape)
    if in_place:
        require_shape(base_name, base.layout.spec, shape)
    elif any(
        n not in (1, wanted) for n, wanted in zip(base.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"self has shape {base.shape}; expected one that broadcasts to {shape}")
    column = cast(vec1, dtype)
    column = restrided(column, (*column.shape, 1), (*column.strides, 1))
    # With a beta of zero, not even a NaN in the base reaches the result.
    added = (cast(base, dtype), converted(beta, dtype)) if beta.value else ()
    return bind(prims.addr, column, cast(vec2, dtype), converted(alpha, dtype), *added)


@operator("addr", ORDERED, Cast.ANY)
def Addr(
    self: Tensor,
    vec1: Tensor,
    vec2: Tensor,
    betaOptional: Number | None,
    alphaOptional: Number | None,
    out: Out,
) -> Tensor:
    """beta · self + alpha · outer(vec1, vec2). A null scalar is 1."""
    require_dtype("out", out.layout.spec, ORDERED)
    result = added_outer(self, vec1, vec2, betaOptional, alphaOptional)
    return result if result.size else out  # the vendor does not look at its shape then


@operator("addr", ORDERED)
def InplaceAddr(
    selfRef: InOut,
    vec1: Tensor,
    vec2: Tensor,
    betaOptional: Number | None,
    alphaOptional: Number | None,
) -> Tensor:
    """aclnnAddr, written into selfRef."""
    return added_outer(selfRef, vec1, vec2, betaOptional, alphaOptional, in_place=True)
