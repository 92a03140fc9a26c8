"""Calls that work element by element, alone or fused, as expressions."""

from collections.abc import Sequence
from typing import Any

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Primitive
from opwire.prims.dtypes import DType
from opwire.prims.layout import Layout
from opwire_kernels.cuda.recipes import View
from opwire_kernels.cuda.source import Operand, c_type
from opwire_kernels.fusion import FusedOp

# {0}, {1}... are the operands, widened, and {real} is the type of the first.
_ANY = {
    "copy": "{0}",
    "frozen": "{0}",
    "cast": "{0}",
    "where": "{0} ? {1} : {2}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "relu": "larger<{real}>({0}, 0)",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
}
_BOOLEAN = {**_ANY, "bitwise_invert": "!{0}"}
_INTEGRAL = {
    **_ANY,
    "add": "modular({0}) + modular({1})",
    "subtract": "modular({0}) - modular({1})",
    "multiply": "modular({0}) * modular({1})",
    "negative": "-modular({0})",
    "square": "modular({0}) * modular({0})",
    "abs": "{0} < 0 ? -modular({0}) : modular({0})",
    "bitwise_invert": "~{0}",
}
_IN_CUDA_MATH = (
    "sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh erf erfc ceil floor trunc isfinite isinf isnan signbit"
)
_FLOATING = {
    **_ANY,
    **{name: f"{name}({{0}})" for name in _IN_CUDA_MATH.split()},
    **{name: f"{name}({{0}}, {{1}})" for name in ("pow", "atan2", "copysign", "hypot")},
    "abs": "fabs({0})",
    "sign": "{0} != {0} ? {0} : {real}(({0} > 0) - ({0} < 0))",
    "round": "rint({0})",
    "reciprocal": "1 / {0}",
    "divide": "{0} / {1}",
    "sigmoid": "logistic({0})",
    "softplus": "softplus({0})",
    "silu": "gated({0}, logistic({0}))",
    "mish": "gated({0}, tanh(softplus({0})))",
    "gelu": "gated({0}, normcdf({0}))",
    "gelu_tanh": (
        "gated({0}, logistic({real}(1.5957691216057308) * "
        "({0} + {real}(0.044715) * {0} * {0} * {0})))"
    ),
    "leaky_relu": "{0} > 0 ? {0} : {1} * {0}",
    "elu": "{0} > 0 ? {0} : {1} * expm1({0})",
    "standardize": "({0} - {1}) * rsqrt({2} + {real}({eps})) * {3} + {4}",
    "activation_jacobian": "{0} * ({slope})",
}
_SLOPES = {
    "abs": "{1} != {1} ? {1} : {real}(({1} > 0) - ({1} < 0))",
    "exp": "exp({1})",
    "log": "1 / {1}",
    "sqrt": "{real}(0.5) / sqrt({1})",
    "tanh": "1 / (cosh({1}) * cosh({1}))",
    "sigmoid": "logistic({1}) * logistic(-{1})",
    "gelu": "normcdf({1}) + {1} * exp({real}(-0.5) * {1} * {1}) * {real}(0.3989422804014327)",
    "leaky_relu": "{1} > 0 ? 1 : {2}",
    "elu": "{1} > 0 ? 1 : {2} * exp({1})",
}

OPS = frozenset(PRIMITIVES[name] for name in (*_BOOLEAN, *_INTEGRAL, *_FLOATING))


def _expression(primitive: Primitive, first: DType) -> str | None:
    kind = _FLOATING if first in dtypes.FLOATING else _BOOLEAN if first.kind == "b" else _INTEGRAL
    return kind.get(primitive.name)


def is_op(primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
    if primitive not in OPS or any(x.dtype in dtypes.COMPLEX for x in (*inputs, out)):
        return False
    return _expression(primitive, inputs[0].dtype) is not None


def spelled(inputs: Sequence[View], ops: Sequence[FusedOp]) -> tuple[dict[str, Operand], str, str]:
    """The operands, a prelude that works out the ops, and the name of the last one's value."""
    operands: dict[str, Operand] = {f"value{number}": x for number, x in enumerate(inputs)}
    kinds, lines = [x.dtype for x in inputs], []
    for number, (primitive, positions, dtype, attrs) in enumerate(ops, len(inputs)):
        names, text = [f"value{x}" for x in positions], _expression(primitive, kinds[positions[0]])
        assert text is not None
        fields: dict[str, Any] = {"real": c_type(dtypes.accumulator(kinds[positions[0]]))}
        if primitive is prims.activation_jacobian:
            fields["slope"] = _SLOPES[dict(attrs)["function"]].format(*names, **fields)
        if primitive is prims.standardize:
            operands[fields.setdefault("eps", f"eps{number}")] = float(dict(attrs)["eps"])
        value = text.format(*names, **fields)
        lines.append(f"const auto value{number} = rounded<{c_type(dtype)}>({value});")
        kinds.append(dtype)
    return operands, "\n".join(lines), f"value{len(kinds) - 1}"
