"""The backward pass of a recording.

The autograd graph that the recording built is kept, without its tensors. The first backward pass
puts a replay's own in their places, and records what autograd then does.
"""

import threading
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from operator import attrgetter
from typing import Any

import torch

from opwire.array_api.tensor import Tensor
from opwire.torch.aten.table import call_lowering
from opwire.torch.compiling.effects import without_side_effects
from opwire.torch.compiling.operands import UnrecordableError, is_on_device, modes
from opwire.torch.compiling.saved import Held, Saved, Source
from opwire.torch.tensors import from_opwire, to_opwire
from opwire.transforms.compiling import Program, can_replay, record

_MOST_PROGRAMS = 8


class Backward:
    def __init__(self, captured: Collection[int]) -> None:
        """`captured` holds the ids of the weights' buffers."""
        self._captured = captured
        self._saved: list[Saved] = []
        self._sources: dict[Saved, Source] = {}
        # The places of the inputs that have gradients.
        self.wanted: list[int] = []
        self._programs: dict[Hashable, tuple[Program, list[bool]]] = {}
        self._lock = threading.Lock()

    def saving(self) -> AbstractContextManager[None]:
        def pack(x: torch.Tensor) -> Saved:
            saved.append(place := Saved(x))
            return place

        saved = self._saved  # the graph keeps `pack`, which must not keep the graph
        return torch.autograd.graph.saved_tensors_hooks(pack, attrgetter("tensor"))

    def numbers_among(self, others: Sequence[Any]) -> dict[Saved, int]:
        """The saved tensors that are inputs on the CPU, with their places among `others`."""
        places = {id(x): n for n, x in enumerate(others) if torch.is_tensor(x) and x.is_cpu}
        return {x: places[id(x.operand)] for x in self._saved if id(x.operand) in places}

    def finish(
        self, inputs: list[torch.Tensor], results: list[torch.Tensor], written: Sequence[int]
    ) -> list[int]:
        """Take the graph. Returns the places, among the inputs and then the results, it needs."""
        self._results = results
        if not any(x.requires_grad for x in results):
            self._results, self._saved = [], []
            return []
        leaves = _leaves(results)
        self.wanted = [place for place, x in enumerate(inputs) if id(x) in leaves]
        if len(self.wanted) < len(leaves):
            raise UnrecordableError("a tensor that is no input or parameter requires a gradient")
        self._inputs = [inputs[place] for place in self.wanted]
        known = [*inputs, *results]
        owners: dict[int, list[int]] = {}
        for place, x in enumerate(known):
            owners.setdefault(id(to_opwire(x).buffer), []).append(place)
        buffers = {x: id(to_opwire(x.tensor).buffer) for x in self._saved if is_on_device(x.tensor)}
        needed = [owners[buffer] for buffer in set(buffers.values()) & owners.keys()]
        # Autograd leaves this check to whoever saves for it. Inputs count their writes apart.
        if any(place.tensor._version != place.version for place in self._saved) or any(
            sum(n < len(inputs) for n in places) > 1 and not set(places).isdisjoint(written)
            for places in needed
        ):
            raise UnrecordableError("the code writes to a tensor that a gradient may need")
        held = sorted(place for places in needed for place in places if known[place].numel())
        numbers, tensors = {place: n for n, place in enumerate(held)}, [known[n] for n in held]
        for saved, buffer in buffers.items():
            if sharing := [numbers[n] for n in owners.get(buffer, ()) if n in numbers]:
                self._sources[saved] = saved.source(tensors, sharing)
        self._saved = [x for x, buffer in buffers.items() if buffer not in self._captured]
        return held

    def take_saved(self) -> list[Tensor]:
        """What a replay has to keep for its backward pass."""
        saved = [to_opwire(place.tensor) for place in self._saved]
        _fill(dict.fromkeys(self._saved))
        return saved

    def replay(self, kept: list[Tensor], grads: Sequence[Any], held: Held) -> list[Any]:
        lowered = [None if x is None else to_opwire(x) for x in grads]
        arguments = [*kept, *(x for x in lowered if x is not None)]
        layouts = tuple(None if x is None else x.layout for x in lowered)
        key = (layouts, len({id(x.buffer) for x in arguments}), modes())
        moved = {x: held.now(at) for x, at in self._sources.items()} if held.has_moved else {}
        moved |= held.changed_numbers()
        program, present = (None, []) if moved else self._program(key, arguments)
        if program is None:
            gradients = self._gradients(layouts, arguments, moved)
        else:
            supply = iter(program.send(arguments))
            gradients = [next(supply) if is_present else None for is_present in present]
        return [None if x is None else from_opwire(x) for x in gradients]

    def _program(self, key: Any, arguments: list[Tensor]) -> tuple[Program | None, list[bool]]:
        if not can_replay():
            return None, []
        if key not in self._programs and len(self._programs) < _MOST_PROGRAMS:
            with suppress(Exception):  # such as a read. A real error comes again without recording.
                self._programs[key] = self._recorded(key[0], arguments)
        program, present = self._programs.get(key, (None, []))
        return program if program and program.accepts(arguments) else None, present

    def _recorded(self, layouts: Any, arguments: list[Tensor]) -> tuple[Program, list[bool]]:
        if any(id(x.buffer) in self._captured for x in arguments):
            raise UnrecordableError("a gradient shares memory with a weight")
        present: list[bool] = []

        def run(*given: Tensor) -> list[Tensor]:
            with without_side_effects((), ()):
                gradients = self._gradients(layouts, given, {})
            present.extend(x is not None for x in gradients)
            return [x for x in gradients if x is not None]

        return record(run, arguments), present

    def _gradients(
        self, layouts: Any, arguments: Sequence[Tensor], moved: Mapping[Saved, torch.Tensor]
    ) -> Any:
        """Run autograd. Each gradient has its own buffer, since it may be added to in place."""
        given, count = list(map(from_opwire, arguments)), len(self._saved)
        outputs = [x for x, layout in zip(self._results, layouts, strict=True) if layout]
        with self._lock:
            usual = {x: x.tensor for x in (*self._saved, *moved)}
            _fill({**dict(zip(self._saved, given, strict=False)), **moved})
            try:
                gradients = torch.autograd.grad(
                    outputs, self._inputs, given[count:], retain_graph=True, allow_unused=True
                )
            finally:
                _fill(usual)
        lowered = [None if x is None else to_opwire(x) for x in gradients]
        return call_lowering(lambda *_: lowered, given, {})


def _fill(tensors: Mapping[Saved, torch.Tensor | None]) -> None:
    for place, x in tensors.items():
        place.tensor = x


def _leaves(results: Sequence[torch.Tensor]) -> set[int]:
    """The ids of the tensors whose gradients these lead to."""
    found = {id(x) for x in results if x.requires_grad and x.grad_fn is None}
    seen = {x.grad_fn for x in results} - {None}
    waiting: list[Any] = list(seen)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        earlier = {x for x, _ in node.next_functions} - {None} - seen
        seen |= earlier
        waiting += earlier
    return found
