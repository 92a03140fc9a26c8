"""Multi-head attention, and the transformer's layers."""

import copy
import math
from collections.abc import Callable
from typing import Any

import opwire.array_api as xp
from opwire import nn
from opwire.array_api.arguments import require_choice
from opwire.array_api.promotion import cast
from opwire.mindspore.dtype import Type, float32
from opwire.mindspore.functions.random import sequence
from opwire.mindspore.initializers import initializer
from opwire.mindspore.nn.basic import Dropout
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.nn.containers import CellList
from opwire.mindspore.nn.linear import Dense, Weighted
from opwire.mindspore.nn.normalization import LayerNorm
from opwire.mindspore.parameters import Parameter
from opwire.mindspore.tensors import Tensor, lifted
from opwire.prims import dtypes

__all__ = [
    "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
    "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip


def _additive(mask: xp.Tensor, like: xp.Tensor) -> xp.Tensor:
    """True hides a key."""
    return cast(xp.where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool_ else mask, like.dtype)


class MultiheadAttention(Weighted):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        has_bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        if embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: {num_heads} heads do not divide {embed_dim}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        widths = {"q": embed_dim, "k": kdim or embed_dim, "v": vdim or embed_dim}
        is_packed = set(widths.values()) == {embed_dim}

        def add(name: str, wanted: bool, init: str, *shape: int) -> None:
            setattr(self, name, Parameter(initializer(init, shape, dtype)) if wanted else None)

        add("in_proj_weight", is_packed, "xavier_uniform", 3 * embed_dim, embed_dim)
        for letter, width in widths.items():
            add(f"{letter}_proj_weight", not is_packed, "xavier_uniform", embed_dim, width)
        add("in_proj_bias", has_bias, "zeros", 3 * embed_dim)
        for name in ("bias_k", "bias_v"):
            add(name, add_bias_kv, "xavier_normal", 1, 1, embed_dim)
        self.out_proj = Dense(embed_dim, embed_dim, has_bias=has_bias, dtype=dtype)

    def _heads(self, x: xp.Tensor, place: int) -> xp.Tensor:
        """The queries, keys or values, as (batch, head, position, feature)."""
        rows, letter = slice(place * self.embed_dim, (place + 1) * self.embed_dim), "qkv"[place]
        packed, bias = self._value_of("in_proj_weight"), self._value_of("in_proj_bias")
        weight = self._value_of(f"{letter}_proj_weight") if packed is None else packed[rows]
        x = x[None] if x.ndim == 2 else x if self.batch_first else xp.swapaxes(x, 0, 1)
        parts = [y := nn.linear(x, weight, None if bias is None else bias[rows])]
        if place and (extra := self._value_of(f"bias_{letter}")) is not None:
            parts.append(xp.broadcast_to(extra, y[:, :1].shape))
        if place and self.add_zero_attn:
            parts.append(xp.zeros_like(y[:, :1]))
        y = xp.concat(parts, axis=1) if parts[1:] else y
        return xp.swapaxes(y.reshape(*y.shape[:2], self.num_heads, -1), 1, 2)

    @lifted
    def construct(
        self,
        query: xp.Tensor,
        key: xp.Tensor,
        value: xp.Tensor,
        key_padding_mask: xp.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: xp.Tensor | None = None,
        average_attn_weights: bool = True,
    ) -> tuple[xp.Tensor, ...]:
        q, k, v = (self._heads(x, place) for place, x in enumerate((query, key, value)))
        masks = []
        if attn_mask is not None:
            by_head = attn_mask.ndim == 3
            masks.append(attn_mask.reshape(*q.shape[:3], -1) if by_head else attn_mask[None, None])
        if key_padding_mask is not None:
            masks.append(key_padding_mask.reshape(len(q), 1, 1, -1))
        masks = [nn.pad(_additive(x, q), (0, k.shape[2] - x.shape[-1])) for x in masks]
        mask, rate = sum(masks[1:], masks[0]) if masks else None, self.dropout * self.training
        if need_weights or rate:
            scores = q @ k.mT / math.sqrt(q.shape[-1])
            weights = nn.softmax(scores if mask is None else scores + mask)
            y = (weights := nn.dropout(weights, rate, seed=sequence("Dropout"))) @ v
        else:
            y = nn.scaled_dot_product_attention(q, k, v, mask)
        y = xp.swapaxes(y, 1, 2).reshape(len(q), -1, self.embed_dim)
        y = self.out_proj(Tensor.from_opwire(y)).to_opwire()
        y = y[0] if query.ndim == 2 else y if self.batch_first else xp.swapaxes(y, 0, 1)
        if not need_weights:
            return (y,)
        weights = weights.mean(1) if average_attn_weights else weights
        return y, weights[0] if query.ndim == 2 else weights


class _Block(Cell):
    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, batch_first=batch_first, dtype=dtype
            )
            setattr(self, name, attention)
        self.dense1 = Dense(d_model, dim_feedforward, dtype=dtype)
        self.dropout = Dropout(p=dropout)
        self.dense2 = Dense(dim_feedforward, d_model, dtype=dtype)
        for n in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{n}", LayerNorm((d_model,), epsilon=layer_norm_eps, dtype=dtype))
        if isinstance(activation, str):
            require_choice("activation", activation, ("relu", "gelu"))
        self.activation, self.norm_first = activation, norm_first

    def _residual(self, x: Any, norm: Cell, branch: Callable[[Any], Any]) -> Any:
        if self.norm_first:
            return x + self.dropout(branch(norm(x)))
        return norm(x + self.dropout(branch(x)))

    def _attend_to_self(self, x: Any, mask: Any, padding: Any) -> Any:
        attend = self.self_attn
        return self._residual(x, self.norm1, lambda y: attend(y, y, y, padding, False, mask)[0])

    def _feed_forward(self, x: Any) -> Any:
        named = isinstance(self.activation, str)
        activation = lifted(getattr(nn, self.activation)) if named else self.activation
        return self.dense2(self.dropout(activation(self.dense1(x))))


class TransformerEncoderLayer(_Block):
    _attentions = ("self_attn",)

    def construct(self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None) -> Any:
        x = self._attend_to_self(src, src_mask, src_key_padding_mask)
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Block):
    _attentions = ("self_attn", "multihead_attn")

    def construct(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
    ) -> Any:
        x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask)
        rest = memory, memory, memory_key_padding_mask, False, memory_mask
        x = self._residual(x, self.norm2, lambda y: self.multihead_attn(y, *rest)[0])
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Cell):
    _input: str

    def _fill(self, layer: Cell, num_layers: int, norm: Cell | None) -> None:
        self.layers = CellList([copy.deepcopy(layer) for _ in range(num_layers)])
        self.num_layers, self.norm = num_layers, norm

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        x, *rest = args or [kwargs.pop(self._input)]
        for layer in self.layers:
            x = layer(x, *rest, **kwargs)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    _input = "src"

    def __init__(self, encoder_layer: Cell, num_layers: int, norm: Cell | None = None) -> None:
        super().__init__()
        self._fill(encoder_layer, num_layers, norm)


class TransformerDecoder(_Stack):
    _input = "tgt"

    def __init__(self, decoder_layer: Cell, num_layers: int, norm: Cell | None = None) -> None:
        super().__init__()
        self._fill(decoder_layer, num_layers, norm)


class Transformer(Cell):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Any = "relu",
        custom_encoder: Cell | None = None,
        custom_decoder: Cell | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        dtype: Type = float32,
    ) -> None:
        super().__init__()

        def stack(kind: Any, block: Any, count: int) -> Any:
            settings = dropout, activation, layer_norm_eps, batch_first, norm_first, dtype
            norm = LayerNorm((d_model,), epsilon=layer_norm_eps, dtype=dtype)
            return kind(block(d_model, nhead, dim_feedforward, *settings), count, norm)

        self.encoder = custom_encoder or stack(
            TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = custom_decoder or stack(
            TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        for x in self.get_parameters():
            if x.ndim > 1:
                x.set_data(initializer("xavier_uniform", x.shape, x.dtype))

    def construct(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
    ) -> Any:
        memory = self.encoder(src, src_mask, src_key_padding_mask)
        paddings = tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, tgt_mask, memory_mask, *paddings)
