"""The tensors that autograd saves, and what becomes of them when the caller moves one."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opwire.torch.tensors import tensor_over

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride
_start = torch.UntypedStorage.data_ptr


class Saved:
    """The place of one tensor that autograd saves."""

    def __init__(self, x: torch.Tensor) -> None:
        self.tensor: Any = x.detach()
        self.version = x._version
        # Of an operand, autograd keeps the very tensor, and so follows `x.data = ...`. Of an
        # operator's own result it keeps only the memory.
        newest = torch._C._autograd._get_sequence_nr() - 1
        is_result = x.grad_fn is not None and x.grad_fn._sequence_nr() == newest
        self._operand = None if is_result else weakref.ref(x)

    @property
    def operand(self) -> torch.Tensor | None:
        return None if self._operand is None else self._operand()

    def source(self, held: Sequence[torch.Tensor], sharing: Sequence[int]) -> "Source":
        """`sharing` has the places, among the tensors `held`, of those with this one's memory."""
        x, operand = self.tensor, self.operand
        place = next((n for n in sharing if held[n] is operand), sharing[0])
        start = (
            x.storage_offset() * x.itemsize - held[place].storage_offset() * held[place].itemsize
        )
        return Source(place, held[place] is operand, x.dtype, x.shape, x.stride(), int(start))


class Source(NamedTuple):
    """Where a saved tensor lies in the memory of one that the caller has too."""

    place: int
    is_that_tensor: bool
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    # In bytes, from the start of the caller's tensor.
    start: int


class Held:
    """The caller's tensors that one backward pass will read, and where they lay in the forward."""

    def __init__(self, tensors: Sequence[torch.Tensor], numbers: dict[Saved, torch.Tensor]) -> None:
        """`numbers` are tensors on the CPU, whose values the programs have as constants."""
        self._numbers = [(place, x, x.item()) for place, x in numbers.items()]
        # Weakly, since a result refers to this in turn.
        self._tensors = list(map(weakref.ref, tensors))
        self._storages = list(map(torch.Tensor.untyped_storage, tensors))
        self._starts = list(map(_start, self._storages))
        self._addresses = list(map(_address, tensors))
        self._strides = list(map(_strides, tensors))

    @property
    def has_moved(self) -> bool:
        """Whether `x.data = ...` or a storage's `resize_` has given any of them other memory."""
        before = zip(self._tensors, self._addresses, self._strides, strict=True)
        for tensor, address, strides in before:
            if (x := tensor()) is not None and (_address(x) != address or _strides(x) != strides):
                return True
        return list(map(_start, self._storages)) != self._starts

    def changed_numbers(self) -> dict[Saved, torch.Tensor]:
        return {place: x for place, x, before in self._numbers if x.item() != before}

    def now(self, source: Source) -> torch.Tensor:
        """What uncompiled code would find in the place of a saved tensor."""
        place, dtype = source.place, source.dtype
        if source.is_that_tensor and (x := self._tensors[place]()) is not None:
            return x.detach()
        storage = self._storages[place]
        offset = (self._addresses[place] - self._starts[place] + source.start) // dtype.itemsize
        return tensor_over(storage, dtype, source.shape, source.strides, offset)
