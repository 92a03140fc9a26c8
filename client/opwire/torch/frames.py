"""Keeps `torch.compile` out of the device's own Python code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_hooks: Any = torch._C._dynamo.eval_frame
_SKIP_ALL = _hooks._FrameExecStrategy(_hooks._FrameAction.SKIP, _hooks._FrameAction.SKIP)


def never_compiled(function: Function) -> Function:
    """Between its graphs, Dynamo tries to compile every function that runs, kernels included.

    This exempts a function and all that it calls, at no cost for each call.
    """
    _hooks.set_code_exec_strategy(function.__code__, _SKIP_ALL)
    return function
