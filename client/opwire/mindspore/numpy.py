"""The used part of `mindspore.numpy`: NumPy's signatures, with 32-bit dtypes by default."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import opwire.array_api as xp
from opwire import linalg, nn
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor
from opwire.mindspore import dtype as mstype
from opwire.mindspore.functions.promotion import promoted
from opwire.mindspore.functions.registry import OPERATORS, unserved
from opwire.mindspore.later import FUNCTIONS, arithmetic
from opwire.mindspore.later.arithmetic import inexact
from opwire.mindspore.paths import missing
from opwire.mindspore.tensors import lifted
from opwire.prims import dtypes

Function = Callable[..., Any]

pi, inf, nan, PINF, NINF = math.pi, math.inf, math.nan, math.inf, -math.inf
_NARROWED = {dtypes.float64: dtypes.float32, dtypes.int64: dtypes.int32}


def _narrowed(x: Tensor) -> Tensor:
    return cast(x, _NARROWED.get(x.dtype, x.dtype))


def _element(dtype: Any) -> Any:
    """Python's `int` and `float` stand for 32 bits too."""
    element = dtypes.as_dtype(dtype)
    return _NARROWED[element] if dtype is int or dtype is float else element


def _array(obj: Any, dtype: Any = None, copy: bool = True, ndmin: int = 0) -> Tensor:
    x = xp.asarray(obj, None if dtype is None else _element(dtype))
    leaves = obj if isinstance(obj, list | tuple) else [obj]
    if dtype is None and not any(isinstance(leaf, Tensor) for leaf in leaves):
        x = _narrowed(x)
    return x.reshape((1,) * (ndmin - x.ndim) + x.shape)


def _making(function: Function, dtype_place: int) -> Function:
    def make(*args: Any, dtype: Any = None, **kwargs: Any) -> Tensor:
        if len(args) > dtype_place:
            args, (dtype,) = args[:dtype_place], args[dtype_place:]
        if dtype is None:
            return _narrowed(function(*args, **kwargs))
        return function(*args, dtype=_element(dtype), **kwargs)  # type: ignore[no-any-return]

    return make


def _elementwise(function: Function, operands: int, prepare: Function = lambda x: x) -> Function:
    def call(*args: Any, dtype: Any = None) -> Tensor:
        given = [x if isinstance(x, int | float) and operands > 1 else _array(x) for x in args]
        if not any(isinstance(x, Tensor) for x in given):
            given[0] = _array(given[0])
        inputs = promoted(given[0], given[1]) if operands > 1 else given[:1]
        dtype = args[operands] if len(args) > operands else dtype
        result = function(*map(prepare, inputs))
        return result if dtype is None else cast(result, _element(dtype))

    return call


def _where(condition: Tensor, x: Any = None, y: Any = None) -> Any:
    if not isinstance(x, Tensor) and not isinstance(y, Tensor):
        x = _array(x)
    return OPERATORS["select"](cast(_array(condition), dtypes.bool_), x, y)


def _joining(function: Function) -> Function:
    return lambda arrays, *args, **kwargs: function(list(map(_array, arrays)), *args, **kwargs)


def _pad(arr: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    return xp.pad(arr, pad_width, mode, constant_values=constant_values)  # type: ignore[arg-type]


def _split(x: Tensor, indices_or_sections: Any, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(xp.split(x, indices_or_sections, axis))


def _unique(x: Tensor, return_inverse: bool = False) -> Any:
    found = OPERATORS["unique"](x.reshape(-1))
    return found if return_inverse else found[0]


def _spread(name: str) -> Function:
    return lambda x, axis=None, ddof=0, keepdims=False: FUNCTIONS[name](x, axis, ddof, keepdims)


def _on_host(name: str) -> Function:
    """For what depends only on Python numbers."""

    def call(*args: Any, **kwargs: Any) -> Any:
        found = getattr(np, name)(*args, **kwargs)
        return tuple(map(_array, found)) if isinstance(found, tuple) else _array(found)

    return call


def _corrcoef(x: Tensor, y: Tensor | None = None) -> Tensor:
    rows = inexact(xp.vstack([x] if y is None else [x, y]))
    unit = nn.normalize(rows - xp.mean(rows, 1, keepdims=True))
    return unit @ unit.T


def _unravel_index(indices: Any, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(_array(indices) // math.prod(shape[a + 1 :]) % n for a, n in enumerate(shape))


_AS_IN_OPWIRE = """
    argmax broadcast_to clip count_nonzero diag diagonal diff dot expand_dims flip full_like isclose
    isin kron matmul meshgrid moveaxis ones_like outer ravel repeat reshape roll squeeze swapaxes
    take take_along_axis tensordot tile trace transpose tril triu zeros_like cumprod
"""
_AS_IN_OPS = "allclose amax amin column_stack cross diagflat dstack fliplr flipud rand randn size"
_UNARY = "abs ceil floor isfinite isinf isnan logical_not negative round sign square trunc"
_FLOAT_UNARY = "cos cosh exp expm1 log log10 log1p log2 reciprocal sin sinh sqrt tan tanh"
_BINARY = """
    add bitwise_and bitwise_or bitwise_xor equal floor_divide greater greater_equal less less_equal
    logical_and logical_or logical_xor maximum minimum multiply not_equal remainder subtract
"""
_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(xp, name) for name in _AS_IN_OPWIRE.split()},
    **{name: FUNCTIONS[name] for name in _AS_IN_OPS.split()},
    **{name: _elementwise(getattr(xp, name), 1) for name in _UNARY.split()},
    **{name: _elementwise(getattr(xp, name), 1, inexact) for name in _FLOAT_UNARY.split()},
    **{f"arc{x}": _elementwise(getattr(xp, f"a{x}"), 1, inexact) for x in ("cos", "sin", "tan")},
    **{name: _elementwise(getattr(xp, name), 2) for name in _BINARY.split()},
    **{x: _elementwise(FUNCTIONS[x], 2, inexact) for x in ("hypot", "logaddexp", "logaddexp2")},
    **{name: _joining(getattr(xp, name)) for name in ("stack", "hstack", "vstack")},
    **{name: _on_host(name) for name in ("tri", "tril_indices", "triu_indices", "identity")},
    "arange": _making(xp.arange, 3),
    "arctan2": _elementwise(xp.atan2, 2, inexact),
    "argmin": lambda a, axis=None: OPERATORS["argmin"](a, axis),
    "array": _array,
    "array_equal": lambda a1, a2: _array(a1.shape == a2.shape and xp.all(a1 == a2)),
    "array_split": FUNCTIONS["tensor_split"],
    "concatenate": _joining(xp.concat),
    "corrcoef": _corrcoef,
    "cumsum": lambda a, axis=None, dtype=None: xp.cumsum(
        a, axis, a.dtype if dtype is None else dtype
    ),
    "divide": _elementwise(xp.divide, 2, inexact),
    "eye": _making(lambda N, M=None, k=0, dtype=None: xp.eye(N, M, k, dtype), 3),  # noqa: N803
    "fmod": _elementwise(FUNCTIONS["fmod"], 2),
    "full": _making(xp.full, 2),
    "linspace": _making(
        lambda start, stop, num=50, endpoint=True, dtype=None: xp.linspace(
            start, stop, num, endpoint=endpoint, dtype=dtype
        ),
        4,
    ),
    "mean": lambda a, axis=None, keepdims=False, dtype=None: arithmetic.mean(
        a, axis, keepdims, dtype=dtype
    ),
    "norm": linalg.norm,
    "ones": _making(xp.ones, 1),
    "pad": _pad,
    "power": _elementwise(OPERATORS["pow"], 2),
    "randint": lambda minval, maxval=None, shape=None, dtype=dtypes.int32: FUNCTIONS["randint"](
        *((0, minval) if maxval is None else (minval, maxval)), shape or (1,), dtype=dtype
    ),
    "rot90": lambda a, k=1, axes=(0, 1): FUNCTIONS["rot90"](a, k, axes),
    "searchsorted": lambda a, v, side="left": cast(xp.searchsorted(a, v, side), dtypes.int32),
    "shape": OPERATORS["shape"],
    "split": _split,
    "std": _spread("std"),
    "sum": lambda a, axis=None, dtype=None, keepdims=False: arithmetic.sum_(
        a, axis, keepdims, dtype=dtype
    ),
    "unique": _unique,
    "unravel_index": _unravel_index,
    "var": _spread("var"),
    "where": _where,
    "zeros": _making(xp.zeros, 1),
}
for _names in (
    "abs absolute fabs", "amax max", "amin min", "array asarray copy", "divide true_divide",
    "remainder mod", "round around rint", "zeros empty", "zeros_like empty_like",
):  # fmt: skip
    _FUNCTIONS |= dict.fromkeys(_names.split(), _FUNCTIONS[_names.split()[0]])

# Not globals, since some would hide Python's own.
_PUBLIC = {name: lifted(unserved(name, f, "mindspore.numpy")) for name, f in _FUNCTIONS.items()}
_PUBLIC |= {name: getattr(mstype, name) for name in mstype.__all__ if name[-1].isdigit()}
_PUBLIC |= {"bool_": mstype.bool_, "int_": mstype.int32, "float_": mstype.float32}  # type: ignore[dict-item]
__all__ = [*_PUBLIC, "pi", "inf", "nan", "PINF", "NINF"]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise missing("numpy", name)
    return _PUBLIC[name]
