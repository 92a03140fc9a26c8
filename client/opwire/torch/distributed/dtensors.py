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
        for op in (torch.ops.aten.linear.default, torch.ops.aten.linear_backward.default):
            handlers[op] = _decomposed
        make_mesh(*args, **kwargs)

    return make


def _decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    return op.decompose(*args, **kwargs)
