"""Stacks of recurrent layers, in one direction or both."""

from collections.abc import Sequence
from typing import NamedTuple

import opwire.array_api as xp
from opwire.array_api.arguments import real, require_choice
from opwire.array_api.catalog import api
from opwire.array_api.promotion import cast, scalar
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.kdnn.operands import laid_out_as, operand
from opwire.nn.recurrent import recurrent_layer
from opwire.prims.dtypes import bfloat16, float32
from opwire.prims.layout import Shape
from opwire.prims.recurrent import CELLS
from opwire.transforms import vjp

__all__ = ["rnn", "rnn_backward"]

# For each stack of layers, whether its time runs backwards.
_DIRECTIONS = {
    "left2right": (False,),
    "right2left": (True,),
    "bidirectional_concat": (False, True),
    "bidirectional_sum": (False, True),
}
# A tensor's parts along its two leading axes, of layers and directions, in float32.
Parts = list[Tensor]


class _Network(NamedTuple):
    cell: str
    direction: str
    slope: float

    def run(self, x: Tensor, parameters: Sequence[Parts]) -> tuple[Tensor, list[Parts]]:
        """The top layer's output, and the final states."""
        reverses = _DIRECTIONS[self.direction]
        tops, finals = [x] * len(reverses), []
        for place, parts in enumerate(zip(*parameters, strict=True)):
            input_weight, hidden_weight, bias, *initial = parts
            stack = place % len(reverses)
            layer = recurrent_layer(
                tops[stack],
                initial,
                input_weight.reshape(len(input_weight), -1),
                hidden_weight.reshape(len(hidden_weight), -1),
                bias.reshape(-1),
                cell=self.cell,
                reverse=reverses[stack],
                slope=self.slope,
            )
            tops[stack] = layer.states[0]
            finals.append([state.copy() for state in layer.final])
        # Joining copies even one stack's output, so that no result keeps a history in memory.
        top = xp.add(*tops) if self.direction == "bidirectional_sum" else xp.concat(tops, -1)
        return top, [list(kind) for kind in zip(*finals, strict=True)]


def _network(cell_kind: str, direction: str, activation: str, alpha: float) -> _Network:
    require_choice("cell_kind", cell_kind, ("vanilla_rnn", "lstm", "gru", "lbr_gru"))
    require_choice("direction", direction, tuple(_DIRECTIONS))
    if cell_kind != "vanilla_rnn":
        return _Network(cell_kind, direction, 0.0)
    require_choice("activation", activation, ("tanh", "logistic", "relu"))
    return _Network(activation, direction, real("alpha", alpha))


def _optional(x: Tensor, name: str, value: TensorLike | None, shape: Shape) -> Tensor:
    if value is None:
        return xp.broadcast_to(scalar(0, x.dtype, x.buffer.context), shape)
    kinds = {x.dtype, float32} if name == "bias" else {x.dtype}
    return operand(name, value, frozenset(kinds), shape, x)


def _states(
    network: _Network, x: Tensor, shape: Shape, name: str, *values: TensorLike | None
) -> list[Tensor]:
    h, c = values
    if network.cell == "lstm":
        return [_optional(x, name, h, shape), _optional(x, f"{name}_c", c, shape)]
    if c is not None:
        raise ValueError(f"{name}_c is given; expected None unless cell_kind is 'lstm'")
    return [_optional(x, name, h, shape)]


def _operands(
    network: _Network,
    src_layer: TensorLike,
    weights_layer: TensorLike,
    weights_iter: TensorLike,
    bias: TensorLike | None,
    *states: TensorLike | None,
) -> list[Tensor]:
    x = operand("src_layer", src_layer, frozenset({float32, bfloat16}), 3)
    kinds, (_, batch, width) = frozenset({x.dtype}), x.shape
    weights = operand("weights_layer", weights_layer, kinds, 5, x)
    layers, hidden, cell = weights.shape[0], weights.shape[-1], CELLS[network.cell]
    if layers > 1 and width != hidden:
        raise ValueError(
            f"src_layer has {width} channels; expected {hidden}, the hidden size, since "
            f"weights_layer has {layers} layers"
        )
    stacks = (layers, len(_DIRECTIONS[network.direction]))
    return [
        x,
        operand("weights_layer", weights, kinds, (*stacks, width, cell.products, hidden)),
        operand("weights_iter", weights_iter, kinds, (*stacks, hidden, cell.products, hidden), x),
        _optional(x, "bias", bias, (*stacks, cell.blocks, hidden)),
        *_states(network, x, (*stacks, batch, hidden), "src_iter", *states),
    ]


def _parts(x: Tensor) -> Parts:
    x = cast(x, float32)
    return [x[layer, stack] for layer in range(x.shape[0]) for stack in range(x.shape[1])]


def _whole(parts: Parts, like: Tensor) -> Tensor:
    """The inverse of `_parts`. A lone part is not copied."""
    return cast(xp.stack(parts) if len(parts) > 1 else parts[0], like.dtype).reshape(like.shape)


@api("kdnn")
def rnn(
    src_layer: TensorLike,
    weights_layer: TensorLike,
    weights_iter: TensorLike,
    bias: TensorLike | None = None,
    src_iter: TensorLike | None = None,
    src_iter_c: TensorLike | None = None,
    *,
    cell_kind: str,
    direction: str = "left2right",
    activation: str = "tanh",
    alpha: float = 0.0,
) -> tuple[Tensor, ...]:
    """Run L layers in D directions over (T, N, C). Gives dst_layer, dst_iter and an LSTM's c.

    Weights are (L, D, inputs, gates, H), the bias (L, D, gates, H) and states (L, D, N, H); None
    means zeros. The two directions are separate stacks, joined at the top.
    """
    network = _network(cell_kind, direction, activation, alpha)
    x, *parameters = _operands(
        network, src_layer, weights_layer, weights_iter, bias, src_iter, src_iter_c
    )
    top, finals = network.run(cast(x, float32), [*map(_parts, parameters)])
    return laid_out_as(x, top), *map(_whole, finals, parameters[3:])


@api("kdnn")
def rnn_backward(
    src_layer: TensorLike,
    weights_layer: TensorLike,
    weights_iter: TensorLike,
    bias: TensorLike | None,
    src_iter: TensorLike | None,
    src_iter_c: TensorLike | None,
    diff_dst_layer: TensorLike,
    diff_dst_iter: TensorLike | None = None,
    diff_dst_iter_c: TensorLike | None = None,
    *,
    cell_kind: str,
    direction: str = "left2right",
    activation: str = "tanh",
    alpha: float = 0.0,
) -> tuple[Tensor, ...]:
    """The gradient of each tensor that `rnn` takes, in its order, given those of its results."""
    network = _network(cell_kind, direction, activation, alpha)
    x, *parameters = _operands(
        network, src_layer, weights_layer, weights_iter, bias, src_iter, src_iter_c
    )
    state = parameters[3].shape
    channels = state[-1] * (2 if direction == "bidirectional_concat" else 1)
    shape = (*x.shape[:2], channels)
    diff_top = operand("diff_dst_layer", diff_dst_layer, frozenset({x.dtype}), shape, x)
    diff_finals = _states(network, x, state, "diff_dst_iter", diff_dst_iter, diff_dst_iter_c)
    # By parts, so that no layer's gradient is padded to the size of them all.
    _, pullback = vjp(network.run, cast(x, float32), [*map(_parts, parameters)])
    diff_x, diffs = pullback((cast(diff_top, float32), [*map(_parts, diff_finals)]))
    return cast(diff_x, x.dtype), *map(_whole, diffs, parameters)
