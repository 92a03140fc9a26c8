"""MindSpore's types, usually imported as `mstype`."""

from dataclasses import dataclass, field
from typing import Any

from opwire.mindspore.paths import missing
from opwire.prims import dtypes
from opwire.prims.dtypes import DType


@dataclass(frozen=True)
class Type:
    """An element type, a class of them, or the type of some other value."""

    name: str
    parent: "Type | None" = field(default=None, compare=False)
    element: DType | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"mindspore.{self.name.lower()}{'_' * (self.name == 'Bool')}"

    def is_under(self, other: "Type") -> bool:
        return self == other or (self.parent is not None and self.parent.is_under(other))


number = Type("Number")
int_, uint, float_ = (Type(name, number) for name in ("Int", "UInt", "Float"))
tensor, string = Type("Tensor"), Type("String")

BY_ELEMENT: dict[DType, Type] = {}


def _concrete(parent: Type, *names: str) -> list[Type]:
    elements = [dtypes.BY_NAME[name.lower()] for name in names]
    BY_ELEMENT.update((e, Type(name, parent, e)) for name, e in zip(names, elements, strict=True))
    return [BY_ELEMENT[element] for element in elements]


bool_, complex64, complex128 = _concrete(number, "Bool", "Complex64", "Complex128")
int8, int16, int32, int64 = _concrete(int_, "Int8", "Int16", "Int32", "Int64")
uint8, uint16, uint32, uint64 = _concrete(uint, "UInt8", "UInt16", "UInt32", "UInt64")
float16, bfloat16, float32, float64 = _concrete(float_, "Float16", "BFloat16", "Float32", "Float64")
byte, short, intc, intp = int8, int16, int32, int64
ubyte, ushort, uintc, uintp = uint8, uint16, uint32, uint64
half, single, double = float16, float32, float64

tensor_type, long, cfloat, cdouble = tensor, int64, complex64, complex128
int_type, uint_type = (int8, int16, int32, int64), (uint8, uint16, uint32, uint64)
float_type = (float16, float32, float64, bfloat16)
number_type = (*int_type, *uint_type, *float_type, complex64, complex128)
# Looked up on demand, since as globals they would hide Python's own.
_LIKE_BUILTINS = {"bool": bool_, "int": int32, "float": float32}


def __getattr__(name: str) -> Type:
    if name not in _LIKE_BUILTINS:
        raise missing("dtype", name)
    return _LIKE_BUILTINS[name]


def element_of(type_: Any) -> DType:
    if not isinstance(type_, Type) or type_.element is None:
        raise TypeError(f"dtype is {type_!r}; expected one such as mindspore.float32")
    return type_.element


def dtype_to_nptype(type_: Type) -> Any:
    """The NumPy scalar type with the same elements."""
    return element_of(type_).type


def dtype_to_pytype(type_: Type) -> type:
    """The Python type of one element."""
    return type(element_of(type_).type(0).item())


def pytype_to_dtype(obj: Any) -> Type:
    """The type that a Python or NumPy type stands for."""
    return obj if isinstance(obj, Type) else BY_ELEMENT[dtypes.as_dtype(obj)]


__all__ = [
    "bfloat16",
    "bool_",
    "byte",
    "complex64",
    "complex128",
    "double",
    "dtype_to_nptype",
    "dtype_to_pytype",
    "float16",
    "float32",
    "float64",
    "float_",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_",
    "intc",
    "intp",
    "long",
    "number",
    "number_type",
    "pytype_to_dtype",
    "short",
    "single",
    "string",
    "tensor_type",
    "ubyte",
    "uint",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uintc",
    "uintp",
    "ushort",
]  # fmt: skip
