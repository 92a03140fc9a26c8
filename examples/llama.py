"""A Llama model, such as SmolLM2, with a paged cache and weights of 16, 8 or 4 bits."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import opwire
from opwire import Tensor, nn

# Tokens in a block of the cache.
BLOCK = 32
# By the weights' bits: how many inputs share a weight's scale, and how many an activation's.
GROUP_SIZES = {8: (None, 64), 4: (32, 32)}
# A prompt is read in pieces of these lengths, so that a few programs serve all prompts.
PIECES = (32, 64, 128, 256)
# Steps that are queued between two reads. The server idles during a read, but a longer burst
# computes more tokens past a sequence's end.
BURST = 8

Linear = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    output: Linear
    mlp_norm: Tensor
    gate_and_up: Linear
    down: Linear


def linear_layer(weight: Tensor, bits: int, *, round_activations: bool) -> Linear:
    if bits == 16:
        return partial(nn.linear, weight=weight)
    group_size, activation_group_size = GROUP_SIZES[bits]
    values, scales, zero_points = nn.quantize_weight(weight, bits, group_size, symmetric=bits == 8)
    return partial(
        nn.quantized_linear,
        weight=values,
        scales=scales,
        zero_points=None if bits == 8 else zero_points,
        bits=bits,
        activation_group_size=activation_group_size if round_activations else None,
    )


class Llama:
    """`config` and `weights` are those of a Hugging Face checkpoint."""

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        bits: int = 16,
        *,
        round_activations: bool = False,
    ) -> None:
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.width, self.eps = config["hidden_size"], config["rms_norm_eps"]
        self.depth = self.width // self.heads
        rates = float(config["rope_theta"]) ** (-np.arange(0, self.depth, 2) / self.depth)
        self.rates = opwire.asarray(np.tile(rates, 2), opwire.float32)

        def linear(*names: str) -> Linear:
            """Layers that have the same input are one product."""
            weight = opwire.concat([weights[f"{name}.weight"] for name in names])
            return linear_layer(weight, bits, round_activations=round_activations)

        def norm(name: str) -> Tensor:
            return weights[f"{name}.weight"].astype(opwire.float32)

        self.layers = [
            Layer(
                norm(f"{layer}.input_layernorm"),
                linear(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                linear(f"{layer}.self_attn.o_proj"),
                norm(f"{layer}.post_attention_layernorm"),
                linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                linear(f"{layer}.mlp.down_proj"),
            )
            for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"]))
        ]
        self.embeddings, self.norm = weights["model.embed_tokens.weight"], norm("model.norm")
        head = self.embeddings if config["tie_word_embeddings"] else weights["lm_head.weight"]
        self.head = linear_layer(head, bits, round_activations=round_activations)

    def new_cache(self, blocks: int) -> list[Tensor]:
        """Each layer's keys and values, as (2, heads, slots, features)."""
        shape = (2, self.kv_heads, blocks * BLOCK, self.depth)
        return [opwire.zeros(shape, self.embeddings.dtype) for _ in self.layers]

    def __call__(
        self, tokens: Tensor, starts: Tensor, tables: Tensor, cache: list[Tensor]
    ) -> Tensor:
        """The last layer's output for (sequences, count) tokens, which are added to the cache.

        Sequence b has `starts[b]` earlier tokens. Row b of `tables` lists its blocks.
        """
        batch, count = tokens.shape
        positions = starts[:, None] + opwire.arange(count)
        slots = opwire.take_along_axis(tables, positions // BLOCK) * BLOCK + positions % BLOCK
        x, lengths = nn.embedding(tokens, self.embeddings), starts + count
        angles = positions.astype(opwire.float32)[..., None, None] * self.rates
        cos, sin = opwire.cos(angles).astype(x.dtype), opwire.sin(angles).astype(x.dtype)
        for layer, stored in zip(self.layers, cache, strict=True):
            qkv = layer.qkv(self.normalized(x, layer.attention_norm))
            qkv = qkv.reshape(batch, count, -1, self.depth)
            qk = rotated(qkv[:, :, : -self.kv_heads], cos, sin)
            stored[0][:, slots] = opwire.moveaxis(qk[:, :, self.heads :], 2, 0)
            stored[1][:, slots] = opwire.moveaxis(qkv[:, :, -self.kv_heads :], 2, 0)
            paged = opwire.moveaxis(stored.reshape(2, self.kv_heads, -1, BLOCK, self.depth), 1, 3)
            mixed = nn.paged_attention(qk[:, :, : self.heads], paged[0], paged[1], tables, lengths)
            x = x + layer.output(mixed.reshape(x.shape))
            both = layer.gate_and_up(self.normalized(x, layer.mlp_norm))
            half = both.shape[-1] // 2
            x = x + layer.down(nn.silu(both[..., :half]) * both[..., half:])
        return x

    def normalized(self, x: Tensor, weight: Tensor) -> Tensor:
        return nn.rms_norm(x, self.width, weight, self.eps)

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self.normalized(x, self.norm)).astype(opwire.float32)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding, which `compile` makes into one call."""
    half = x.shape[-1] // 2
    return x * cos + opwire.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


@dataclass
class Request:
    prompt: list[int]
    most_new: int
    new: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def blocks(self) -> int:
        """How many it can come to fill."""
        return -(-(len(self.prompt) + self.most_new) // BLOCK)


class Decoder:
    """Generates for `batch` requests at once. A finished one gives its place to the next.

    The cache has `blocks` blocks, and one request may fill `longest` of them.
    """

    def __init__(
        self, model: Llama, batch: int, longest: int, blocks: int, temperature: float = 0
    ) -> None:
        # Block 0 takes what is written for padding, for idle places and past a request's end.
        cache, self._free = model.new_cache(1 + blocks), list(range(1, 1 + blocks))
        self._tables = np.zeros((batch, longest + -(-PIECES[-1] // BLOCK)), np.int64)

        def choose(x: Tensor) -> Tensor:
            logits = model.logits(x)
            if temperature:
                return opwire.random.categorical(opwire.nn.softmax(logits / temperature))
            return opwire.argmax(logits, -1)

        @opwire.compile
        def read(tokens: Tensor, starts: Tensor, tables: Tensor, last: Tensor) -> Tensor:
            return choose(opwire.take(model(tokens, starts, tables, cache)[0], last, axis=0))

        @opwire.compile
        def step(tokens: Tensor, starts: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
            return choose(model(tokens[:, None], starts, tables, cache)[:, 0]), starts + 1

        self._read, self.step = read, step

    def read(self, prompt: Sequence[int], table: np.ndarray) -> Tensor:
        """Put a prompt in the cache, and give the token that follows it, without waiting."""
        for start in range(0, len(prompt), PIECES[-1]):
            piece = prompt[start : start + PIECES[-1]]
            padded = np.zeros((1, next(n for n in PIECES if n >= len(piece))), np.int64)
            padded[0, : len(piece)] = piece
            token = self._read(padded, np.array([start]), table[None], np.array([len(piece) - 1]))
        return token

    def generate(self, requests: Sequence[Request], stop: int) -> Iterator[None]:
        """Fill in each request's `new` tokens, up to `stop`. It yields whenever there are more."""
        waiting, batch = deque(requests), len(self._tables)
        running: dict[int, Request] = {}
        tokens = opwire.zeros(batch, opwire.int64)
        while waiting or running:
            for place in sorted({*range(batch)} - {*running})[: len(waiting)]:
                running[place] = request = waiting.popleft()
                self._tables[place, : request.blocks] = [
                    self._free.pop() for _ in range(request.blocks)
                ]
                tokens[place : place + 1] = self.read(request.prompt, self._tables[place])
            lengths = np.zeros(batch, np.int64)
            for place, request in running.items():
                lengths[place] = len(request.prompt) + len(request.new)
            starts, tables, burst = opwire.asarray(lengths), opwire.asarray(self._tables), []
            for _ in range(min(BURST, max(x.most_new - len(x.new) for x in running.values()))):
                burst.append(tokens)
                tokens, starts = self.step(tokens, starts, tables)
            for place, found in enumerate(opwire.stack(burst, axis=1).tolist()):
                if request := running.get(place):
                    request.new += found[: found.index(stop)] if stop in found else found
                    del request.new[request.most_new :]
                    if stop in found or len(request.new) == request.most_new:
                        running.pop(place).is_done = True
                        self._free += self._tables[place, : request.blocks].tolist()
                        self._tables[place] = 0
            yield
