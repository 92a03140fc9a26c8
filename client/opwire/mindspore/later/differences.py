"""Where release 2 differs from 1.8: the one table, found by comparing the two.

Each row has the function of each release, and a reader that tells from a call's arguments which of
them is meant. A call that only one release takes goes to that one, if its meaning is plain.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import wraps
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import nn, prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor, spread
from opwire.mindspore import release
from opwire.mindspore.functions.promotion import promoted
from opwire.mindspore.functions.registry import LATER, OPERATORS, unserved
from opwire.mindspore.later import arithmetic, arrays, layers
from opwire.mindspore.later.arithmetic import extreme, extreme_value, widened_integers
from opwire.prims.dtypes import INEXACT, int32, int64

Function = Callable[..., Any]


class Reading(Enum):
    OLD = auto()
    NEW = auto()
    # The values are the same, or one release refuses the call: do as the release in force does.
    EITHER = auto()
    # Both take the call, and give different values.
    CONFLICT = auto()


OLD, NEW, EITHER, CONFLICT = Reading
Reader = Callable[[tuple[Any, ...], dict[str, Any]], Reading]


def by_release(
    old: Function, new: Function, read: Reader | None = None, note: str = ""
) -> Function:
    @wraps(old)
    def call(*args: Any, **kwargs: Any) -> Any:
        reading = EITHER if read is None else read(args, kwargs)
        if reading is CONFLICT:
            return release.choose(note, old, new)(*args, **kwargs)
        is_old = release.is_old() if reading is EITHER else reading is OLD
        return (old if is_old else new)(*args, **kwargs)

    vars(call)["releases"] = old, new
    return call


def _conflict_if(differs: Any) -> Reading:
    return CONFLICT if differs else EITHER


def _has(kwargs: dict[str, Any], names: str) -> bool:
    return bool(kwargs) and not kwargs.keys().isdisjoint(names.split())


def _is_inexact(x: Any) -> bool:
    return x.dtype in INEXACT if isinstance(x, Tensor) else not isinstance(x, int | np.integer)


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)


def _rank(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return getattr(_first(args, kwargs), "ndim", 0)


def _is_axis(value: Any, rank: int) -> bool:
    return isinstance(value, int | np.integer) and bool(-rank <= value < rank)


def _read_max(args: Any, kwargs: Any) -> Reading:
    later = _has(kwargs, "input keepdims initial where")
    return _conflict_if(not later and (args[1] if args[1:] else kwargs.get("axis", 0)) is not None)


def _read_div(args: Any, kwargs: Any) -> Reading:
    if "rounding_mode" in kwargs:
        return NEW
    return _conflict_if(not any(map(_is_inexact, (*args, *kwargs.values()))))


def _read_norm(args: Any, kwargs: Any) -> Reading:
    if _has(kwargs, "axis p keep_dims epsilon input_x"):
        return OLD
    if kwargs or len(args) < 2 or args[1] is None or isinstance(args[1], str | float):
        return NEW
    if isinstance(args[1], list | tuple):
        return OLD
    if args[2:] and not isinstance(args[2], int):
        return NEW
    return _conflict_if(_is_axis(args[1], _rank(args, kwargs)))


def _read_split(args: Any, kwargs: Any) -> Reading:
    if _has(kwargs, "split_size_or_sections split_size dim tensor"):
        return NEW
    if len(args) < 2 or "output_num" in kwargs:
        return OLD
    x, first, *second = args
    if kwargs or not _is_axis(first, _rank(args, kwargs)):
        return NEW
    parts = second[0] if second else 1
    if first < 1:
        return OLD
    if parts < 1 or x.shape[first] % parts:
        return EITHER
    return CONFLICT if not second or _is_axis(parts, x.ndim) else OLD


def _bounds(args: Any, kwargs: Any) -> tuple[Any, Any]:
    given = dict(zip(("min", "max"), args[1:], strict=False))
    given |= {key[-3:]: value for key, value in kwargs.items()}
    return given.get("min"), given.get("max")


def _read_clip(args: Any, kwargs: Any, keeps_dtype: bool = False) -> Reading:
    if args and isinstance(args[0], list | tuple):
        return NEW
    x = _first(args, kwargs)
    low, high = _bounds(args, kwargs)
    if isinstance(low, int | float) and isinstance(high, int | float) and low > high:
        return CONFLICT
    floats = any(_is_inexact(bound) for bound in (low, high) if bound is not None)
    return _conflict_if(keeps_dtype and floats and not _is_inexact(x))


def _read_interpolate(args: Any, kwargs: Any) -> Reading:
    if _has(kwargs, "sizes scales roi coordinate_transformation_mode"):
        return OLD
    if len(args) > 2 and args[1] is None:
        # The third argument: 1.8 has a scale for every axis, and release 2 one for each spatial.
        return OLD if args[2] is None or np.size(args[2]) == args[0].ndim else NEW
    return NEW if args[1:] or "recompute_scale_factor" in kwargs else OLD


def _read_avg_pool(args: Any, kwargs: Any) -> Reading:
    later = "divisor_override" in kwargs or (len(args) > 4 and not isinstance(args[4], str))
    return NEW if later else OLD


def _read_flatten(args: Any, kwargs: Any) -> Reading:
    if args[1:] or "order" in kwargs:
        return NEW
    return _conflict_if(_rank(args, kwargs) < 2 and "start_dim" not in kwargs)


def _on_floats(name: str) -> Function:
    return lambda input: OPERATORS[name](arithmetic.inexact(input))


def _on_truths(name: str) -> Function:
    def truth(x: Any) -> Any:
        return cast(x, xp.bool) if isinstance(x, Tensor) else bool(x)

    if name == "logical_not":
        return lambda input: OPERATORS[name](truth(input))
    return lambda input, other: OPERATORS[name](truth(input), truth(other))


def _range(start: Any, end: Any, step: Any, maxlen: int = 1000000) -> Tensor:
    return widened_integers(OPERATORS["range"](start, end, step), None)


def _split(tensor: Tensor, split_size_or_sections: Any = None, axis: int = 0, **size: Any) -> Any:
    sizes = size.pop("split_size", split_size_or_sections)
    return arrays.split_by_size(tensor, sizes, axis, **size)


def _sharing_ties(nearer: Function) -> Function:
    return lambda x, y: nearer(*promoted(x, y))


_ORDER = "gives (index, value) in 1.8 and (value, index) in release 2"
_CROSSED = "differs in 1.8 and release 2 for crossed bounds, and for float bounds on integers"
_MASK = "gives (output, mask) in 1.8 and only the output in release 2"


def _read_dropout(args: Any, kwargs: Any) -> Reading:
    return _conflict_if(len(args) < 3 and not _has(kwargs, "training input"))


# name: (release 2's function, the reader, what to tell the user of a conflict)
_OPS: dict[str, tuple[Any, ...]] = {
    "max": (extreme(True), _read_max, _ORDER),
    "min": (extreme(False), _read_max, _ORDER),
    "argmin": (
        lambda input, axis=None, keepdims=False: OPERATORS["argmin"](input, axis, keepdims),
        lambda a, k: _conflict_if(len(a) < 2 and not _has(k, "axis dim") and _rank(a, k) > 1),
        "looks along the last axis in 1.8 and over all elements in release 2",
    ),
    "div": (
        arithmetic.div,
        _read_div,
        "of integers, or `/`, truncates in 1.8 and not in release 2",
    ),
    "truncate_div": (
        lambda x, y: arithmetic.div(x, y, rounding_mode="trunc"),
        lambda a, k: _conflict_if(any(map(_is_inexact, (*a, *k.values())))),
        "of floats truncates in release 2 and not in 1.8",
    ),
    "norm": (arithmetic.norm, _read_norm, "takes (axis, p) in 1.8 and (ord, dim) in release 2"),
    "split": (_split, _read_split, "takes (axis, parts) in 1.8 and (size, axis) in release 2"),
    "dropout2d": (layers.plane_dropout, _read_dropout, _MASK),
    "dropout3d": (layers.plane_dropout, _read_dropout, _MASK),
    "flatten": (
        arrays.flatten,
        _read_flatten,
        "of a vector is (n, 1) in 1.8 and (n,) in release 2",
    ),
    "clip_by_value": (arithmetic.clip_by_value, lambda a, k: _read_clip(a, k, True), _CROSSED),
    "clamp": (arithmetic.clamp, _read_clip, _CROSSED),
    "clip": (arithmetic.clamp, _read_clip, _CROSSED),
    # Only the order of the arguments differs.
    "interpolate": (nn.interpolate, _read_interpolate),
    "avg_pool2d": (layers.average_pool(2), _read_avg_pool),
    # Only the dtype, the shape of a single value, or the gradient at a tie differs.
    "mul": (lambda x, y: xp.multiply(*arithmetic.scale_like(x, y)),),
    "prod": (arithmetic.prod,),
    "cumprod": (lambda x, axis, dtype=None: xp.cumprod(widened_integers(x, dtype), axis, dtype),),
    "range": (_range,),
    "maximum": (_sharing_ties(xp.maximum),),
    "minimum": (_sharing_ties(xp.minimum),),
    "smooth_l1_loss": (
        lambda logits, labels, beta=1.0, reduction="none": nn.smooth_l1_loss(
            logits, labels, reduction=reduction, beta=beta
        ),
    ),
    # 1.8 refuses what release 2 adds.
    "squeeze": (arrays.squeeze,),
    "sqrt": (_on_floats("sqrt"),),
    **{f"logical_{x}": (_on_truths(f"logical_{x}"),) for x in ("and", "or", "xor", "not")},
}


def _built(table: dict[str, tuple[Any, ...]], olds: dict[str, Function], owner: str) -> Any:
    def row(name: str, new: Function, read: Reader | None = None, note: str = "") -> Function:
        return by_release(olds[name], unserved(name, new, owner), read, f"{owner}.{name} {note}")

    return {name: row(name, *entries) for name, entries in table.items()}


def _refusing_crossed_tensors(name: str, clip: Function) -> Function:
    """The server compares bounds that are tensors, so that the call need not wait for them."""
    message = release.refusal(
        f"mindspore.ops.{name} has crossed bounds: the lower wins in 1.8 and the upper in release 2"
    )

    @wraps(clip)
    def call(*args: Any, **kwargs: Any) -> Any:
        y = clip(*args, **kwargs)
        low, high = _bounds(args, kwargs)
        if low is None or high is None or not (release.is_assumed() and isinstance(y, Tensor)):
            return y
        if not (isinstance(low, Tensor) or isinstance(high, Tensor)):
            return y
        # The result depends on the check, or `jit` would drop it.
        return xp.where(bind(prims.refuse_any, xp.greater(low, high), message=message), y, y)

    return call


OPS_DIFFERENCES: dict[str, Function] = _built(_OPS, OPERATORS, "mindspore.ops")
OPS_DIFFERENCES |= {
    name: _refusing_crossed_tensors(name, OPS_DIFFERENCES[name])
    for name in ("clip_by_value", "clamp", "clip")
}


def _old_extreme(largest: bool) -> Function:
    def method(x: Tensor, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        return (extreme if return_indices else extreme_value)(largest)(x, *args, **kwargs)

    return method


def _read_max_method(args: Any, kwargs: Any) -> Reading:
    if _has(kwargs, "dim keepdim"):
        return NEW
    return CONFLICT if not kwargs and args[1:] and isinstance(args[1], int) else OLD


def _read_repeat(args: Any, kwargs: Any) -> Reading:
    x, *counts = args
    if "axis" in kwargs or not counts or isinstance(counts[0], Tensor):
        return OLD
    if len(counts) == 1 and isinstance(counts[0], list | tuple):
        return OLD if len(counts[0]) < x.ndim else CONFLICT if len(counts[0]) == x.size else NEW
    if len(counts) == 2 and (counts[1] is None or counts[1] < 1 or np.ndim(counts[0])):
        return OLD
    if len(counts) > 2 or (len(counts) == 2 and counts[1] >= x.ndim):
        return NEW
    return OLD if len(counts) < x.ndim else _conflict_if(x.size > 1 or len(counts) == 2)


def _read_transpose(args: Any, kwargs: Any) -> Reading:
    if kwargs or (len(args) == 3 and args[0].ndim != 2):
        return NEW
    return CONFLICT if len(args) == 3 and (args[1] % 2, args[2] % 2) == (0, 1) else OLD


def _old_sum(x: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    x = x if dtype is None else cast(x, dtype)
    return OPERATORS["reduce_sum"](cast(x, int32) if x.dtype == xp.bool else x, axis, keepdims)


def _new_sum(x: Tensor, axis: Any = None, *rest: Any, **kwargs: Any) -> Tensor:
    """Release 2 takes (keepdim) after the axis, and 1.8's (dtype, keepdims) too."""
    names = ("keepdim",) if rest and isinstance(rest[0], bool) else ("dtype", "keepdim")
    return LATER["sum"](x, axis, **dict(zip(names, rest, strict=False)), **kwargs)  # type: ignore[no-any-return]


def _read_sum(args: Any, kwargs: Any) -> Reading:
    later = _has(kwargs, "dim keepdim keep_dims") or (args[2:] and isinstance(args[2], bool))
    return NEW if later else EITHER


def _argmax(dtype: Any) -> Function:
    return unserved(
        "argmax",
        lambda x, axis=None, keepdims=False: cast(xp.argmax(x, axis, keepdims=keepdims), dtype),
        "mindspore.Tensor",
    )


_PAIR = "with an axis by position gives the values in 1.8 and (values, indices) in release 2"
_OLD_METHODS: dict[str, Function] = {
    "max": _old_extreme(True),
    "min": _old_extreme(False),
    "repeat": lambda x, repeats, axis=None: xp.repeat(x, repeats, axis),
    "transpose": Tensor.transpose,
    "sum": _old_sum,
    "argmax": _argmax(int32),
}
_METHODS: dict[str, tuple[Any, ...]] = {
    "max": (extreme(True), _read_max_method, _PAIR),
    "min": (extreme(False), _read_max_method, _PAIR),
    "repeat": (
        lambda x, *repeats: xp.tile(x, spread(repeats)),
        _read_repeat,
        "repeats each element in 1.8 and the whole tensor in release 2",
    ),
    "transpose": (
        lambda x, dim0, dim1: xp.swapaxes(x, dim0, dim1),
        _read_transpose,
        "with a matrix's axes in order keeps them in 1.8 and swaps them in release 2",
    ),
    "sum": (_new_sum, _read_sum),
    "argmax": (_argmax(int64),),
}
METHOD_DIFFERENCES: dict[str, Function] = _built(_METHODS, _OLD_METHODS, "mindspore.Tensor")
