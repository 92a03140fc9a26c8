"""Arithmetic, comparisons and functions of one element."""

from collections.abc import Callable

import opwire.array_api as xp
from opwire.aclnn.descriptors import Number
from opwire.aclnn.ops.operands import (
    ARITHMETIC,
    NUMBERS,
    ORDERED,
    common_dtype,
    converted,
    require_castable,
    working,
)
from opwire.aclnn.table import Cast, Out, operator
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype


def _enter_function(name: str, function: Callable[[Tensor], Tensor]) -> None:
    summary = f"{name.lower()}(self). Integers are computed as float32."

    @operator(name.lower(), ARITHMETIC, Cast.SAFE, name=name, summary=summary, in_place=True)
    def compute(self: Tensor, out: Out) -> Tensor:
        keeps_dtype = self.dtype is out.dtype and self.dtype in dtypes.INEXACT
        return function(self if keeps_dtype else working(self, inexact=True)[0])


for _name in ("Cos", "Exp", "Log", "Sin", "Sqrt", "Tanh"):
    _enter_function(_name, getattr(xp, _name.lower()))


@operator("abs", ORDERED | {dtypes.complex64}, Cast.ANY)
def Abs(self: Tensor, out: Out) -> Tensor:
    """The magnitude of each element."""
    require_dtype("out", out.layout.spec, frozenset({dtypes.real_part(self.dtype)}))
    return self if self.dtype is dtypes.bool_ else xp.abs(self)


@operator("neg", NUMBERS, Cast.SAFE, in_place=True)
def Neg(self: Tensor, out: Out) -> Tensor:
    """-self."""
    return -self


@operator("sign", ARITHMETIC)
def Sign(self: Tensor, result: Out) -> Tensor:
    """-1, 0 or 1 for each element."""
    return self if self.dtype is dtypes.bool_ else xp.sign(self)


@operator("logical_not", ARITHMETIC, Cast.ANY, in_place=True)
def LogicalNot(self: Tensor, out: Out) -> Tensor:
    """Whether each element is zero."""
    return xp.logical_not(self)


def _summands(x: Tensor, other: Tensor | Number, alpha: Number) -> tuple[Tensor, Tensor]:
    dtype = common_dtype(x, other)
    if dtype is not dtypes.bool_ or alpha.dtype not in dtypes.INTEGRAL:
        require_castable("alpha", alpha.dtype, "the sum", dtype)
    first, second = working(x, other)
    return first, second if alpha.value == 1 else second * converted(alpha, first.dtype)


@operator("add", ARITHMETIC, Cast.SAFE, in_place=True)
def Add(self: Tensor, other: Tensor, alpha: Number, out: Out) -> Tensor:
    """self + alpha · other."""
    return xp.add(*_summands(self, other, alpha))


@operator("add", ARITHMETIC, Cast.SAFE, in_place=True)
def Adds(self: Tensor, other: Number, alpha: Number, out: Out) -> Tensor:
    """self + alpha · other, for a scalar."""
    return xp.add(*_summands(self, other, alpha))


@operator("sub", ARITHMETIC, Cast.SAFE, in_place=True)
def Sub(self: Tensor, other: Tensor, alpha: Number, out: Out) -> Tensor:
    """self - alpha · other."""
    return xp.subtract(*_summands(self, other, alpha))


@operator("sub", ARITHMETIC, Cast.SAFE, in_place=True)
def Subs(self: Tensor, other: Number, alpha: Number, out: Out) -> Tensor:
    """self - alpha · other, for a scalar."""
    return xp.subtract(*_summands(self, other, alpha))


@operator("mul", ARITHMETIC, Cast.SAFE, in_place=True)
def Mul(self: Tensor, other: Tensor, out: Out) -> Tensor:
    """self · other."""
    return xp.multiply(*working(self, other))


@operator("mul", ARITHMETIC, Cast.SAFE, in_place=True)
def Muls(self: Tensor, other: Number, out: Out) -> Tensor:
    """self · other, for a scalar."""
    return xp.multiply(*working(self, other))


@operator("div", ARITHMETIC, Cast.SAFE, in_place=True)
def Div(self: Tensor, other: Tensor, out: Out) -> Tensor:
    """self / other. Integers are divided as float32."""
    return xp.divide(*working(self, other, inexact=True))


@operator("div", ARITHMETIC, Cast.SAFE, in_place=True)
def Divs(self: Tensor, other: Number, out: Out) -> Tensor:
    """self / other, for a scalar."""
    return xp.divide(*working(self, other, inexact=True))


@operator("addcdiv", dtypes.FLOATING | {dtypes.int64}, Cast.SAFE, in_place=True)
def Addcdiv(self: Tensor, tensor1: Tensor, tensor2: Tensor, value: Number, out: Out) -> Tensor:
    """self + value · tensor1 / tensor2."""
    base, first, second, factor = working(self, tensor1, tensor2, value, inexact=True)
    return base + factor * first / second


@operator("pow_tensor_tensor", ARITHMETIC, Cast.SAFE, in_place=True)
def PowTensorTensor(self: Tensor, exponent: Tensor, out: Out) -> Tensor:
    """self to the power of exponent."""
    if common_dtype(self, exponent) is dtypes.bool_:
        raise TypeError("self and exponent are both bool; expected a number in one of them")
    return xp.pow(*working(self, exponent))


@operator("pow", NUMBERS, Cast.SAFE)
def PowScalarTensor(self: Number, exponent: Tensor, out: Out) -> Tensor:
    """A scalar to the power of each element."""
    return xp.pow(*working(self, exponent))


def _clamped(x: Tensor, least: Number | None, most: Number | None) -> Tensor:
    if least is None and most is None:
        raise ValueError("clipValueMin and clipValueMax are both null; expected at least one")
    x, *bounds = working(x, *[bound for bound in (least, most) if bound is not None])
    x = x if least is None else xp.maximum(x, bounds[0])
    return x if most is None else xp.minimum(x, bounds[-1])


@operator("clamp", ORDERED, Cast.SAFE)
def Clamp(
    self: Tensor, clipValueMin: Number | None, clipValueMax: Number | None, out: Out
) -> Tensor:
    """Each element, brought within the bounds that are given."""
    return _clamped(self, clipValueMin, clipValueMax)


@operator("clamp", ORDERED, Cast.SAFE)
def ClampMin(self: Tensor, clipValueMin: Number, out: Out) -> Tensor:
    """The larger of each element and a scalar."""
    return _clamped(self, clipValueMin, None)


@operator("clamp", ORDERED, Cast.SAFE, in_place=True)
def ClampMax(self: Tensor, clipValueMax: Number, out: Out) -> Tensor:
    """The smaller of each element and a scalar."""
    return _clamped(self, None, clipValueMax)


@operator("eq_tensor", cast=Cast.ANY, in_place=True)
def EqTensor(self: Tensor, other: Tensor, out: Out) -> Tensor:
    """self == other."""
    dtype = common_dtype(self, other)
    return xp.equal(cast(self, dtype), cast(other, dtype))


@operator("gt_scalar", dtypes.ORDERED, Cast.ANY, in_place=True)
def GtScalar(self: Tensor, other: Number, out: Out) -> Tensor:
    """self > other, for a scalar."""
    dtype = common_dtype(self, other)
    if dtype in dtypes.INTEGRAL and other.array.astype(dtype).item() != other.value:
        dtype = dtypes.float64  # the scalar lies outside the tensor's range
    return xp.greater(cast(self, dtype), converted(other, dtype))
