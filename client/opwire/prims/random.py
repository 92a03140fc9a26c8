"""Primitives that draw random numbers.

They are pure. `key` is two uint64s, a seed and the number of the call, and names a Philox stream.
"""

from typing import Literal, NamedTuple, TypeAlias

from opwire.prims import dtypes
from opwire.prims.core import (
    broadcast_shapes,
    primitive,
    require_dtype,
    require_rank,
    require_shape,
)
from opwire.prims.dtypes import DType
from opwire.prims.layout import Shape, Spec, check_shape
from opwire.prims.work import PER_STEP, n_log_n, one_pass

Distribution: TypeAlias = Literal[
    "uniform", "bernoulli", "normal", "exponential", "gamma", "poisson", "integers", "multinomial",
    "permutation", "subset",
]  # fmt: skip


class _Signature(NamedTuple):
    parameters: tuple[str, ...]
    results: frozenset[DType]


_WHOLE = frozenset({dtypes.int32, dtypes.int64})
_SIGNATURES: dict[Distribution, _Signature] = {
    "uniform": _Signature(("low", "high"), dtypes.FLOATING),
    "bernoulli": _Signature(("p",), dtypes.ORDERED),
    "normal": _Signature(("loc", "scale"), dtypes.FLOATING),
    "exponential": _Signature(("scale",), dtypes.FLOATING),
    "gamma": _Signature(("shape", "scale"), dtypes.FLOATING),
    "poisson": _Signature(("lam",), _WHOLE | dtypes.FLOATING),
    "integers": _Signature(("low", "high"), dtypes.INTEGRAL | dtypes.BOOLEAN),
    "multinomial": _Signature(("n", "pvals"), _WHOLE),
    "permutation": _Signature((), _WHOLE),
    "subset": _Signature(("n",), frozenset({dtypes.int64})),
}
# A "subset" holds at most one in this many of the numbers below n, so needs no memory for the rest.
SUBSET_SPARSITY = 50


def _require_key(key: Spec) -> None:
    require_dtype("key", key, frozenset({dtypes.uint64}))
    require_shape("key", key, (2,))


@primitive(work=one_pass)
def draw(
    key: Spec, *parameters: Spec, distribution: Distribution, shape: Shape, dtype: DType
) -> Spec:
    """Samples of a distribution, whose parameters broadcast with `shape`.

    Parameters are float64, but for the bounds of "integers", which have `dtype` and are both
    included. Noise repeats along axes that only a bound, loc, scale or p of real samples has.
    "multinomial" and "permutation" work along the last axis.
    """
    _require_key(key)
    check_shape(shape)
    names, results = _SIGNATURES[distribution]
    require_dtype("the result", Spec(dtype, shape), results)
    if len(parameters) != len(names):
        raise ValueError(f"got {len(parameters)} parameters; expected {len(names)}")
    for name, x in zip(names, parameters, strict=True):
        require_dtype(name, x, frozenset({dtype if distribution == "integers" else dtypes.float64}))
    result = Spec(dtype, broadcast_shapes(shape, *(x.shape for x in parameters)))
    if distribution in ("multinomial", "permutation"):
        require_rank("the result", result, 1)
    if distribution == "subset":
        require_shape("n", parameters[0], ())
    return result


@primitive(work=n_log_n)
def draw_indices(key: Spec, weights: Spec, *, count: int, replace: bool) -> Spec:
    """For each row of weights, `count` positions, each as likely as its share of the row's sum."""
    _require_key(key)
    require_dtype("weights", weights, dtypes.FLOATING)
    require_rank("weights", weights, 1)
    *rows, choices = weights.shape
    if count > choices and not (replace and choices):
        raise ValueError(f"cannot draw {count} of {choices} choices with replace={replace}")
    return Spec(dtypes.int64, (*rows, count))


@primitive(work=lambda state, *, steps, **_: PER_STEP * steps)
def congruential_walk(
    state: Spec, *, steps: int, factor: float, increment: float, modulus: float
) -> Spec:
    """Each state after each of `steps` steps, on a new axis before the last.

    A step is s ← |factor·s + increment - modulus·⌊s·(factor / modulus)⌋|, with each operation
    rounded to float32.
    """
    require_dtype("state", state, frozenset({dtypes.float32}))
    require_rank("state", state, 1)
    if steps < 0 or not modulus > 0:
        raise ValueError(f"steps is {steps} and modulus is {modulus}; expected positive numbers")
    return Spec(state.dtype, (*state.shape[:-1], steps, state.shape[-1]))
