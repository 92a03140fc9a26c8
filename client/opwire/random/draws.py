"""The steps that every distribution shares: its device, its shape and its parameters."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.arguments import context_for, integers
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.prims import dtypes
from opwire.prims.core import broadcast_shapes, require_broadcasts_to, require_dtype, require_rank
from opwire.prims.dtypes import DType
from opwire.prims.random import Distribution
from opwire.random.keys import Seed, next_key
from opwire.runtime.context import Context

Size: TypeAlias = int | Sequence[int] | None

# The most that each parameter may be. None of these may be negative.
_HIGHEST = {"p": 1, "scale": math.inf, "shape": math.inf, "lam": math.inf, "n": 2**53}


def context_of(device: Context | None, *arguments: object) -> Context:
    """`device`, or else that of the first tensor among the arguments, or else the current one."""
    if device is None:
        device = next((x.device for x in arguments if isinstance(x, Tensor)), None)
    return context_for(device)


class Draw:
    """One call for samples, with its parameters in the order that the primitive takes them.

    `outcomes` names a parameter whose last axis is added to `size`.
    """

    def __init__(
        self,
        size: Size,
        device: Context | None,
        seed: Seed,
        outcomes: str | None = None,
        **parameters: TensorLike,
    ) -> None:
        self._context, self._seed = context_of(device, *parameters.values()), seed
        self._parameters = {name: self._checked(name, x) for name, x in parameters.items()}
        specs = {n: x.layout.spec for n, x in self._parameters.items() if isinstance(x, Tensor)}
        if size is None:
            self._shape = broadcast_shapes(*(spec.shape for spec in specs.values()))
            return
        self._shape = integers("size", size)
        if outcomes in specs:
            require_rank(outcomes, specs[outcomes], 1)
            self._shape += specs[outcomes].shape[-1:]
        for name, spec in specs.items():
            require_broadcasts_to(name, spec, self._shape)

    def _checked(self, name: str, value: Any) -> Tensor | float:
        if isinstance(value, int | float):
            if name in _HIGHEST and not 0 <= value <= _HIGHEST[name]:
                raise ValueError(f"{name} is {value}; expected 0 to {_HIGHEST[name]}")
            return value
        x = xp.asarray(value, device=self._context)
        require_dtype(name, x.layout.spec, dtypes.ORDERED)
        return x

    def _operand(self, name: str, dtype: DType) -> Tensor:
        value = self._parameters[name]
        return cast(value, dtype) if isinstance(value, Tensor) else scalar(value, dtype)

    def sample(self, distribution: Distribution, dtype: DType) -> Tensor:
        exact = dtype if distribution == "integers" else dtypes.float64
        return bind(
            prims.draw,
            next_key(self._seed, self._context),
            *(self._operand(name, exact) for name in self._parameters),
            distribution=distribution,
            shape=self._shape,
            dtype=dtype,
        )
