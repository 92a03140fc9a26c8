"""Sorts a call's inputs into what a program captures, what it is passed, and what it fixes."""

from collections.abc import Hashable, Sequence
from itertools import compress
from operator import add, attrgetter, le, mul, not_
from typing import Any

import torch

from opwire.array_api.tensor import Tensor
from opwire.runtime.current import current_context
from opwire.torch.device import NAME
from opwire.torch.tensors import PLAIN_TYPES, bytes_reached, layout_check, to_opwire

_FIXED = (int, float, complex, str, type(None), torch.dtype, torch.device)
_address = torch.Tensor.data_ptr
_offset_of: Any = torch.Tensor.storage_offset
_storage_of = torch.Tensor.untyped_storage
_stored_in, _buffer_of = attrgetter("opwire_buffer"), attrgetter("buffer")
_nbytes_of = attrgetter("layout.nbytes")


class UnrecordableError(TypeError):
    """A replay would not do all that the code does."""


def is_on_device(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == NAME


def is_weight(x: Any) -> bool:
    """A parameter, a buffer, or a tensor given to `torch._dynamo.mark_static_address`."""
    is_static = isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")
    return is_static and type(x) in PLAIN_TYPES and is_on_device(x) and not x.is_conj()


class Layouts:
    """Those of one call's inputs on the device. Later calls that match need no loop over theirs."""

    def __init__(self, others: Sequence[Any]) -> None:
        self.on_device = list(map(_is_passed, others))
        tensors = list(compress(others, self.on_device))
        self._layouts = [to_opwire(x).layout for x in tensors]
        self._itemsizes = [x.dtype.itemsize for x in self._layouts]
        self._reaches = list(map(bytes_reached, self._layouts))
        self._check = layout_check(tensors)
        strides = [(x.stride(), x.requires_grad) for x in tensors]
        self.key = (*self.on_device, *self._layouts, *strides)

    def match(self, others: Sequence[Any]) -> bool:
        return (
            len(others) == len(self.on_device)
            and self._check(*compress(others, self.on_device))
            and not any(map(_is_passed, compress(others, map(not_, self.on_device))))
        )

    def passed(self, tensors: Sequence[torch.Tensor]) -> list[Tensor]:
        """`to_opwire` of each."""
        buffers = list(map(_stored_in, map(_storage_of, tensors)))
        offsets = list(map(_offset_of, tensors))
        ends = map(add, map(mul, offsets, self._itemsizes), self._reaches)
        if all(buffers) and all(self._reaches) and all(map(le, ends, map(_nbytes_of, buffers))):
            return list(map(Tensor, buffers, self._layouts, offsets))
        return list(map(to_opwire, tensors))


class Operands:
    """Two calls with equal keys differ only in what their tensors hold, and where `passed` lie."""

    def __init__(
        self, weights: Sequence[torch.Tensor], others: Sequence[Any], likely: Layouts | None = None
    ) -> None:
        self.weights, self.others = weights, others
        self.layouts = layouts = likely if likely and likely.match(others) else Layouts(others)
        self.tensors: list[torch.Tensor] = list(compress(others, layouts.on_device))
        self.passed = layouts.passed(self.tensors)
        context = self.passed[0].device if self.passed else current_context()
        self.key: Hashable = (
            # The device never uses an address twice, so this tells when a weight is replaced.
            tuple(map(_address, weights)),
            layouts.key,
            tuple(map(_fixed, compress(others, map(not_, layouts.on_device)))),
            len(set(map(_buffer_of, self.passed))),
            id(context),
            context.overflow_flag is None,
            modes(),
        )

    @property
    def inputs(self) -> list[torch.Tensor]:
        """All that are on the device."""
        return [*self.weights, *self.tensors]


def _is_passed(x: Any) -> bool:
    if isinstance(x, _FIXED):
        return False
    if type(x) not in PLAIN_TYPES or x.is_conj() or x.is_neg():
        raise UnrecordableError(f"an input is a {type(x).__name__}, or a lazy conjugate")
    return is_on_device(x)


def _fixed(x: Any) -> tuple[Any, ...]:
    if isinstance(x, _FIXED):
        return type(x), repr(x)  # which tells 0.0 from -0.0, and finds NaN equal to itself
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
