"""`torch.compile(model, backend="opwire")`, which is also the default for the device's tensors."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwire.torch.aten.fallback import NeedsCpuError
from opwire.torch.aten.gradients import is_observed
from opwire.torch.compiling.cutting import Cut, call_on_cpu
from opwire.torch.compiling.operands import Layouts, Operands, is_on_device, is_weight
from opwire.torch.compiling.programs import Programs
from opwire.torch.compiling.recordable import unknown_calls
from opwire.torch.compiling.regions import make_eager
from opwire.torch.device import NAME
from opwire.torch.torchao_weights import with_plain_inputs
from opwire.transforms.compiling import can_replay

BACKEND = "opwire"

_log = logging.getLogger("opwire.torch")
_UNCOMPILED = "a compiled graph runs operator by operator: %s"
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class _Graph:
    """One of Dynamo's graphs. Whatever cannot be replayed runs operator by operator instead."""

    def __init__(self, module: Any, examples: Sequence[Any]) -> None:
        self._module = module
        places = range(len(examples))
        # A cache is new in each call of `generate`. Were it captured, each would record anew.
        state = _written_state(module, examples)
        self._weights = [n for n in places if is_weight(examples[n]) and n not in state]
        self._others = sorted({*places} - {*self._weights})
        self._programs = Programs()
        self._layouts: Layouts | None = None
        self._cut: Cut | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._cut:
            return self._cut(*inputs)
        # Hooks on saved tensors, such as those of a checkpoint around this call, must see each one.
        if can_replay() and not is_observed() and not _saving_hooks(False):
            fetch = inputs.__getitem__
            try:
                weights, others = [*map(fetch, self._weights)], [*map(fetch, self._others)]
                operands = Operands(weights, others, self._layouts)
                self._layouts = operands.layouts
                forward = self._programs.find(self._run, operands)
            except Exception as error:  # Nothing has run yet. A real error comes again below.
                if isinstance(error, NeedsCpuError) and (call := call_on_cpu(self._module, inputs)):
                    self._cut = Cut(self._module, call, _Graph)
                else:
                    _log.info(_UNCOMPILED, error)
            else:
                if forward:
                    return tuple(forward.replay(operands))
        return (self._cut or self._module.forward)(*inputs)

    def _run(self, weights: Sequence[Any], others: Sequence[Any]) -> Any:
        inputs = dict(zip([*self._weights, *self._others], [*weights, *others], strict=True))
        return self._module.forward(*[inputs[place] for place in sorted(inputs)])


def _written_state(module: Any, examples: Sequence[Any]) -> set[int]:
    """The places of the inputs, other than parameters, that the graph writes to."""
    fakes = [x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder")]
    return {
        place
        for place, (fake, real) in enumerate(zip(fakes, examples, strict=True))
        if is_on_device(fake) and not isinstance(real, torch.nn.Parameter)
        if not fake.is_inference() and fake._version
    }


def uses_device(module: Any) -> bool:
    return any(is_on_device(node.meta.get("example_value")) for node in module.graph.nodes)


def backend(module: Any, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Inductor's modes and options are ignored."""
    make_eager(module)
    if uses_device(module):
        if not (unknown := unknown_calls(module)):
            return with_plain_inputs(module, examples, _Graph)
        _log.info(_UNCOMPILED, f"it calls {', '.join(unknown)}")
    elif any(isinstance(x, torch.nn.Parameter) for x in examples):
        warnings.warn(
            f"torch.compile: the model is not on {NAME}, so it runs in this process, uncompiled; "
            f'to run it in opwire, move it and its inputs with .to("{NAME}")',
            stacklevel=1,
        )
    return module.forward  # type: ignore[no-any-return]
