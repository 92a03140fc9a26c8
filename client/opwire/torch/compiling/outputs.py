"""Sorts a graph's outputs into results, which a program makes, and views, which the caller does.

Autograd refuses a write to a view that was made inside a custom function, as a replay is one.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from opwire.torch.compiling.operands import UnrecordableError, is_on_device
from opwire.torch.device import NAME
from opwire.torch.tensors import to_opwire


class _Known(NamedTuple):
    """A place among the inputs, then the results, then the views."""

    place: int


class _View(NamedTuple):
    base: int
    shape: torch.Size
    strides: tuple[int, ...]
    # From the start of the base.
    offset: int


class Outputs:
    def __init__(self, inputs: list[torch.Tensor], outputs: Sequence[Any]) -> None:
        for x in outputs:
            _require_replayable(x)
        places = {id(x): place for place, x in enumerate(inputs)}
        new = list({id(x): x for x in outputs if is_on_device(x) and id(x) not in places}.values())
        sharers = Counter(map(_memory, [*inputs, *new]))
        known, owners = list(inputs), {_memory(x): x for x in inputs}
        views = []
        for x in new:
            # Gradients pass between views by way of their base, even if it is not returned.
            has_base = x.requires_grad and x._base is not None and sharers[_memory(x)] > 1
            base: Any = x._base if has_base else x
            if id(base) not in places and owners.setdefault(_memory(x), base) is base:
                places[id(base)] = len(known)
                known.append(base)
            if id(x) not in places:
                views.append((x, base if id(base) in places else owners[_memory(x)]))
        self._views = [_view(x, base, places[id(base)]) for x, base in views]
        places |= {id(x): len(known) + n for n, (x, _) in enumerate(views)}
        self._outputs = [_Known(places[id(x)]) if is_on_device(x) else x for x in outputs]
        self._results = known[len(inputs) :]

    def take_results(self) -> list[torch.Tensor]:
        results, self._results = self._results, []
        return results

    def rebuilt(self, known: list[torch.Tensor]) -> list[Any]:
        """The outputs, given a replay's inputs and results."""
        for place, shape, strides, offset in self._views:
            base = known[place]
            known.append(base.as_strided(shape, strides, base.storage_offset() + offset))
        return [known[x.place] if type(x) is _Known else x for x in self._outputs]


def _memory(x: torch.Tensor) -> int:
    return id(to_opwire(x).buffer)


def _require_replayable(x: Any) -> None:
    if not is_on_device(x):
        if not isinstance(x, int | float | str | torch.Size | None):
            kind = f"tensor on {x.device}" if torch.is_tensor(x) else type(x).__name__
            raise UnrecordableError(f"an output is a {kind}; expected tensors on {NAME}")
    elif x.is_conj() or x.is_neg():
        raise UnrecordableError("an output is a lazy conjugate")


def _view(x: torch.Tensor, base: torch.Tensor, place: int) -> _View:
    if base.dtype is not x.dtype or base.requires_grad != x.requires_grad:
        raise UnrecordableError("an output is a detached view, or one of another dtype")
    if x.requires_grad and not _is_plain_view(x, base):
        raise UnrecordableError("an output is a view whose gradient is not that of its elements")
    return _View(place, x.shape, x.stride(), int(x.storage_offset() - base.storage_offset()))


def _is_plain_view(x: torch.Tensor, base: torch.Tensor) -> bool:
    node: Any = x.grad_fn
    if x._base is not base or to_opwire(base).layout.overlaps_itself():
        return False
    if (node is None) == torch.is_grad_enabled():  # it was made in another mode than the caller's
        return False
    while node is not None and node is not base.grad_fn and not hasattr(node, "variable"):
        if isinstance(node, BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return True
