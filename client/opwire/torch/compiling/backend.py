"""`torch.compile(model, backend="opwire")`, which is also the default for the device's tensors."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch

from opwire.array_api.conversion import asarray
from opwire.torch.aten.gradients import is_observed
from opwire.torch.compiling.operands import Operands, is_on_device, is_weight
from opwire.torch.compiling.programs import Programs
from opwire.torch.compiling.recordable import unknown_calls
from opwire.torch.compiling.regions import keep_functions_out_of_transforms, make_eager
from opwire.torch.device import NAME
from opwire.torch.frames import never_compiled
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
        self._weights = [place for place in places if is_weight(examples[place])]
        self._others = sorted({*places} - {*self._weights})
        self._programs = Programs()

    def __call__(self, *inputs: Any) -> Any:
        # Hooks on saved tensors, such as those of a checkpoint around this call, must see each one.
        if can_replay() and not is_observed() and not _saving_hooks(False):
            fetch = inputs.__getitem__
            try:
                operands = Operands([*map(fetch, self._weights)], [*map(fetch, self._others)])
                forward = self._programs.find(self._run, operands)
            except Exception as error:  # Nothing has run yet. A real error comes again below.
                _log.info(_UNCOMPILED, error)
            else:
                if forward:
                    return tuple(forward.replay(operands))
        return self._module.forward(*inputs)

    def _run(self, weights: Sequence[Any], others: Sequence[Any]) -> Any:
        inputs = dict(zip([*self._weights, *self._others], [*weights, *others], strict=True))
        return self._module.forward(*[inputs[place] for place in sorted(inputs)])


def _uses_device(module: Any) -> bool:
    return any(is_on_device(node.meta.get("example_value")) for node in module.graph.nodes)


def backend(module: Any, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Inductor's modes and options are ignored."""
    make_eager(module)
    if _uses_device(module):
        if not (unknown := unknown_calls(module)):
            return _Graph(module, examples)
        _log.info(_UNCOMPILED, f"it calls {', '.join(unknown)}")
    elif any(isinstance(x, torch.nn.Parameter) for x in examples):
        warnings.warn(
            f"torch.compile: the model is not on {NAME}, so it runs in this process, uncompiled; "
            f'to run it in opwire, move it and its inputs with .to("{NAME}")',
            stacklevel=1,
        )
    return module.forward  # type: ignore[no-any-return]


@cache
def _join_dynamo() -> None:
    dynamo: Any = torch._dynamo
    dynamo.register_backend(backend, name=BACKEND)
    keep_functions_out_of_transforms()
    # A draw from a generator ends a graph, but Dynamo knows only the exact class.
    builder = dynamo.variables.builder.VariableBuilder
    builder._type_dispatch()[type(torch.Generator(NAME))] = builder.wrap_user_defined
    # A call of opwire's own ends a graph. All public functions have one code object, a wrapper's.
    never_compiled(asarray)
    for package in ("opwire", "opwire_service", "opwire_kernels"):
        dynamo.trace_rules.add(package)
    dynamo.trace_rules.clear_lru_cache()


def register() -> None:
    usual_compile = torch.compile
    default: Any = torch._TorchCompileInductorWrapper
    inductor = default.__call__

    @wraps(usual_compile)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        _join_dynamo()  # not before now, since it takes seconds to import
        return usual_compile(*args, **kwargs)

    def by_device(self: Any, module: Any, examples: Sequence[Any], **options: Any) -> Any:
        if _uses_device(module):
            return backend(module, examples)
        return inductor(self, module, examples, **options)

    vars(torch)["compile"] = compile_
    default.__call__ = by_device
