"""Whole Jacobians: jvp or vjp, mapped over a basis."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from typing import Any

import opwire.array_api as xp
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.transforms.batching import vmap
from opwire.transforms.boundary import differentiable_inputs
from opwire.transforms.forward import jvp
from opwire.transforms.reverse import Recording, with_chosen_arguments
from opwire.transforms.trees import flatten


def _spans(tensors: Sequence[Tensor]) -> list[tuple[Tensor, slice]]:
    """Each tensor, with where its elements fall among those of all."""
    ends = accumulate(x.size for x in tensors)
    return [(x, slice(end - x.size, end)) for x, end in zip(tensors, ends, strict=True)]


def _basis(function: str, name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A batch of the tensors' shapes in which each element in turn is 1, and the rest 0."""
    for x in tensors:
        if x.dtype not in dtypes.FLOATING:
            raise TypeError(
                f"opwire.{function}: {name} has dtype {x.dtype}; expected real floating-point"
            )
    count = sum(x.size for x in tensors)
    return [
        xp.eye(count, x.size, -span.start, x.dtype, device=x.device).reshape(count, *x.shape)
        for x, span in _spans(tensors)
    ]


def jacfwd(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The Jacobian, a column for each input element. Best when outputs outnumber inputs.

    It has the result's tree, with the argument's tree in place of each tensor.
    """

    @wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = with_chosen_arguments("jacfwd", fun, argnums, args, kwargs)
        inputs, rebuild_inputs = differentiable_inputs("jacfwd", (chosen,))

        def column(direction: list[Tensor]) -> Any:
            _, tangent, *aux = jvp(
                partial, rebuild_inputs(inputs), rebuild_inputs(direction), has_aux
            )
            return tangent, aux

        mapped = vmap(column, out_axes=(-1, None), randomness="same")
        columns, aux = mapped(_basis("jacfwd", "an input", inputs))
        stacks, rebuild = flatten(columns)
        found = rebuild(
            rebuild_inputs(
                stack[..., span].reshape(stack.shape[:-1] + x.shape, copy=True)
                for x, span in _spans(inputs)
            )[0]
            for stack in stacks
        )
        return (found, *aux) if has_aux else found

    return jacobian


def jacrev(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The same Jacobian as `jacfwd`, a row for each output element. Best when those are few."""

    @wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, chosen = with_chosen_arguments("jacrev", fun, argnums, args, kwargs)
        recording = Recording("jacrev", partial, (chosen,), has_aux)
        outputs, rebuild = flatten(recording.result)
        mapped = vmap(recording.pullback, randomness="same")
        (rows,) = mapped(rebuild(_basis("jacrev", "an output", outputs)))
        stacks, rebuild_inputs = flatten(rows)
        found = rebuild(
            rebuild_inputs(
                stack[span].reshape(y.shape + stack.shape[1:], copy=True) for stack in stacks
            )
            for y, span in _spans(outputs)
        )
        return (found, *recording.aux) if has_aux else found

    return jacobian


def hessian(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The second derivatives. Both are taken in reverse mode, which `custom_vjp` allows."""
    return jacrev(jacrev(fun, argnums, has_aux), argnums, has_aux)
