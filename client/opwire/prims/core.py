"""The `Primitive`, and the checks that shape rules share."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, TypeAlias

import msgspec

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec

Attrs: TypeAlias = Mapping[str, Any]
ShapeRule: TypeAlias = Callable[..., Spec | tuple[Spec, ...]]

PRIMITIVES: dict[str, "Primitive"] = {}


class Kind(Enum):
    """Which input elements an output element depends on. Batching and threading go by this."""

    # Those at its own position, after broadcasting.
    ELEMENTWISE = auto()
    # Those of the one input along `axis` or `axes`, which stay in the result with extent 1.
    REDUCTION = auto()
    # Those of the one input along `axis`, as in a running total or a sort.
    ALONG_AXIS = auto()
    # A matrix product or a convolution.
    PRODUCT = auto()
    OTHER = auto()


@dataclass(eq=False)
class Primitive:
    """An operator that the server runs: a name, a shape rule, and traits whose defaults are safe.

    The rule takes each input's spec by position and each attribute by keyword, and returns the
    outputs' specs. The server trusts nothing else, so it must refuse whatever a kernel cannot
    take. Attributes are checked against the rule's annotations first.
    """

    name: str
    rule: ShapeRule
    _: KW_ONLY
    kind: Kind = Kind.OTHER
    # `work(*input_layouts, out=layout or layouts, **attrs)` gives the multiply-adds that a call
    # takes besides moving its operands. Only elementwise primitives and reductions may omit it.
    work: Callable[..., int] | None = None
    # For each output, the inputs whose memory it may be. Every kernel of the primitive must allow
    # that, and must raise before its first write if it raises at all.
    in_place: Sequence[Collection[int]] = ()
    # Whether it writes to the first half of its inputs. Exactly those that do have no outputs,
    # which is how a write is recognised in an encoded instruction.
    writes: bool = False
    # Whether the engine may fuse it with the calls around it, or skip it if its result is unused.
    # No value may make it fail.
    fuses: bool = False
    # How `compile` may lay out its images: row-major only, inputs and result all the "same" way,
    # or the first input in "any" way.
    memory_format: Literal["row-major", "same", "any"] = "row-major"
    # For those that only move or convert elements.
    takes_float8: bool = False

    def __post_init__(self) -> None:
        if self.name in PRIMITIVES:
            raise ValueError(f"primitive {self.name} is defined twice")
        if self.work is None and self.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            raise TypeError(
                f"primitive {self.name} does not declare its work; pass work=one_pass if its time "
                "is proportional to the size of its operands, or else an estimate"
            )
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def infer(self, inputs: Sequence[Spec], attrs: Attrs) -> tuple[Spec, ...]:
        if not self.takes_float8:
            dtypes.refuse_float8(*[x.dtype for x in inputs])
        result = self.rule(*inputs, **attrs)
        outputs = (result,) if isinstance(result, Spec) else result
        if not self.takes_float8:
            dtypes.refuse_float8(*[x.dtype for x in outputs])
        assert self.writes != bool(outputs)
        return outputs

    @cached_property
    def attrs_type(self) -> type[msgspec.Struct]:
        fields = [
            (parameter.name, parameter.annotation)
            for parameter in inspect.signature(self.rule, eval_str=True).parameters.values()
            if parameter.kind is parameter.KEYWORD_ONLY
        ]
        return msgspec.defstruct(self.name, fields, forbid_unknown_fields=True)


def primitive(**traits: Any) -> Callable[[ShapeRule], Primitive]:
    """Define the primitive that has the decorated shape rule and its name."""
    return lambda rule: Primitive(rule.__name__, rule, **traits)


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
