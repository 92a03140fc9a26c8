"""The table of operators. The C headers, the C functions and the Python calls all come from it.

An entry is a function of tensors, under the vendor's name and with the vendor's parameters.
Their annotations give the C types. It returns what goes into each output, in order.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

from opwire.aclnn.descriptors import Number
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(Enum):
    """A parameter's type in C."""

    TENSOR = "const aclTensor *"
    TENSORS = "const aclTensorList *"
    SCALAR = "const aclScalar *"
    INTS = "const aclIntArray *"
    TEXT = "const char *"
    DTYPE = "aclDataType "
    DOUBLE = "double "
    BOOL = "bool "
    INT8 = "int8_t "
    INT = "int "
    INT64 = "int64_t "

    @property
    def is_pointer(self) -> bool:
        return self.value.endswith("*")


class Role(Enum):
    """What sets a tensor parameter apart from an input that has one of the operator's dtypes."""

    OUTPUT = auto()
    # An output that is read too.
    UPDATED = auto()
    # It has dtypes of its own, which the operator checks.
    OWN_DTYPE = auto()
    # In format NHWC or NDHWC, the operator sees it with the channels second.
    IMAGE = auto()
    # It may hold 4-bit integers, and the operator sees it as `Packed`.
    PACKED = auto()
    # From now on it may be described as FRACTAL_NZ.
    PREPARED = auto()


class Cast(Enum):
    """Which dtypes the first output may have."""

    # That of the first input.
    NONE = auto()
    # Any of the result's kind or a wider kind, in the order bool, integer, real, complex.
    SAFE = auto()
    ANY = auto()


class Packed(NamedTuple):
    """Integers. With an `axis`, each byte of `stored` holds two that are neighbours along it."""

    stored: Tensor
    axis: int | None


Out: TypeAlias = Annotated[Tensor, Role.OUTPUT]
InOut: TypeAlias = Annotated[Tensor, Role.OUTPUT, Role.UPDATED]
Other: TypeAlias = Annotated[Tensor, Role.OWN_DTYPE]
Image: TypeAlias = Annotated[Tensor, Role.IMAGE]
OutImage: TypeAlias = Annotated[Tensor, Role.OUTPUT, Role.IMAGE]
Weight: TypeAlias = Annotated[Packed, Role.OWN_DTYPE, Role.PACKED]
Int8: TypeAlias = Annotated[int, Kind.INT8]

_KINDS: dict[Any, Kind] = {
    Tensor: Kind.TENSOR,
    Packed: Kind.TENSOR,
    list[Tensor]: Kind.TENSORS,
    Number: Kind.SCALAR,
    Shape: Kind.INTS,
    str: Kind.TEXT,
    DType: Kind.DTYPE,
    float: Kind.DOUBLE,
    bool: Kind.BOOL,
    int: Kind.INT64,
}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    roles: frozenset[Role]
    is_optional: bool


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    # The file in aclnnop/ that declares it, without "aclnn_" and ".h".
    header: str
    summary: str
    parameters: tuple[Parameter, ...]
    compute: Callable[..., Any]
    takes: frozenset[DType]
    cast: Cast


OPERATORS: dict[str, Operator] = {}


def _parameter(name: str, annotation: Any) -> Parameter:
    if is_optional := NoneType in get_args(annotation):
        annotation = get_args(annotation)[0]
    base, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    kind = next((mark for mark in marks if isinstance(mark, Kind)), _KINDS[base])
    roles = frozenset(mark for mark in marks if isinstance(mark, Role))
    return Parameter(name, kind, roles, is_optional)


def _in_place(entry: Operator) -> Operator:
    """The form that writes into its first parameter, and so lacks the output."""
    _, *rest = entry.parameters
    place = next(n for n, x in enumerate(rest) if Role.OUTPUT in x.roles)
    del rest[place]
    return replace(
        entry,
        name=entry.name.replace("aclnn", "aclnnInplace"),
        summary=f"{entry.name}, written into selfRef.",
        parameters=(_parameter("selfRef", InOut), *rest),
        compute=lambda x, *others: entry.compute(x, *others[:place], x, *others[place:]),
    )


def operator(
    header: str,
    takes: frozenset[DType] = dtypes.ALL,
    cast: Cast = Cast.NONE,
    *,
    name: str | None = None,
    summary: str | None = None,
    in_place: bool = False,
) -> Callable[[Function], Function]:
    """Enter the decorated function, and with `in_place` its aclnnInplace form too.

    `takes` has the dtypes of its inputs. Nulls, dtypes, ranks over 8 and the outputs' shapes are
    checked for it.
    """

    def enter(function: Function) -> Function:
        declared = inspect.signature(function).parameters.values()
        parameters = tuple(_parameter(x.name, x.annotation) for x in declared)
        text = summary or inspect.getdoc(function) or ""
        full_name = f"aclnn{name or function.__name__}"
        entry = Operator(full_name, header, text, parameters, function, takes, cast)
        for form in (entry, _in_place(entry)) if in_place else (entry,):
            OPERATORS[form.name] = form
        return function

    return enter
