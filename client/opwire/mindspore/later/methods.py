"""The methods of MindSpore's `Tensor`, as functions whose first argument is an opwire tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import random
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor, spread
from opwire.mindspore.functions.random import draw_options, sequence
from opwire.mindspore.functions.registry import unserved
from opwire.mindspore.later import FUNCTIONS, arrays
from opwire.mindspore.later.differences import METHOD_DIFFERENCES
from opwire.prims import dtypes

Function = Callable[..., Any]


def _flatten(x: Tensor, start_dim: Any = 0, end_dim: int = -1, order: str = "C") -> Tensor:
    if isinstance(start_dim, str):
        order, start_dim = start_dim, 0
    return arrays.flatten(x, order, start_dim=start_dim, end_dim=end_dim)


def _gather(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """(indices, axis) takes slices, and (dim, index) takes elements."""
    by_element = "index" in kwargs or (args and not isinstance(args[0], Tensor))
    return FUNCTIONS["gather_elements" if by_element else "gather"](x, *args, **kwargs)


def slice_at(input: Tensor, dim: int, index: int) -> Tensor:
    return xp.moveaxis(input, dim, 0)[index]


def _select(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "condition" in kwargs or (args and isinstance(args[0], Tensor)):
        return _where(x, *args, **kwargs)
    return slice_at(x, *args, **kwargs)


def _where(x: Tensor, condition: Tensor, y: Any) -> Any:
    return FUNCTIONS["select"](condition, x, y)


def _scatter_add(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 2:
        return FUNCTIONS["tensor_scatter_add"](x, *args, **kwargs)
    return _scatter_sum(x, *args, **kwargs)


_scatter_sum = unserved("scatter_add", arrays.scatter_along("add"), "mindspore.Tensor")


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return xp.scatter(input, index, source * alpha, dim, mode="add")


def _index_add(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    by_dim = "dim" in kwargs or (args and not isinstance(args[0], Tensor))
    return (index_add if by_dim else FUNCTIONS["index_add"])(x, *args, **kwargs)


def scaling_other(name: str) -> Function:
    def function(input: Any, other: Any, *, alpha: Any = 1) -> Any:
        return FUNCTIONS[name](input, other if alpha == 1 else other * alpha)

    return function


def _spread_of(name: str) -> Function:
    def method(
        x: Tensor,
        axis: Any = None,
        ddof: int = 0,
        keepdims: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        return FUNCTIONS[name](x, axis, ddof if correction is None else correction, keepdims)

    return method


def _variance(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With PyTorch's keywords it has PyTorch's default. On MindSpore's CPU, `std` does not."""
    if kwargs.keys() & {"dim", "keepdim"} and not args[1:] and "ddof" not in kwargs:
        kwargs.setdefault("correction", 1)
    return _biased_variance(x, *args, **kwargs)


_biased_variance = unserved("var", _spread_of("var"), "mindspore.Tensor")


def _take(x: Tensor, indices: Tensor, axis: int | None = None, mode: str = "raise") -> Tensor:
    extent = x.size if axis is None else x.shape[axis]
    fits = {"raise": lambda: indices, "wrap": lambda: indices % extent}
    fits["clip"] = lambda: xp.clip(indices, 0, extent - 1)
    if mode not in fits:
        raise ValueError(f"mode is {mode!r}; expected one of {list(fits)}")
    return xp.take(x, fits[mode](), axis)


def _filled(value: Any) -> Function:
    return lambda x, size, dtype=None: _new_full(x, size, value, dtype=dtype)


def _new_full(x: Tensor, size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return xp.full(size, fill_value, x.dtype if dtype is None else dtype, device=x.device)


def _view(x: Tensor, *shape: Any) -> Tensor:
    if shape and isinstance(shape[0], np.dtype):
        raise TypeError("a view in another dtype is not offered; expected a shape")
    return x.reshape(spread(shape))


def _drawn(draw: Function, x: Tensor, *settings: float) -> Any:
    return draw(*settings, **draw_options(x.shape, x.dtype, sequence(draw.__name__), x))


_OWN: dict[str, Function] = {
    "add": scaling_other("add"),
    "argmin": lambda x, axis=None, keepdims=False: FUNCTIONS["argmin"](x, axis, keepdims),
    "broadcast_to": lambda x, *n, shape=None: FUNCTIONS["broadcast_to"](x, shape or spread(n)),
    "clone": Tensor.copy,
    "contiguous": lambda x: x if x.layout.contiguous else x.copy(),
    "cumsum": lambda x, axis=None, dtype=None: FUNCTIONS["cumsum"](
        x.reshape(-1) if axis is None else x, axis or 0, dtype
    ),
    "detach": FUNCTIONS["stop_gradient"],
    "diagonal": xp.diagonal,
    "dim": lambda x: x.ndim,
    "element_size": lambda x: x.itemsize,
    "expand": lambda x, *size: FUNCTIONS["broadcast_to"](x, spread(size)),
    "expand_as": lambda x, other: xp.broadcast_to(x, other.shape),
    "fill": lambda x, value: FUNCTIONS["fill"](x.dtype, x.shape, value),
    "flatten": _flatten,
    "is_contiguous": lambda x: x.layout.contiguous,
    "ndimension": lambda x: x.ndim,
    "nelement": lambda x: x.size,
    "new_empty": _filled(0),
    "new_full": _new_full,
    "new_ones": _filled(1),
    "new_zeros": _filled(0),
    "permute": Tensor.transpose,
    "reshape": lambda x, *shape: FUNCTIONS["reshape"](x, spread(shape)),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "std": _spread_of("std"),
    "sub": scaling_other("sub"),
    # 1.8 names them axis1 and axis2, and release 2 axis0 and axis1.
    "swapaxes": lambda x, *axes, **named: xp.swapaxes(x, *axes, *named.values()),
    "take": _take,
    "tile": lambda x, *dims, reps=None: xp.tile(x, reps or spread(dims)),
    "type_as": lambda x, other: cast(x, other.dtype),
    "view": _view,
    "view_as": lambda x, other: x.reshape(other.shape),
    "where": _where,
    **{
        name: partial(lambda dtype, x: cast(x, dtype), dtypes.BY_NAME[element])
        for name, element in {
            "bfloat16": "bfloat16", "bool": "bool", "byte": "uint8", "double": "float64",
            "float": "float32", "half": "float16", "int": "int32", "long": "int64",
            "short": "int16",
        }.items()
    },
}  # fmt: skip
# These take something else first, or mean something else as methods.
_NOT_METHODS = {"full", "eye", "ones", "zeros", "range", "shape", "size", "dtype", "complex"}

METHODS: dict[str, Function] = {
    **{k: f for k, f in FUNCTIONS.items() if k not in _NOT_METHODS and k[:8] != "scatter_"},
    **{name: unserved(name, function, "mindspore.Tensor") for name, function in _OWN.items()},
    **{
        f"scatter_{x}": FUNCTIONS[f"tensor_scatter_{x}"]
        for x in ("sub", "mul", "div", "min", "max")
    },
    **METHOD_DIFFERENCES,
    "gather": _gather,
    "var": _variance,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "select": _select,
}

# What each in-place method stores in its tensor.
STORED: dict[str, Function] = {
    **{
        f"{name}_": METHODS[name]
        for name in """
            add addmm clamp div erfinv exp fill floor floor_divide index_add index_fill log
            masked_fill masked_scatter mul remainder scatter scatter_add sigmoid sign sub tanh
        """.split()  # noqa: SIM905
    },
    "copy_": lambda x, src, non_blocking=False: cast(src, x.dtype),
    "zero_": xp.zeros_like,
    "normal_": lambda x, mean=0, std=1: _drawn(random.normal, x, mean, std),
    "uniform_": lambda x, from_=0, to=1: _drawn(random.uniform, x, from_, to),
}
