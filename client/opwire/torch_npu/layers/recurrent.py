"""The LSTM and GRU layers."""

from typing import Any

import opwire.array_api as xp
from opwire import prims
from opwire.array_api.dispatch import bind
from opwire.array_api.promotion import tensor
from opwire.array_api.tensor import Tensor, TensorLike
from opwire.nn.recurrent import recurrent_layer
from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire.torch_npu.operands import shaped, wide_as
from opwire.torch_npu.signatures import operator
from opwire.transforms import stop_gradient

__all__ = ["npu_gru", "npu_lstm"]


def _require_one_plain_layer(
    num_layers: int, dropout: float, bidirectional: bool, batch_first: bool
) -> None:
    for name, value, wanted in (
        ("num_layers", num_layers, 1),
        ("dropout", dropout, 0),
        ("bidirectional", bidirectional, False),
        ("batch_first", batch_first, False),
    ):
        if value != wanted:
            raise ValueError(f"{name} is {value!r}; expected {wanted}")


def _state(x: Tensor, name: str, value: TensorLike, hidden: int | str) -> Tensor:
    state = tensor(value, x)
    if state.ndim == 3:
        return wide_as(x, name, state, 1, x.shape[1], hidden)[0]
    return wide_as(x, name, state, x.shape[1], hidden)


def _step_mask(x: Tensor, value: TensorLike, hidden: int) -> Tensor:
    mask, (steps, batch, _) = tensor(value, x), x.shape
    if mask.ndim != 1:
        kinds = dtypes.BOOLEAN | dtypes.REAL
        return shaped("seq_mask", mask, steps, batch, hidden, kinds=kinds) != 0
    lengths = shaped("seq_mask", mask, batch, kinds=dtypes.INTEGRAL)
    return (xp.arange(steps, device=x.device)[:, None] < lengths)[..., None]


def _fresh(dtype: DType, *views: Tensor) -> Any:
    return tuple(bind(prims.cast, view, dtype=dtype) for view in views)


@operator(spelled={"x": "input", "seqMask": "seq_mask"})
def npu_lstm(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    seq_mask: TensorLike,
    h: TensorLike,
    c: TensorLike,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    flag_seq: bool,
    direction: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """One LSTM layer over `input` (T, B, I). Gives y, h, c, i, j, f, o and tanh(c), each (T, B, H).

    `weight` is (I + H, 4H), with column blocks i, f, j, o. With `flag_seq`, `seq_mask` is a
    (T, B, H) mask or (B,) lengths, and a masked step keeps h and c and gives y = 0. `direction`
    runs time backwards. First derivatives pass through the first three results.
    """
    _require_one_plain_layer(num_layers, dropout, bidirectional, batch_first)
    input = shaped("input", input, "T", "B", "I")
    h = _state(input, "h", h, "H")
    width, hidden = input.shape[2], h.shape[1]
    weight = wide_as(input, "weight", weight, width + hidden, 4 * hidden)
    mask = _step_mask(input, seq_mask, hidden) if flag_seq else None
    (h, c), _, gates = recurrent_layer(
        input,
        [h, _state(input, "c", c, hidden)],
        weight[:width],
        weight[width:],
        wide_as(input, "bias", bias, 4 * hidden),
        cell="lstm",
        mask=mask,
        reverse=bool(direction),
    )
    y = h if mask is None else xp.where(mask, h, 0)
    i, f, j, o = xp.unstack(gates, axis=2)
    return _fresh(input.dtype, y, h, c, i, j, f, o, xp.tanh(stop_gradient(c)))  # type: ignore[no-any-return]


@operator()
def npu_gru(
    input: TensorLike,
    hx: TensorLike,
    weight_input: TensorLike,
    weight_hidden: TensorLike,
    bias_input: TensorLike,
    bias_hidden: TensorLike,
    seq_length: TensorLike,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """One GRU layer on `input` (T, B, I). Gives y, h, z, r, n and h's term of n, each (T, B, H).

    The weights are (I, 3H) and (H, 3H), with column blocks r, z, n. Results have the dtype of
    `bias_input`, and derivatives pass through the first two. `seq_length` is ignored.
    """
    _require_one_plain_layer(num_layers, dropout, bidirectional, batch_first)
    x = shaped("input", input, "T", "B", "I")
    h = _state(x, "hx", hx, "H")
    hidden = h.shape[1]
    bias_input = tensor(bias_input, x)
    outer = wide_as(x, "bias_input", bias_input, 3 * hidden)
    inner = wide_as(x, "bias_hidden", bias_hidden, 3 * hidden)
    gating, candidate = slice(2 * hidden), slice(2 * hidden, None)
    (h,), _, gates = recurrent_layer(
        x,
        [h],
        wide_as(x, "weight_input", weight_input, x.shape[2], 3 * hidden),
        wide_as(x, "weight_hidden", weight_hidden, hidden, 3 * hidden),
        xp.concat([outer[gating] + inner[gating], outer[candidate], inner[candidate]]),
        cell="lbr_gru",
        reset_first=True,
    )
    reset, update, new, hidden_new = xp.unstack(gates, axis=2)
    return _fresh(bias_input.dtype, h, h, update, reset, new, hidden_new)  # type: ignore[no-any-return]
