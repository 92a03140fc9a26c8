"""ResNet-50 and a step of GPT-2 as plain functions of transformers' weights.

`F` is `opwire.nn` or `torch.nn.functional`, so that both run the same code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opwire

Weights = dict[str, Any]

FIRST_TOKEN = 464


def resnet50(F: Any, weights: Weights, x: Any) -> Any:  # noqa: N803
    def layer(x: Any, name: str, stride: int = 1) -> Any:
        kernel = weights[f"resnet.{name}.convolution.weight"]
        parts = ("running_mean", "running_var", "weight", "bias")
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(x, *(weights[f"resnet.{name}.normalization.{part}"] for part in parts))

    x = F.max_pool2d(F.relu(layer(x, "embedder.embedder", 2)), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            shortcut = x if block else layer(x, f"{name}.shortcut", stride)
            x = F.relu(layer(F.relu(layer(x, f"{name}.layer.0")), f"{name}.layer.1", stride))
            x = F.relu(layer(x, f"{name}.layer.2") + shortcut)
    return F.linear(x.mean((2, 3)), weights["classifier.1.weight"], weights["classifier.1.bias"])


def gpt2_step(F: Any, weights: Weights, cache: Any, places: Any, token: Any, position: Any) -> Any:  # noqa: N803
    """The next token. `cache` is (12 layers, 2, 12 heads, places, 64), and the rest are (1,)."""

    def norm(x: Any, name: str) -> Any:
        return F.layer_norm(x, (768,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def affine(x: Any, name: str) -> Any:
        return F.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    table, seen = weights["transformer.wte.weight"], (places <= position)[None]
    x = table[token] + weights["transformer.wpe.weight"][position]
    for number, held in enumerate(cache):
        name = f"transformer.h.{number}"
        heads = affine(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn").reshape(3, 12, 1, 64)
        held[:, :, position] = heads[1:]
        mixed = F.scaled_dot_product_attention(heads[:1], held[:1], held[1:], seen)
        x = x + affine(mixed.reshape(1, 768), f"{name}.attn.c_proj")
        wide = F.gelu(affine(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate="tanh")
        x = x + affine(wide, f"{name}.mlp.c_proj")
    return F.linear(norm(x, "transformer.ln_f"), table).argmax(-1)


def decoded(step: Callable[[int, int], Any], count: int) -> np.ndarray:
    """Each token is read before the next step."""
    tokens = [FIRST_TOKEN]
    for position in range(count):
        tokens.append(step(tokens[-1], position).item())
    return np.array([tokens])


def uploaded(model: Any) -> Weights:
    return {name: opwire.asarray(x.numpy(force=True)) for name, x in model.state_dict().items()}


def compiled_resnet50(model: Any) -> Callable[[Any], np.ndarray]:
    """From an image to its logits, for transformers' `model`."""
    forward = opwire.compile(partial(resnet50, opwire.nn, uploaded(model)))
    return lambda image: forward(opwire.asarray(image)).numpy()


def compiled_gpt2(model: Any, count: int) -> Callable[[], np.ndarray]:
    """Makes `count` tokens."""
    held = opwire.zeros((12, 2, 12, count, 64), opwire.float32), opwire.arange(count)
    step = opwire.compile(partial(gpt2_step, opwire.nn, uploaded(model), *held))
    return partial(decoded, lambda *pair: step(*opwire.asarray(pair)[:, None]), count)
