"""Recurrent layers, and their single steps."""

import math
from typing import Any

import opwire.array_api as xp
from opwire.array_api.arguments import at_least, require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import Type, float32
from opwire.mindspore.initializers import Uniform, initializer
from opwire.mindspore.nn.basic import Dropout
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.simple import require_rank
from opwire.mindspore.parameters import Parameter, ParameterTuple
from opwire.mindspore.tensors import Tensor, lifted, unwrapped
from opwire.nn.recurrent import Unrolled, recurrent_layer
from opwire.prims.recurrent import CELLS

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Cell):
    _kind = "tanh"

    def __init__(
        self, input_size: int, hidden_size: int, has_bias: bool, nonlinearity: str
    ) -> None:
        super().__init__()
        self.input_size = at_least(1, f"{self.cls_name}: input_size", input_size)
        self.hidden_size = at_least(1, f"{self.cls_name}: hidden_size", hidden_size)
        self.has_bias = has_bias
        require_choice("nonlinearity", nonlinearity, ("tanh", "relu")[: 1 + (self._kind == "tanh")])
        if nonlinearity == "relu":
            self._kind = "relu"

    def _new_weights(self, inputs: int, dtype: Type, suffix: str = "") -> list[Parameter]:
        rows, spread = (
            CELLS[self._kind].products * self.hidden_size,
            1 / math.sqrt(self.hidden_size),
        )
        shapes = [(rows, inputs), (rows, self.hidden_size), *[(rows,)] * 2 * self.has_bias]
        return [
            Parameter(initializer(Uniform(spread), shape, dtype), name + suffix)
            for name, shape in zip(_NAMES, shapes, strict=False)
        ]

    def _unroll(self, x: xp.Tensor, states: Any, weights: Any, **options: Any) -> Unrolled:
        w_ih, w_hh, *biases = unwrapped(list(weights))
        outer, inner = biases or [xp.zeros_like(w_ih[:, 0])] * 2
        bias, is_gru = outer + inner, self._kind == "lbr_gru"
        if is_gru:  # The reset gate scales the candidate's second bias, so that stays apart.
            gates = 2 * self.hidden_size
            bias = xp.concat([bias[:gates], outer[gates:], inner[gates:]])
        return recurrent_layer(
            x, states, w_ih.T, w_hh.T, bias, cell=self._kind, reset_first=is_gru, **options
        )

    def _states(self, hx: Any) -> list[xp.Tensor]:
        return list(hx) if self._kind == "lstm" else [hx]

    def _result(self, states: list[xp.Tensor], x: xp.Tensor) -> Any:
        found = tuple(cast(state, x.dtype) for state in states)
        return found if self._kind == "lstm" else found[0]


class _Step(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        has_bias: bool = True,
        nonlinearity: str = "tanh",
        dtype: Type = float32,
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, nonlinearity)
        for weight in self._new_weights(input_size, dtype):
            setattr(self, weight.name, weight)

    @lifted
    def construct(self, x: xp.Tensor, hx: Any) -> Any:
        require_rank(self, x.shape, 2)
        weights = [getattr(self, name) for name in _NAMES[: 4 if self.has_bias else 2]]
        return self._result(self._unroll(x[None], self._states(hx), weights).final, x)


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        has_bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: Type = float32,
        *,
        nonlinearity: str = "tanh",
    ) -> None:
        super().__init__(input_size, hidden_size, has_bias, nonlinearity)
        self.num_layers, self.batch_first = at_least(1, "num_layers", num_layers), batch_first
        self.dropout, self.dropout_op = dropout, Dropout(p=dropout)
        self.bidirectional, suffixes = bidirectional, ("", "_reverse")[: 1 + bidirectional]
        rows = [
            self._new_weights(
                hidden_size * len(suffixes) if n else input_size, dtype, f"_l{n}{end}"
            )
            for n in range(num_layers)
            for end in suffixes
        ]
        lists = [*map(ParameterTuple, zip(*rows, strict=True)), (), ()]
        self.w_ih_list, self.w_hh_list, self.b_ih_list, self.b_hh_list = lists[:4]

    @lifted
    def construct(self, x: xp.Tensor, hx: Any = None, seq_length: xp.Tensor | None = None) -> Any:
        require_rank(self, x.shape, 3)
        y, directions, mask = (
            xp.swapaxes(x, 0, 1) if self.batch_first else x,
            1 + self.bidirectional,
            None,
        )
        shape = (self.num_layers * directions, y.shape[1], self.hidden_size)
        zeros = xp.zeros(shape, x.dtype, device=x.device)
        initial = [zeros] * CELLS[self._kind].states if hx is None else self._states(hx)
        if any(state.shape != shape for state in initial):
            raise ValueError(f"{self.cls_name}: hx has shape {initial[0].shape}; expected {shape}")
        if seq_length is not None:
            mask = (xp.arange(len(y), device=x.device)[:, None] < seq_length)[..., None]
        lists = [x for x in (self.w_ih_list, self.w_hh_list, self.b_ih_list, self.b_hh_list) if x]
        finals = []
        for layer in range(self.num_layers):
            if layer:
                y = self.dropout_op(Tensor.from_opwire(y)).to_opwire()
            runs = [
                self._unroll(
                    y,
                    [h[n] for h in initial],
                    [w[n] for w in lists],
                    mask=mask,
                    reverse=n % directions > 0,
                )
                for n in range(layer * directions, (layer + 1) * directions)
            ]
            y = xp.concat([run.states[0] for run in runs], axis=2)
            y = y if mask is None else xp.where(mask, y, 0)
            finals += [run.final for run in runs]
        y = cast(xp.swapaxes(y, 0, 1) if self.batch_first else y, x.dtype)
        return y, self._result([xp.stack(kind) for kind in zip(*finals, strict=True)], x)


class RNNCell(_Step):
    pass


class LSTMCell(_Step):
    _kind = "lstm"


class GRUCell(_Step):
    _kind = "lbr_gru"


class RNN(_Layers):
    pass


class LSTM(_Layers):
    _kind = "lstm"


class GRU(_Layers):
    _kind = "lbr_gru"
