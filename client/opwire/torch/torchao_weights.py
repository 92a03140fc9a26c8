"""Has linear layers that torchao quantised multiply by their integers, eagerly and compiled.

On a device for which it has no kernel, torchao converts an 8-bit weight to floats at every call.
For 4 bits it hands its zero points to a torch_npu operator that adds them, though they are meant
to be subtracted.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from opwire import nn
from opwire.array_api.catalog import ADAPTERS
from opwire.array_api.tensor import Tensor
from opwire.nn.quantized import reinterpreted
from opwire.prims import dtypes
from opwire.torch.compiling.operands import is_on_device
from opwire.torch.tensors import PLAIN_TYPES


def _product(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    group_size: int,
) -> Tensor:
    bits = 8
    if values.dtype is dtypes.int32:  # whose scales have a row for each group
        bits, values, scales = 4, reinterpreted(values, dtypes.int8), scales.T
        zero_points = None if zero_points is None else zero_points.T
    rows = len(scales) if scales.ndim == 2 else scales.size
    scales = scales.reshape(rows, -1)
    zero_points = None if zero_points is None else zero_points.reshape(rows, -1)
    return nn.quantized_linear(
        x, values, scales, zero_points, bias, bits=bits, group_size=group_size
    )


def _is_weight_only(weight: Any) -> bool:
    """Whether it is a matrix, quantised as a whole or in groups within rows, and no more."""
    options = (
        getattr(weight, name, None) for name in ("act_quant_kwargs", "activation_quantization")
    )
    fits = weight.ndim == 2 and weight.block_size[0] in (1, weight.shape[0])
    return fits and is_on_device(weight.qdata) and all(x is None for x in options)


def _linear(usual: Callable[..., Any], function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    x, weight = named["input"], named["weight"]
    if type(x) is FakeTensor and is_on_device(x):  # Dynamo asks only for the result's shape
        return function(x, x.new_empty(weight.shape))
    if type(x) not in PLAIN_TYPES or not is_on_device(x) or not _is_weight_only(weight):
        return usual(function, types, args, kwargs)
    if (factors := getattr(weight, "act_pre_scale", None)) is not None:
        x = x * factors
    operands = (x, weight.qdata, weight.scale, weight.zero_point, named.get("bias"))
    return ADAPTERS["torch_npu"](_product, (*operands, weight.block_size[1]), {})


def register(quantization: ModuleType) -> None:
    """`quantization` is torchao's module of that name."""
    linear = torch.nn.functional.linear
    for name in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Int4PlainInt32Tensor"):
        kind: Any = getattr(quantization, name, None)
        if usual := getattr(kind, "_TORCH_FN_TABLE", {}).get(kind, {}).get(linear):
            kind.implements_torch_function(linear)(partial(_linear, usual))


def with_plain_inputs(
    module: fx.GraphModule, examples: Sequence[Any], compiled: Callable[..., Callable[..., Any]]
) -> Callable[..., Any]:
    """`compiled(module, examples)`, for a graph that takes the tensors inside torchao's weights."""
    is_quantized = [
        type(x).__module__.startswith("torchao.") and not x.requires_grad for x in examples
    ]
    if not any(is_quantized):
        return compiled(module, examples)
    graph, names = copy.deepcopy(module.graph), {}  # Dynamo goes on using its own
    inputs = graph.find_nodes(op="placeholder")
    for place, (node, x) in enumerate(zip(inputs, examples, strict=True)):
        if is_quantized[place]:
            names[place], attributes = x.__tensor_flatten__()
            with graph.inserting_before(node):
                parts = [graph.placeholder(f"{node.name}_{name}") for name in names[place]]
            build = _builder(type(x), names[place], attributes, x.size(), x.stride())
            with graph.inserting_before(next(y for y in graph.nodes if y.op != "placeholder")):
                node.replace_all_uses_with(graph.call_function(build, tuple(parts)))
            graph.erase_node(node)
            for name in names[place] if isinstance(x, torch.nn.Parameter) else ():
                getattr(x, name)._dynamo_static_input_type = "unguarded"  # so programs capture it

    def plain(inputs: Sequence[Any]) -> list[Any]:
        found: list[Any] = []
        for place, x in enumerate(inputs):
            found += [getattr(x, name) for name in names[place]] if place in names else [x]
        return found

    run = compiled(fx.GraphModule(module, graph), plain(examples))
    return lambda *inputs: run(*plain(inputs))


def _builder(kind: Any, names: list[str], *described: Any) -> Callable[..., Any]:
    def build(*parts: torch.Tensor) -> Any:
        return kind.__tensor_unflatten__(dict(zip(names, parts, strict=True)), *described)

    return build
