"""One recording of PyTorch code, and its replay as a single step of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from opwire.array_api.tensor import Tensor
from opwire.torch.compiling.backward import Backward
from opwire.torch.compiling.effects import without_side_effects
from opwire.torch.compiling.operands import Operands, UnrecordableError, is_on_device
from opwire.torch.compiling.outputs import Outputs
from opwire.torch.compiling.regions import NO_SECOND_DERIVATIVE
from opwire.torch.compiling.saved import Held
from opwire.torch.tensors import from_opwire, geometry_of, tensor_of, to_opwire
from opwire.transforms.compiling import record

# From the weights and the other inputs to a flat sequence of outputs.
Code: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[Any]], Sequence[Any]]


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
            self._outputs = Outputs(inputs, outputs)
            results = self._outputs.take_results()
            self._differentiable = [x.requires_grad for x in results]
            self._numbers = self._backward.numbers_among(others)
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
        return self._outputs.rebuilt(known)

    def _send(self, operands: Operands) -> tuple[list[torch.Tensor], list[Tensor]]:
        """The results, and what the backward pass needs."""
        values = self._program.send(operands.passed)
        if self._written:
            known = operands.inputs
            torch.autograd.graph.increment_version([known[place] for place in self._written])
        count = len(self._differentiable)
        return list(map(from_opwire, values[:count])), values[count:]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, operands: Operands, *_: torch.Tensor) -> Any:
        results, ctx.kept = forward._send(operands)
        ctx.backward_pass = forward._backward
        known = operands.inputs + results
        # PyTorch then refuses a second backward, or one after any of these has changed.
        ctx.save_for_backward(*(checked := [known[place] for place in forward._checked]))
        ctx.held = Held(checked, {x: operands.others[n] for x, n in forward._numbers.items()})
        described = zip(results, forward._differentiable, strict=True)
        ctx.mark_non_differentiable(*[x for x, has_gradient in described if not has_gradient])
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
        return tensor_of(buffer, geometry_of(x)).requires_grad_(x.requires_grad)


def _private(x: Any) -> Any:
    with torch.inference_mode(False):
        return x.clone() if isinstance(x, torch.Tensor) else x
