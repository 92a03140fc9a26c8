"""The helpers that take and return Python values."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opwire.array_api.catalog import api
from opwire.mindspore import dtype as mstype
from opwire.mindspore import release
from opwire.mindspore.dtype import Type
from opwire.mindspore.functions.building import same_type_shape
from opwire.mindspore.functions.registry import NAMESPACE, OPERATORS
from opwire.mindspore.ops.primitive import define_raw
from opwire.mindspore.tensors import Tensor, unwrapped
from opwire.prims.dtypes import FLOATING
from opwire.transforms.trees import map_leaves

HELPERS: dict[str, Callable[..., Any]] = {"partial": functools.partial}
_PYTHON_TYPES = {bool: mstype.bool_, int: mstype.int64, float: mstype.float32, str: mstype.string}


def _helper(function: Callable[..., Any]) -> Callable[..., Any]:
    HELPERS[function.__name__] = api(NAMESPACE, served=False)(function)
    return function


def _publish(name: str, compute: Callable[..., Any], kinds: tuple[type, ...]) -> None:
    def function(*operands: Any) -> Any:
        for x in operands:
            if not isinstance(x, kinds):
                expected = " or ".join(kind.__name__ for kind in kinds)
                raise TypeError(f"got a {type(x).__name__}; expected a Python {expected}")
        try:
            return compute(*operands)
        except ZeroDivisionError:
            raise ValueError("the divisor is zero; expected any other number") from None

    function.__name__ = function.__qualname__ = name
    _helper(function)


def _rounded(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(x))


def _power(x: float, y: float) -> float:
    if not (isinstance(x, int) and isinstance(y, int)):
        return _rounded(math.pow(x, y))
    if y >= 0:
        return int(x**y)
    difference = "mindspore.ops.scalar_pow truncates a negative power in 1.8 and not in release 2"
    return release.choose(difference, int(x**y), float(x**y))


_FAMILIES: dict[tuple[str, tuple[type, ...]], dict[str, Any]] = {
    ("scalar_", (int, float)): {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
        **{name: getattr(operator, name) for name in ("eq", "ne", "ge", "gt", "le", "lt")},
        "div": operator.truediv,
        "pow": _power,
        "log": lambda x: _rounded(math.log(x)),
        "uadd": operator.pos,
        "usub": operator.neg,
    },
    ("bool_", (int, float)): {
        "and": lambda x, y: bool(x and y),
        "or": lambda x, y: bool(x or y),
        "eq": operator.eq,
        "not": operator.not_,
    },
    ("string_", (str,)): {"concat": operator.add, "eq": operator.eq},
    ("", (object,)): {
        "is_": operator.is_,
        "is_not": operator.is_not,
        "in_dict": lambda key, d: key in d,
        "not_in_dict": lambda key, d: key not in d,
        "isconstant": lambda _: True,
        "shape_mul": math.prod,
        "print_": print,
    },
}
for (_prefix, _kinds), _members in _FAMILIES.items():
    for _name, _compute in _members.items():
        _publish(_prefix + _name, _compute, _kinds)


def _returning_its_first(name: str) -> None:
    """For a function whose result is its argument itself, so that a Parameter stays one."""
    served = OPERATORS[name]
    first = next(iter(inspect.signature(served).parameters))

    @functools.wraps(served)
    def function(*args: Any, **kwargs: Any) -> Any:
        served(*unwrapped(args), **unwrapped(kwargs))
        return args[0] if args else kwargs.get(first, kwargs.get("input"))

    HELPERS[name] = function


_returning_its_first("depend")
_returning_its_first("same_type_shape")


@_helper
def typeof(x: Any, /) -> Type:
    """The type of a tensor, a Python number, a string, or a tuple or list of those."""
    if isinstance(x, Tensor):
        return Type(f"Tensor[{x.dtype}]", mstype.tensor)
    if isinstance(x, tuple | list):
        kind = "List" if isinstance(x, list) else "Tuple"
        return Type(f"{kind}[{','.join(str(typeof(item)) for item in x)}]")
    return _PYTHON_TYPES.get(type(x)) or Type(type(x).__name__.removesuffix("Type"))


@_helper
def issubclass_(sub_type: Type, type_: Type, /) -> bool:
    """Whether `sub_type` is `type_` or belongs to it."""
    if not isinstance(sub_type, Type) or not isinstance(type_, Type):
        raise TypeError(f"got {sub_type!r} and {type_!r}; expected types such as mindspore.int32")
    return sub_type.is_under(type_)


@_helper
def isinstance_(obj: Any, type_: Type, /) -> bool:
    """Whether `typeof(obj)` is `type_` or belongs to it."""
    return bool(issubclass_(typeof(obj), type_))


@_helper
def check_bprop(grads: tuple[Tensor, ...], inputs: tuple[Tensor, ...], /) -> tuple[Tensor, ...]:
    """`grads`, after checking that each has the dtype and shape of its input."""
    if not isinstance(grads, tuple) or not isinstance(inputs, tuple):
        raise TypeError("grads or inputs is not a tuple; expected two tuples of Tensors")
    if len(grads) != len(inputs):
        raise ValueError(f"got {len(grads)} gradients; expected {len(inputs)}")
    for pair in zip(inputs, grads, strict=True):
        if all(isinstance(x, Tensor) for x in pair):
            same_type_shape(*unwrapped(pair))
    return grads


@_helper
def core(fn: Any = None, **flags: Any) -> Any:
    """A decorator, bare or with flags, that only marks the function."""
    if fn is None:
        return functools.partial(core, **flags)
    fn._mindspore_flags = {"core": True, **flags}
    return fn


def _mixed_precision_cast(dst_type: Type, value: Any) -> Any:
    """`value` with its floating-point tensors in `dst_type`."""

    def leaf(x: Any) -> Any:
        floats = isinstance(x, Tensor) and x.dtype.element in FLOATING
        return x.astype(dst_type) if floats and x.dtype != dst_type else x

    return map_leaves(leaf, value, Tensor)


LATER_HELPERS: dict[str, Callable[..., Any]] = {
    "add_flags": core,
    "identity": lambda x: x,
    "is_tensor": lambda obj: isinstance(obj, Tensor),
    "make_range": lambda *bounds: tuple(range(*bounds)),
    "make_tuple": lambda *items: items,
    "mixed_precision_cast": _mixed_precision_cast,
    "tuple_len": len,
}
define_raw("Depend", HELPERS["depend"])
define_raw("Partial", functools.partial)
define_raw("Print", print)
define_raw("SameTypeShape", HELPERS["same_type_shape"])
