import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import Primitive
from opwire.prims.layout import Layout
from opwire_kernels.arrays import Array, store, widened
from opwire_kernels.table import kernel, wide_copies

_UFUNCS: dict[Primitive, np.ufunc] = {
    primitive: getattr(np, primitive.name)
    for primitive in prims.ELEMENTWISE
    if isinstance(getattr(np, primitive.name, None), np.ufunc)
}
# Some of these are replaced further down.
for _primitive, _ufunc in _UFUNCS.items():
    kernel(_primitive)(_ufunc)

# The kernels that are one ufunc and no more, with the dtypes for which they are. Other modules add
# theirs. An integer power may raise, and the next float32 is not the next 16-bit float.
PLAIN_UFUNCS: dict[Primitive, tuple[np.ufunc, frozenset[dtypes.DType]]] = {
    **{primitive: (ufunc, dtypes.ALL) for primitive, ufunc in _UFUNCS.items()},
    **{x: (_UFUNCS[x], dtypes.FLOATING) for x in (prims.expm1, prims.log1p, prims.tanh)},
    prims.pow: (np.pow, dtypes.INEXACT),
    prims.nextafter: (np.nextafter, dtypes.FLOATING - dtypes.HALF),
    prims.floor_divide: (np.floor_divide, dtypes.INTEGRAL),
    prims.round: (np.rint, dtypes.INEXACT),
}


# NumPy's vector loops for these give wrong results (2.4 does) unless the outputs are adjacent.
ADJACENT_ONLY = (prims.negative, prims.isfinite, prims.isinf, prims.isnan, prims.signbit)


def _through_adjacent(ufunc: np.ufunc, x: Array, *, out: Array) -> None:
    if out.flags.c_contiguous:
        ufunc(x, out=out)
    else:
        out[...] = ufunc(x)


for _primitive in ADJACENT_ONLY:
    kernel(_primitive, temporaries=lambda _, out: 0 if out.contiguous else out.nbytes)(
        partial(_through_adjacent, _UFUNCS[_primitive])
    )


def wide_kernel(primitive: Primitive, function: Callable[..., Array], copies: int = 4) -> None:
    """A kernel that works `function` out in float32 or wider and rounds once."""

    @kernel(primitive, temporaries=wide_copies(copies))
    def run(*inputs: Array, out: Array) -> None:
        store(out, function(*map(widened, inputs)))

    if isinstance(function, np.ufunc) and primitive in prims.ELEMENTWISE:
        PLAIN_UFUNCS[primitive] = (function, dtypes.FLOATING)


def _gated(x: Array, gate: Any) -> Array:
    return np.where(gate == 0, 0, x * gate)  # the limit at -inf is 0, not inf·0


# NumPy's `exp` and `log1p` run in vectors, which `expit` and `logaddexp` do not.
def _sigmoid(x: Array) -> Array:
    gate: Array = 1 / (1 + np.exp(-x))
    return gate


def _softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def _gelu_tanh(x: Array) -> Array:
    # (1 + tanh u) / 2 is sigmoid(2u), which keeps its accuracy in the negative tail.
    return _gated(x, _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))


wide_kernel(prims.rsqrt, lambda x: 1 / np.sqrt(x))
wide_kernel(prims.erf, special.erf)
wide_kernel(prims.erfc, special.erfc)
wide_kernel(prims.sigmoid, _sigmoid)
wide_kernel(prims.silu, lambda x: _gated(x, _sigmoid(x)))
wide_kernel(prims.gelu, lambda x: _gated(x, special.ndtr(x)))
wide_kernel(prims.gelu_tanh, _gelu_tanh)
wide_kernel(prims.softplus, _softplus)
wide_kernel(prims.mish, lambda x: _gated(x, np.tanh(_softplus(x))))


@kernel(prims.round)
def round_half_to_even(x: Array, *, out: Array) -> None:
    if x.dtype in dtypes.INTEGRAL:
        out[...] = x
    else:
        np.rint(x, out=out)


@kernel(prims.floor_divide, temporaries=wide_copies(1))
def floor_divide(x1: Array, x2: Array, *, out: Array) -> None:
    np.floor_divide(x1, x2, out=out)
    if out.dtype in dtypes.FLOATING:
        # The Array API asks for the plain quotient here, where NumPy gives NaN or -1.
        np.divide(x1, x2, out=out, where=np.isinf(x1) | np.isinf(x2))


def _complex_repair_bytes(x: Layout, **_: object) -> int:
    return 3 * x.nbytes if x.dtype in dtypes.COMPLEX else 0


@kernel(prims.expm1, temporaries=_complex_repair_bytes)
def expm1(x: Array, *, out: Array) -> None:
    np.expm1(x, out=out)
    if x.dtype in dtypes.COMPLEX:
        # NumPy's formula meets inf·0 where `exp` has the right limits, and nothing cancels.
        plain = ~np.isfinite(x) | (x == 0) | (x.real > 1)
        out[plain] = np.exp(x[plain]) - 1


@kernel(prims.log1p, temporaries=_complex_repair_bytes)
def log1p(x: Array, *, out: Array) -> None:
    np.log1p(x, out=out)
    if x.dtype in dtypes.COMPLEX:
        small = np.abs(x) < 0.5  # NumPy adds the 1 first, and so loses these
        out[small] = special.log1p(x[small])


@kernel(prims.tanh, temporaries=_complex_repair_bytes)
def tanh(x: Array, *, out: Array) -> None:
    np.tanh(x, out=out)
    if x.dtype in dtypes.COMPLEX:
        # The Array API gives this zero the sign of the argument's, where C takes it from a sine.
        np.copysign(0, x.imag, out=out.imag, where=np.isinf(x.real))


@kernel(prims.relu)
def relu(x: Array, *, out: Array) -> None:
    np.maximum(x, x.dtype.type(0), out=out)


@kernel(prims.real)
def real(x: Array, *, out: Array) -> None:
    out[...] = x.real


@kernel(prims.imag)
def imag(x: Array, *, out: Array) -> None:
    out[...] = x.imag if x.dtype in dtypes.COMPLEX else 0


@kernel(prims.make_complex)
def make_complex(x1: Array, x2: Array, *, out: Array) -> None:
    out.real = x1
    out.imag = x2


@kernel(prims.where, temporaries=wide_copies(1))
def where(condition: Array, x1: Array, x2: Array, *, out: Array) -> None:
    out[...] = np.where(condition, x1, x2)
