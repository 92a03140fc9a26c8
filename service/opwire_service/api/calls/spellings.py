"""How a call by name spells its arguments and results. The OpenAPI document is made from these."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from opwire.prims import dtypes
from opwire.wire.messages import MAX_TENSORS, Message, Operand, TensorLayout

Encoding: TypeAlias = Literal["data", "nested", "base64"]

_SLICE = re.compile(r"\s*([+-]?\d+)?\s*:\s*([+-]?\d+)?\s*(?::\s*([+-]?\d+)?\s*)?")
_WHOLE = re.compile(r"\s*[+-]?\d+\s*")
_WORDS = {"...": ..., "none": None, "null": None, "newaxis": None}


def _ref(name: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{name}"}


def _list_of(name: str) -> dict[str, Any]:
    return {"type": "array", "items": _ref(name)}


def _about(description: str, **schema: Any) -> Meta:
    return Meta(description=description, extra_json_schema=schema)


_NON_FINITE = {"enum": ["nan", "inf", "-inf"]}
_NUMBER = {"anyOf": [{"type": "number"}, _NON_FINITE]}
_SCALAR = {"type": ["number", "string", "boolean", "null"]}

DTypeName: TypeAlias = Annotated[str, Meta(extra_json_schema=_ref("DType"))]
Index: TypeAlias = Annotated[
    Any,
    _about(
        'Take a part, as between NumPy\'s brackets: "0, 1:3, ::-1". '
        "In a list, each entry is such a part, null, a list of positions or a tensor.",
        type=["string", "integer", "array"],
    ),
]


class InlineTensor(Message):
    """A tensor whose elements are in the document. It has either `data` or `base64`."""

    dtype: Annotated[DTypeName, _about("The type of its elements.")]
    shape: Annotated[
        tuple[int, ...] | None, _about("Left out, it is how `data` nests. Bytes need it.")
    ] = None
    data: Annotated[
        Any,
        _about(
            "Nested lists, or one flat list in row-major order. In msgpack, also the raw bytes.",
            **_ref("Elements"),
        ),
    ] = None
    base64: Annotated[
        Any,
        _about("The row-major, little-endian bytes.", type="string", contentEncoding="base64"),
    ] = None
    index: Index = None


class HeldTensor(Message):
    """A tensor in the call's context, as `keep` returns it."""

    handle: Annotated[int, _about("Its number in the context.")]
    dtype: Annotated[DTypeName | None, _about("Left out, as the tensor was made.")] = None
    shape: Annotated[tuple[int, ...] | None, _about("Left out, as the tensor was made.")] = None
    strides: Annotated[tuple[int, ...] | None, _about("In elements; row-major if left out.")] = None
    offset: Annotated[int, _about("Where the first element is, in elements.")] = 0
    index: Index = None


class PublishedTensor(Message):
    """One of the tensors that are published under a name. It needs no context."""

    published: Annotated[str, _about("The name.")]
    key: Annotated[str, _about("The tensor's key under that name.")]
    index: Index = None


class FunctionCall(Message):
    """The arguments of a function, and where its results go."""

    args: Annotated[Any, _about("The positional arguments.", **_list_of("Value"))] = ()
    kwargs: Annotated[
        dict[str, Annotated[Any, Meta(extra_json_schema=_ref("Value"))]],
        _about("The keyword arguments."),
    ] = {}  # noqa: RUF012  (msgspec copies it)
    context: Annotated[str | None, _about("The id of the context that handles belong to.")] = None
    keep: Annotated[bool, _about("Leave tensor results in the context, as handles.")] = False
    encoding: Annotated[
        Encoding,
        _about('How tensors come back: "data" is a flat list, "nested" lists, "base64" bytes.'),
    ] = "data"


class Outputs(Struct):
    """A function's results, in order."""

    outputs: Annotated[list[Any], Meta(extra_json_schema=_list_of("Value"))]


class ToPublish(Message):
    """A kept tensor, spelled as in a call; or `layout` and `source`, as in a batch's read."""

    handle: int | None = None
    dtype: DTypeName | None = None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    offset: int = 0
    index: str | int | list[str | int | None] | None = None
    layout: TensorLayout | None = None
    source: Operand | None = None


class Publication(Message):
    """Store tensors under a name, in place of any that had it."""

    name: str
    tensors: Annotated[dict[str, ToPublish], Meta(max_length=MAX_TENSORS)]


TENSOR_KINDS = (InlineTensor, HeldTensor, PublishedTensor)


def _object(description: str, **fields: Any) -> dict[str, Any]:
    shape = {"properties": fields, "required": list(fields), "additionalProperties": False}
    return {"description": description, "type": "object", **shape}


# What the types above refer to, and cannot say themselves.
SCHEMAS: dict[str, Any] = {
    "DType": {"enum": list(dtypes.BY_NAME)},
    "Elements": {
        "description": 'A number, a boolean, "nan", "inf", "-inf", an integer as a string, or a '
        "list of such. A complex element is [real, imag].",
        "anyOf": [{"type": ["number", "boolean", "string"]}, _list_of("Elements")],
    },
    "Tensor": {"anyOf": [_ref(kind.__name__) for kind in TENSOR_KINDS]},
    "Value": {
        "description": "An argument or a result.",
        "anyOf": [
            _ref("Tensor"),
            _SCALAR,
            _list_of("Value"),
            _object("A dtype. As an argument, its name will do.", dtype=_ref("DType")),
            _object("A float, even if it is whole.", float=_NUMBER),
            _object("A complex number.", real=_NUMBER, imag=_NUMBER),
        ],
    },
}


def key_of(index: Any, argument: Callable[[Any], Any]) -> tuple[Any, ...]:
    """What goes between Python's brackets. `argument` reads the parts that are not text."""
    if isinstance(index, str):
        index = index.rstrip().removesuffix(",").split(",")
    parts = [index] if isinstance(index, int | float | dict) else index
    return tuple(_part(x) if isinstance(x, str) else argument(x) for x in parts)


def _part(text: str) -> Any:
    if bounds := _SLICE.fullmatch(text):
        return slice(*(None if bound is None else int(bound) for bound in bounds.groups()))
    if _WHOLE.fullmatch(text):
        return int(text)
    if (word := text.strip().lower()) in _WORDS:
        return _WORDS[word]
    raise ValueError(
        f'`index` has the part {text[:40]!r}; expected parts such as "0, 1:3, ::-1, ..., None", '
        'with no brackets. To pick several positions, give a list: [[0, 2], "1:3"]'
    )
