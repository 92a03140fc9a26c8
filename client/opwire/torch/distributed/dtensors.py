"""Teaches `DTensor` the operators that other devices take apart before it sees them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def teaching_dtensor(make_mesh: Callable[..., None]) -> Callable[..., None]:
    """`DTensor` takes a second to import, and every program that uses it makes a mesh first."""

    @wraps(make_mesh)
    def make(*args: Any, **kwargs: Any) -> None:
        from torch.distributed.tensor import DTensor  # noqa: PLC0415

        handlers: Any = DTensor._op_dispatcher._custom_op_handlers
        handlers[torch.ops.aten.linear.default] = _linear
        handlers[torch.ops.aten.linear_backward.default] = _linear_backward
        make_mesh(*args, **kwargs)

    return make


def _linear(op: Any, args: Any, kwargs: Any) -> Any:
    return op.decompose(*args, **kwargs)


def _linear_backward(_: Any, args: Any, __: Any) -> Any:
    """Autograd sums the last result down to the shape of the bias."""
    x, grad, weight, wanted = args
    matrix = weight.reshape(-1, weight.shape[-1])
    flat = grad.reshape(-1, len(matrix))
    return (
        (flat @ matrix).reshape(x.shape) if wanted[0] else None,
        (flat.T @ x.reshape(-1, x.shape[-1])).reshape(weight.shape) if wanted[1] else None,
        grad.clone() if wanted[2] else None,
    )
