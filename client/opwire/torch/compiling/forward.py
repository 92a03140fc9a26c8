"""One recording of PyTorch code, and its replay as a single step of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from opwire.array_api.tensor import Tensor
from opwire.torch.compiling.backward import Backward
from opwire.torch.compiling.effects import without_side_effects
from opwire.torch.compiling.operands import Operands, UnrecordableError, is_on_device
from opwire.torch.compiling.regions import NO_SECOND_DERIVATIVE
from opwire.torch.compiling.saved import Held
from opwire.torch.device import NAME
from opwire.torch.tensors import from_opwire, new_storage, tensor_over, to_opwire
from opwire.transforms.compiling import record

# From the weights and the other inputs to a flat sequence of outputs.
Code: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[Any]], Sequence[Any]]


class _Known(NamedTuple):
    """An output that is one of the inputs, or an earlier output. Both are counted in one run."""

    place: int


class _Result(NamedTuple):
    """An output that the program returns, which may be a view of an input or an earlier result."""

    base: int | None
    requires_grad: bool


class Forward:
    def __init__(self, code: Code, operands: Operands) -> None:
        # These have storages of their own, so a recording never keeps the caller's alive.
        inputs = list(map(_stand_in, operands.inputs))
        weights, passed = inputs[: len(operands.weights)], inputs[len(operands.weights) :]
        captured = {id(to_opwire(x).buffer) for x in weights}
        if any(id(x.buffer) in captured for x in operands.passed):
            raise UnrecordableError("an input shares memory with a weight")
        supply = iter(passed)
        others = [next(supply) if is_on_device(x) else _private(x) for x in operands.others]
        self._backward = Backward(captured)

        def run(*_: Tensor) -> list[Tensor]:
            versions = [x._version for x in inputs]
            with without_side_effects(inputs, others), self._backward.saving():
                outputs = code(weights, others)
            self._written = [n for n, x in enumerate(inputs) if x._version != versions[n]]
            results = self._sort_outputs(inputs, outputs)
            self._checked = self._backward.finish(inputs, results, self._written)
            return [*map(to_opwire, results), *self._backward.take_saved()]

        self._program = record(run, operands.passed)
        for x in passed:
            x.untyped_storage().opwire_buffer = None  # type: ignore[attr-defined]

    @property
    def is_stale(self) -> bool:
        return self._program.context.closed or self._program.is_stale

    def accepts(self, operands: Operands) -> bool:
        return self._program.accepts(operands.passed)

    def replay(self, operands: Operands) -> list[Any]:
        known = operands.inputs
        if self._backward.wanted:
            wanted = [known[place] for place in self._backward.wanted]
            known += _Replay.apply(self, operands, *wanted)  # type: ignore[no-untyped-call]
        else:
            known += self._send(operands)[0]
        return [known[x.place] if type(x) is _Known else x for x in self._outputs]

    def _send(self, operands: Operands) -> tuple[list[torch.Tensor], list[Tensor]]:
        """The results, and what the backward pass needs."""
        values, known = self._program.send(operands.passed), operands.inputs
        if self._written:
            torch.autograd.graph.increment_version([known[place] for place in self._written])
        start = len(known)
        for (base, _), x in zip(self._results, values, strict=False):
            if base is None:
                known.append(from_opwire(x))
            else:
                known.append(known[base].as_strided(x.shape, x.strides, x.offset))
        return known[start:], values[len(self._results) :]

    def _sort_outputs(
        self, inputs: list[torch.Tensor], outputs: Sequence[Any]
    ) -> list[torch.Tensor]:
        known = list(inputs)
        places = {id(x): place for place, x in enumerate(known)}
        owners = {id(to_opwire(x).buffer): place for place, x in enumerate(known)}
        self._outputs: list[Any] = []
        self._results: list[_Result] = []
        for x in outputs:
            if is_on_device(x) and id(x) not in places:
                places[id(x)] = len(known)
                self._results.append(_result(x, known, owners))
                known.append(x)
            elif not is_on_device(x) and not isinstance(x, int | float | str | torch.Size | None):
                kind = f"tensor on {x.device}" if torch.is_tensor(x) else type(x).__name__
                raise UnrecordableError(f"an output is a {kind}; expected tensors on {NAME}")
            self._outputs.append(_Known(places[id(x)]) if is_on_device(x) else x)
        return known[len(inputs) :]


def _result(x: torch.Tensor, known: list[torch.Tensor], owners: dict[int, int]) -> _Result:
    if x.is_conj() or x.is_neg():
        raise UnrecordableError("an output is a lazy conjugate")
    base = owners.setdefault(id(to_opwire(x).buffer), len(known))
    if base == len(known):
        return _Result(None, x.requires_grad)
    if known[base].dtype is not x.dtype or known[base].requires_grad != x.requires_grad:
        raise UnrecordableError("an output is a detached view, or one of another dtype")
    return _Result(base, x.requires_grad)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, operands: Operands, *_: torch.Tensor) -> Any:
        results, ctx.kept = forward._send(operands)
        ctx.backward_pass = forward._backward
        known = operands.inputs + results
        # PyTorch then refuses a second backward, or one after any of these has changed.
        ctx.save_for_backward(*(checked := [known[place] for place in forward._checked]))
        ctx.held = Held(checked)
        described = zip(results, forward._results, strict=True)
        ctx.mark_non_differentiable(*[x for x, result in described if not result.requires_grad])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        _, kept, held = ctx.saved_tensors, ctx.kept, ctx.held
        if kept is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = ctx.held = None
        return None, None, *ctx.backward_pass.replay(kept, grads, held)


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    buffer = to_opwire(x).buffer
    with torch.inference_mode(False):  # so that it counts its writes
        storage = new_storage(x.untyped_storage().nbytes(), buffer)
        stand_in = tensor_over(storage, x.dtype, x.shape, x.stride(), int(x.storage_offset()))
        return stand_in.requires_grad_(x.requires_grad)


def _private(x: Any) -> Any:
    with torch.inference_mode(False):
        return x.clone() if isinstance(x, torch.Tensor) else x
