"""`torch.ops.npu` and `torch.ops.atb`: schemas that follow from the operators' annotations."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from string import ascii_lowercase
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import torch

from opwire.array_api.tensor import Tensor, TensorLike
from opwire.torch_npu.signatures import OPERATORS, TRAITS, Traits

# What is annotated `Any` is a dtype, which reaches a kernel as its number.
_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    Sequence[int]: "SymInt[]",
    tuple[int, int]: "int[2]",
    Sequence[bool]: "bool[]",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    Any: "int",
}
_OVERLOADS = {"Tensor": "Tensor", "SymInt[]": "List", "int": "int"}
# No one schema describes these, so their namespace holds the functions themselves.
_WITHOUT_SCHEMAS = ("empty_with_format", "npu_multi_head_latent_attention")

_libraries: list[Any] = []


def register() -> None:
    libraries = {x: torch.library.Library(x, "FRAGMENT") for x in ("npu", "atb")}  # type: ignore[no-untyped-call]
    _libraries.extend(libraries.values())
    for name, function in OPERATORS.items():
        namespace = namespace_of(name)
        if name in _WITHOUT_SCHEMAS:
            setattr(getattr(torch.ops, namespace), name, function)
            continue
        for overload, schema in _schemas(function, TRAITS[name]):
            library: Any = libraries[namespace]
            library.define(f"{name}{overload}{schema}")
            # The functions deal with autograd and with fake tensors themselves.
            for key in ("Autograd", "CompositeExplicitAutograd"):
                library.impl(f"{name}{overload}", function, key)


def traced(name: str, args: Any, kwargs: dict[str, Any], wants_derivative: bool) -> Any:
    """Make the call one node of the graph that `torch.export` or AOTAutograd is tracing."""
    traits, operator = TRAITS[name], getattr(getattr(torch.ops, namespace_of(name)), name)
    gives_argument = traits.writes and inspect.signature(OPERATORS[name]).return_annotation
    has_out = traits.out and not kwargs.keys().isdisjoint(("out", *traits.out))
    if wants_derivative or gives_argument or has_out or name in _WITHOUT_SCHEMAS:
        raise NotImplementedError(
            f"torch_npu.{name}: this tracer cannot follow its derivative, or a result that it "
            "writes in place; use torch.compile's default backend"
        )
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def namespace_of(name: str) -> str:
    return "atb" if ".atb." in OPERATORS[name].__module__ else "npu"


def _choices(parameter: inspect.Parameter) -> list[str]:
    """The types that it takes, which each need an overload."""
    annotation = parameter.annotation
    if annotation == TensorLike or parameter.name == "generator":
        return ["Tensor" if annotation == TensorLike else "Generator"]
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return (
        ["Scalar"]
        if float in members and Tensor in members
        else [_TYPES[x] for x in members if x is not NoneType]
    )


def _literal(value: Any) -> str:
    return (
        f'"{value}"'
        if isinstance(value, str)
        else repr(list(value) if isinstance(value, tuple) else value)
    )


def _arguments(
    parameters: Sequence[inspect.Parameter], traits: Traits, choice: int, added: Sequence[str] = ()
) -> str:
    aliases = iter(ascii_lowercase)
    positional: list[str] = []
    keywords: list[str] = []
    for x in parameters:
        kind = _choices(x)[choice]
        if x.name in traits.writes:
            kind = kind.replace("Tensor", f"Tensor({next(aliases)}!)")
        if x.default is None or x.name in traits.nullable or NoneType in get_args(x.annotation):
            kind += "?"
        default = "" if x.default is x.empty else f"={_literal(x.default)}"
        (keywords if x.kind is x.KEYWORD_ONLY else positional).append(f"{kind} {x.name}{default}")
    keywords += [x.replace("!", f"{next(aliases)}!") if "!" in x else x for x in added]
    return ", ".join([*positional, *(["*", *keywords] if keywords else [])])


def _results(annotation: Any) -> list[str]:
    if annotation is None:
        return []
    members = get_args(annotation) if get_origin(annotation) is tuple else [annotation]
    return [(_TYPES | {list[Tensor]: "Tensor[]", Tensor | None: "Tensor"})[x] for x in members]


def _schemas(function: Callable[..., Any], traits: Traits) -> Iterator[tuple[str, str]]:
    """Each overload's suffix and schema."""
    signature = inspect.signature(function)
    parameters, results = list(signature.parameters.values()), _results(signature.return_annotation)
    returned = f"-> ({', '.join(results)})"
    yield "", f"({_arguments(parameters, traits, 0)}) {returned}"
    if others := [kinds[-1] for kinds in map(_choices, parameters) if len(kinds) > 1]:
        yield f".{_OVERLOADS[others[0]]}", f"({_arguments(parameters, traits, -1)}) {returned}"
    if traits.out:
        added = [
            *["Tensor? workspace=None"][: traits.workspace],
            *(f"Tensor(!) {x}" for x in traits.out),
        ]
        yield ".out", f"({_arguments(parameters, traits, 0, added)}) {returned}"
    elif "out" in signature.parameters:
        yield ".out", f"({_arguments(parameters, traits, 0)}) {returned}"
