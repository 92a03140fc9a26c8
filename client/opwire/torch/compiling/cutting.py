"""Cuts one of Dynamo's graphs round a call that runs on the client's CPU."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._functorch.predispatch import _vmap_increment_nesting
from torch.nn.attention import _sdpa_kernel

from opwire.torch.aten.fallback import NeedsCpuError
from opwire.torch.compiling.forward import Forward
from opwire.torch.compiling.operands import Operands

# A part that opened one of these blocks and did not close it would not open it in a replay.
_OPENING_BLOCKS = (_vmap_increment_nesting, _sdpa_kernel)


class _Stepper(fx.Interpreter):
    reached: fx.Node

    def run_node(self, n: fx.Node) -> Any:
        self.reached = n
        return super().run_node(n)


def call_on_cpu(module: Any, inputs: Sequence[Any]) -> fx.Node | None:
    """The first such call, if the graph can be cut there. Recording finds it, and runs nothing."""
    if any(node.target in _OPENING_BLOCKS for node in module.graph.nodes):
        return None
    stepper = _Stepper(module)
    with suppress(Exception):  # a real error comes again when the graph runs
        try:
            Forward(lambda _, given: stepper.run(*given), Operands([], inputs))
        except NeedsCpuError:
            return stepper.reached
    return None


class Cut:
    """Runs a graph as the part before `call`, the call itself, and the part after it.

    `compiled` makes a function of the first or the last part, given its first inputs.
    """

    def __init__(self, module: Any, call: fx.Node, compiled: Callable[..., Any]) -> None:
        *nodes, self._output = module.graph.nodes
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        calls = [node for node in nodes if node.op != "placeholder"]
        start = end = calls.index(call)
        # A program takes no tuple, so the call's results are unpacked with it.
        if not torch.is_tensor(call.meta.get("example_value")):
            end = max([start, *(calls.index(x) for x in call.users if x is not self._output)])
        self._parts = [
            _Part(module, calls[:start], compiled),
            _Part(module, calls[start : end + 1], lambda part, _: part.forward),
            _Part(module, calls[end + 1 :], compiled),
        ]

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for part in self._parts:
            part.run(values)
        return tuple(fx.map_arg(self._output.args[0], values.__getitem__))


class _Part:
    def __init__(self, module: Any, nodes: list[fx.Node], compiled: Callable[..., Any]) -> None:
        inside, graph = set(nodes), fx.Graph()
        used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
        self._inputs = [x for x in used if x not in inside]
        self._outputs = [node for node in nodes if not inside.issuperset(node.users)]
        copies = {x: graph.placeholder(x.name) for x in self._inputs}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[x] for x in self._outputs))
        self._module, self._compiled = fx.GraphModule(module, graph), compiled
        self._function: Callable[..., Any] | None = None if nodes else tuple

    def run(self, values: dict[fx.Node, Any]) -> None:
        inputs = [values[x] for x in self._inputs]
        self._function = self._function or self._compiled(self._module, inputs)
        values.update(zip(self._outputs, self._function(*inputs), strict=True))
