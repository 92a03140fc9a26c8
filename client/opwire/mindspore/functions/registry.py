"""The `@operator` decorator. It checks arguments against their annotations and serves the name."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from opwire.array_api.arguments import integer
from opwire.array_api.catalog import api
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import require_dtype
from opwire.prims.dtypes import DType

NAMESPACE = "mindspore.ops"
Function = TypeVar("Function", bound=Callable[..., Any])

Bools: TypeAlias = Annotated[Tensor, dtypes.BOOLEAN]
Integers: TypeAlias = Annotated[Tensor, dtypes.INTEGRAL]
Floats: TypeAlias = Annotated[Tensor, dtypes.FLOATING]
Inexact: TypeAlias = Annotated[Tensor, dtypes.INEXACT]
Reals: TypeAlias = Annotated[Tensor, dtypes.REAL]
Numbers: TypeAlias = Annotated[Tensor, dtypes.NUMERIC]
Operand: TypeAlias = Tensor | float
Tensors: TypeAlias = list[Tensor] | tuple[Tensor, ...]
Ints: TypeAlias = int | list[int] | tuple[int, ...]

# Every function by name, on opwire's tensors and dtypes.
OPERATORS: dict[str, Callable[..., Any]] = {}
# What later releases add or extend. Only Python programs call these.
LATER: dict[str, Callable[..., Any]] = {}
# For each further name, the function that it stands for.
ALIASES: dict[str, str] = {}

# The keywords of either release, each with the parameters (by name or position) that it may mean.
_LATER_KEYWORDS: dict[str, tuple[str | int, ...]] = {
    "input": (0,), "tensors": (0,), "other": (1,), "exponent": (1,), "vec2": (1,),
    "condition": ("cond",), "keepdims": ("keep_dims", "keepdim"), "mat2": (1,), "tensor": (0,),
    "keepdim": ("keep_dims", "keepdims"), "keep_dims": ("keepdim", "keepdims"), "input_x": (0,),
    "dim": ("axis",), "axis": ("dim",), "dtype": ("type", "t"), "shape": ("input_shape", "size"),
    "size": ("shape",), "padding": ("paddings",), "x": ("input",), "diagonal": ("k",),
    "a": (0,), "reps": ("repetitions",), "xmin": ("min",), "xmax": ("max",),
    "y": ("other",), "cond": ("condition",), "limit": ("end",), "delta": ("step",),
    "clip_value_min": ("min",), "clip_value_max": ("max",),
    "dims": ("multiples", "input_perm", "axis"),
    "target": ("labels", "label"), "stride": ("strides",),
    "mode": ("interpolation_mode",), "num_samples": ("num_sample",), "steps": ("num",),
    "end": ("stop", "limit"), "step": ("delta",), "return_inverse": ("return_idx",),
    "min": ("clip_value_min",), "max": ("clip_value_max",),
}  # fmt: skip
# A caller who spells these the later way expects a different result, so must get an error.
_CHANGED_MEANING = frozenset({"max", "min", "norm", "split", "dropout2d", "dropout3d", "select"})


def require_tensor(name: str, value: Any, allowed: frozenset[DType] = dtypes.ALL) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Tensor")
    if value.layout.dtype not in allowed:
        require_dtype(name, value.layout.spec, allowed)


def require_ndim(name: str, x: Tensor, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ValueError(
            f"{name} has shape {x.shape}; expected {' or '.join(map(str, ranks))} axes"
        )


def _require_tensors(name: str, values: Any) -> None:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} is a {type(values).__name__}; expected a tuple or list of Tensors")
    if not values:
        raise ValueError(f"{name} is empty; expected at least one Tensor")
    for value in values:
        require_tensor(f"an item of {name}", value)
        if value.dtype is not values[0].dtype:
            raise TypeError(f"{name} holds {values[0].dtype} and {value.dtype}; expected one dtype")


def _require_type(name: str, value: Any) -> None:
    if not isinstance(value, np.dtype):
        raise TypeError(f"{name} is {value!r}; expected a dtype such as mindspore.float32")


def _require_number(name: str, value: Any) -> None:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a Python number")


_CHECKS: dict[Any, Callable[[str, Any], object]] = {
    Tensor: require_tensor,
    Tensors: _require_tensors,
    DType: _require_type,
    float: _require_number,
    int: integer,
}


def _check_for(annotation: Any) -> Callable[[str, Any], object] | None:
    if get_origin(annotation) is Annotated:
        allowed = get_args(annotation)[1]
        return lambda name, value: require_tensor(name, value, allowed)
    options = get_args(annotation)
    if len(options) == 2 and options[1] is type(None) and (check := _check_for(options[0])):
        return lambda name, value: value is None or check(name, value)
    return _CHECKS.get(annotation)


def _later_keywords(names: list[str]) -> dict[str, str]:
    known: dict[str | int, str] = {key: x for n, x in enumerate(names) for key in (n, x)}
    return {
        keyword: known[meaning]
        for keyword, meanings in _LATER_KEYWORDS.items()
        for meaning in meanings
        if keyword not in names and meaning in known
    }


def checking(name: str, function: Callable[..., Any], respell: bool = True) -> Callable[..., Any]:
    """`function` with its annotated arguments checked, and taking other spellings of keywords."""
    parameters = inspect.signature(function).parameters
    checks = [
        (math.inf if parameter.kind is parameter.KEYWORD_ONLY else position, parameter.name, check)
        for position, parameter in enumerate(parameters.values())
        if (check := _check_for(parameter.annotation))
    ]
    respelled = _later_keywords(list(parameters)) if respell else {}
    unnamed = [key for key, x in parameters.items() if x.kind is x.POSITIONAL_ONLY]

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if given := kwargs:
            kwargs = {respelled.get(keyword, keyword): value for keyword, value in given.items()}
            if len(kwargs) < len(given):
                raise TypeError(f"got the keywords {list(given)}; expected one spelling of each")
            while len(args) < len(unnamed) and unnamed[len(args)] in kwargs:
                args = (*args, kwargs.pop(unnamed[len(args)]))
        for position, keyword, check in checks:
            if position < len(args):
                check(keyword, args[int(position)])
            elif keyword in kwargs:
                check(keyword, kwargs[keyword])
        return function(*args, **kwargs)

    checked.__name__ = checked.__qualname__ = name
    return checked


def publish(name: str, function: Callable[..., Any], summary: str | None = None) -> None:
    checked = checking(name, function, name not in _CHANGED_MEANING)
    checked.__doc__ = summary or function.__doc__
    OPERATORS[name] = api(NAMESPACE)(checked)


def unserved(
    name: str, function: Callable[..., Any], namespace: str = NAMESPACE
) -> Callable[..., Any]:
    return api(namespace, served=False)(checking(name, function))


def add_later(**functions: Callable[..., Any]) -> None:
    LATER.update({name: unserved(name, function) for name, function in functions.items()})


def later(*aliases: str) -> Callable[[Function], Function]:
    """As `operator`, for a function of a later release."""

    def register(function: Function) -> Function:
        add_later(**dict.fromkeys((function.__name__.removesuffix("_"), *aliases), function))
        return function

    return register


def alias(name: str, *others: str) -> None:
    for other in others:
        ALIASES[other] = name
        publish(other, inspect.unwrap(OPERATORS[name]), f"The same as `{name}`.")


def operator(*aliases: str) -> Callable[[Function], Function]:
    """Publish a function, less any trailing underscore. Other modules still call it unchecked."""

    def register(function: Function) -> Function:
        name = function.__name__.removesuffix("_")
        publish(name, function)
        alias(name, *aliases)
        return function

    return register
