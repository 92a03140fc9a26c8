"""The `Primitive`, and the checks that shape rules share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import msgspec

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec

Attrs: TypeAlias = Mapping[str, Any]
ShapeRule: TypeAlias = Callable[..., Spec | tuple[Spec, ...]]

PRIMITIVES: dict[str, "Primitive"] = {}

# These only move or convert elements, and so are all that take 8-bit floats.
_MOVERS = frozenset(
    (
        "cast",
        "concat",
        "copy",
        "copy_into",
        "frozen",
        "gather",
        "scatter",
        "update_view",
        "view",
        "where",
    )
)


class Primitive:
    """An operator that the server runs: a name and a shape rule.

    The rule takes each input's spec by position and each attribute by keyword, and returns the
    outputs' specs. The server trusts nothing else, so it must refuse whatever a kernel cannot
    take. Attributes are checked against the rule's annotations first.
    """

    def __init__(self, name: str, rule: ShapeRule) -> None:
        if name in PRIMITIVES:
            raise ValueError(f"primitive {name} is defined twice")
        self.name = name
        self.rule = rule
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def infer(self, inputs: Sequence[Spec], attrs: Attrs) -> tuple[Spec, ...]:
        computes = self.name not in _MOVERS
        if computes:
            dtypes.refuse_float8(*[x.dtype for x in inputs])
        result = self.rule(*inputs, **attrs)
        outputs = (result,) if isinstance(result, Spec) else result
        if computes:
            dtypes.refuse_float8(*[x.dtype for x in outputs])
        return outputs

    @cached_property
    def attrs_type(self) -> type[msgspec.Struct]:
        fields = [
            (parameter.name, parameter.annotation)
            for parameter in inspect.signature(self.rule, eval_str=True).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY
        ]
        return msgspec.defstruct(self.name, fields, forbid_unknown_fields=True)


def primitive(rule: ShapeRule) -> Primitive:
    """Define the primitive that has this shape rule and its name."""
    return Primitive(rule.__name__, rule)


def require_dtype(name: str, x: Spec, allowed: frozenset[DType]) -> None:
    if x.dtype not in allowed:
        raise TypeError(f"{name} has dtype {x.dtype}; expected {dtypes.describe(allowed)}")


def require_same_dtype(**specs: Spec | None) -> None:
    (first_name, first), *rest = ((name, x) for name, x in specs.items() if x is not None)
    for name, x in rest:
        if x.dtype is not first.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}; expected {first.dtype}, as {first_name}")


def require_rank(name: str, x: Spec, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        expected = {None: f"at least {least}", least: f"{least}"}.get(most, f"{least} to {most}")
        raise ValueError(f"{name} has shape {x.shape}; expected {expected} axes")


def require_shape(name: str, x: Spec, shape: Shape) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}; expected {shape}")


def require_broadcasts_to(name: str, x: Spec, shape: Shape) -> None:
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"{name} has shape {x.shape}; expected one that broadcasts to {shape}")


def require_axes(x: Spec, *axes: int) -> None:
    """Primitives take axes that are already non-negative, distinct and ascending."""
    if any(not 0 <= axis < x.ndim for axis in axes) or list(axes) != sorted(set(axes)):
        raise ValueError(
            f"axes {axes} do not fit shape {x.shape}; expected ascending ones in 0 to {x.ndim - 1}"
        )


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValueError(
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast; "
                    "counting from the last axis, extents must match or be 1"
                )
    return tuple(result)
