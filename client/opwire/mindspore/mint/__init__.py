"""`mindspore.mint`: MindSpore's functions with PyTorch's signatures. Release 1.8 has none."""

from collections.abc import Callable
from typing import Any

import opwire.array_api as xp
from opwire import linalg, random
from opwire.array_api.promotion import cast
from opwire.array_api.tensor import Tensor, spread
from opwire.mindspore.functions.promotion import promoted
from opwire.mindspore.functions.random import draw_options, sequence
from opwire.mindspore.functions.reductions import axes_of
from opwire.mindspore.functions.registry import OPERATORS, unserved
from opwire.mindspore.later import FUNCTIONS, arithmetic, arrays, methods
from opwire.mindspore.later.arithmetic import inexact, widened_integers
from opwire.mindspore.later.differences import OPS_DIFFERENCES
from opwire.mindspore.paths import below
from opwire.mindspore.tensors import lifted_as
from opwire.prims.dtypes import DType, float32, int64

Function = Callable[..., Any]

# These are as in `ops` of release 2, but for the spelling of keywords.
_AS_IN_OPS = """
    abs addbmm addcdiv addcmul addmm addmv all allclose amax amin any arange argmax baddbmm bincount
    bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_to cat cdist chunk clamp clip
    cross cummax diff div divide dstack einsum eq erfinv exp2 eye flip floor_divide fmod frac full
    full_like ge greater greater_equal gt hstack imag index_select inverse isclose isfinite isinf
    isnan isneginf kthvalue le lerp less less_equal logaddexp logaddexp2 logical_and logical_not
    logical_or logical_xor logsumexp lt masked_select matmul maximum minimum mm mul mv nan_to_num
    nansum narrow ne neg negative nonzero not_equal ones ones_like outer permute polar pow prod rand
    rand_like randn randn_like randperm ravel real remainder repeat_interleave reshape roll round
    scatter searchsorted sign sinc softmax split square squeeze stack sum swapaxes t take tile trace
    tril triu unbind unique_consecutive unsqueeze where zeros zeros_like concat cumprod
"""
# And these too, once integers have become float32.
_ON_FLOATS = """
    acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh cos cosh erf erfc
    exp expm1 log log10 log1p log2 reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
"""


def _on_floats(name: str) -> Function:
    return lambda input: FUNCTIONS[name](inexact(input))


def _extreme(largest: bool) -> Function:
    def function(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
    ) -> Any:
        if isinstance(dim, Tensor) or other is not None:
            pair = promoted(input, dim if other is None else other)
            return (xp.maximum if largest else xp.minimum)(*pair)
        found = arithmetic.extreme(largest)(input, dim, keepdim)
        return found[0] if dim is None else found

    return function


def _spread(name: str) -> Function:
    return lambda input, dim=None, *, correction=1, keepdim=False: FUNCTIONS[name](
        input, dim, correction, keepdim
    )


def _long_indices(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        values, indices = function(*args, **kwargs)
        return values, cast(indices, int64)

    return call


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    order = xp.argsort(input, dim, descending=descending)
    return xp.take_along_axis(input, order, dim), order


def _norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = input if dtype is None else cast(input, dtype)
    if p == "nuc":
        return arithmetic.norm(x, p, dim, keepdim)
    return linalg.vector_norm(x, axis=axes_of(dim, x), keepdims=keepdim, ord=2 if p == "fro" else p)


def _unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return xp.unique(input, False, return_inverse, return_counts)


def _randint(*bounds: Any, dtype: DType | None = None, **named: Any) -> Tensor:
    """(low, high, size), of which low may be left out."""
    names = [name for name in ("low", "high", "size") if name not in named]
    given = dict(zip(names[len(names) - len(bounds) :], bounds, strict=True))
    return arrays.randint(**{"low": 0, **given, **named}, dtype=dtype)


def _normal(mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Any:
    return OPERATORS["normal"](size or (), mean, std)


def _bernoulli(input: Tensor) -> Tensor:
    draws = random.random(**draw_options((), float32, sequence("bernoulli"), input))
    return cast(draws < input, input.dtype)


_OWN: dict[str, Function] = {
    **{name: _on_floats(name) for name in _ON_FLOATS.split()},
    **{name: _spread(name) for name in ("std", "var", "std_mean", "var_mean")},
    **{name: getattr(xp, name) for name in ("ceil", "floor", "trunc", "diag")},
    "add": methods.scaling_other("add"),
    "argmin": lambda input, dim=None, keepdim=False: xp.argmin(input, dim, keepdims=keepdim),
    "argsort": lambda input, dim=-1, descending=False, stable=False: _sort(input, dim, descending)[
        1
    ],
    "atan2": lambda input, other: OPERATORS["atan2"](inexact(input), other),
    "bernoulli": _bernoulli,
    "clone": lambda input: input.copy(),
    "count_nonzero": lambda input, dim=None: xp.count_nonzero(input, axes_of(dim, input)),
    "cummin": _long_indices(OPERATORS["cummin"]),
    "cumsum": lambda input, dim, dtype=None: xp.cumsum(widened_integers(input, dtype), dim, dtype),
    "dot": lambda input, other: OPERATORS["matmul"](input, other),
    "empty": lambda *size, dtype=None: OPERATORS["zeros"](spread(size), dtype),
    "empty_like": OPERATORS["zeros_like"],
    "equal": lambda input, other: input.shape == other.shape and bool(xp.all(input == other)),
    "flatten": lambda input, start_dim=0, end_dim=-1: OPERATORS["flatten"](
        input, start_dim=start_dim, end_dim=end_dim
    ),
    "gather": lambda input, dim, index: OPERATORS["gather_elements"](input, dim, index),
    "index_add": methods.index_add,
    "linspace": lambda start, end, steps, *, dtype=None: cast(
        OPERATORS["linspace"](start, end, steps), float32 if dtype is None else dtype
    ),
    "max": _extreme(True),
    "mean": arithmetic.mean,
    "median": lambda input, dim=None, keepdim=False: (
        arithmetic.median(input.reshape(-1))[0]
        if dim is None
        else arithmetic.median(input, dim, keepdim)
    ),
    "meshgrid": lambda *tensors, indexing=None: OPERATORS["meshgrid"](
        *tensors, indexing=indexing or "ij"
    ),
    "min": _extreme(False),
    "multinomial": lambda input, num_samples, replacement=False: cast(
        OPERATORS["multinomial"](input, num_samples, replacement), int64
    ),
    "norm": _norm,
    "normal": _normal,
    "randint": _randint,
    "scatter_add": arrays.scatter_along("add"),
    "select": methods.slice_at,
    "sort": _sort,
    "sub": methods.scaling_other("sub"),
    "topk": _long_indices(OPERATORS["topk"]),
    "transpose": lambda input, dim0, dim1: xp.swapaxes(input, dim0, dim1),
    "unique": _unique,
    "xlogy": lambda input, other: xp.where(input == 0, 0, OPERATORS["xlogy"](input, other)),
}


def _of_release_2(name: str) -> Any:
    return (
        vars(OPS_DIFFERENCES[name])["releases"][1] if name in OPS_DIFFERENCES else FUNCTIONS[name]
    )


# From here on, names such as `max` and `sum` in this module are MindSpore's.
globals().update(
    {name: lifted_as(name, _of_release_2(name)) for name in _AS_IN_OPS.split()},
    **{name: lifted_as(name, unserved(name, f, "mindspore.mint")) for name, f in _OWN.items()},
)


def __getattr__(name: str) -> Any:
    return below("mint", name)
