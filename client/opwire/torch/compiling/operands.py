"""Sorts a call's inputs into what a program captures, what it is passed, and what it fixes."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from opwire.array_api.tensor import Tensor
from opwire.runtime.current import current_context
from opwire.torch.device import NAME
from opwire.torch.tensors import PLAIN_TYPES, to_opwire

_FIXED = (int, float, complex, str, type(None), torch.dtype, torch.device)
_address = torch.Tensor.data_ptr


class UnrecordableError(TypeError):
    """A replay would not do all that the code does."""


def is_on_device(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == NAME


def is_weight(x: Any) -> bool:
    """A parameter, a buffer, or a tensor given to `torch._dynamo.mark_static_address`."""
    is_static = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return is_static and type(x) in PLAIN_TYPES and is_on_device(x) and not x.is_conj()


class Operands:
    """Two calls with equal keys differ only in what their tensors hold, and where `passed` lie."""

    def __init__(self, weights: Sequence[torch.Tensor], others: Sequence[Any]) -> None:
        self.weights, self.others = weights, others
        self.tensors: list[torch.Tensor] = []
        self.passed: list[Tensor] = []
        described = tuple(map(self._described, others))
        context = self.passed[0].device if self.passed else current_context()
        self.key: Hashable = (
            # The device never uses an address twice, so this tells when a weight is replaced.
            tuple(map(_address, weights)),
            described,
            len({id(x.buffer) for x in self.passed}),
            id(context),
            context.overflow_flag is None,
            modes(),
        )

    @property
    def inputs(self) -> list[torch.Tensor]:
        """All that are on the device."""
        return [*self.weights, *self.tensors]

    def _described(self, x: Any) -> tuple[Any, ...]:
        if isinstance(x, _FIXED):
            return type(x), repr(x)  # which tells 0.0 from -0.0, and finds NaN equal to itself
        if type(x) not in PLAIN_TYPES or x.is_conj() or x.is_neg():
            raise UnrecordableError(f"an input is a {type(x).__name__}, or a lazy conjugate")
        if is_on_device(x):
            self.tensors.append(x)
            self.passed.append(passed := to_opwire(x))
            return passed.layout, x.stride(), x.requires_grad
        if not x.is_cpu or x.ndim or x.requires_grad:
            raise UnrecordableError(f"an input is on {x.device}; move it to {NAME} beforehand")
        return x.dtype, repr(x.item())


def modes() -> Hashable:
    """The thread's settings that change what operators do."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(NAME),
        torch.get_autocast_dtype(NAME),
        torch.get_default_dtype(),
    )
