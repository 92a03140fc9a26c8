"""An operator beside its PyTorch, and the sizes, operands and formulas that the subjects share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.harness import OPWIRE, Contenders, Finished, normal
from benchmarks.peers.local import PYTORCH, eager

# A prompt's tokens and their features; a decoding step's sequences and their length.
TOKENS, WIDTH, BATCH, CONTEXT = 1024, 4096, 8, 1024
# Heads of queries and of keys, their features, and the tokens in a block of a cache.
HEADS, SHARED, DEPTH, BLOCK = 16, 4, 128, 128
# The features of multi-head latent attention's keys, without and with positions.
LATENT, ROPE = 512, 64
EXPERTS, CHOICES = 32, 4
ROUTED = TOKENS * CHOICES
SCALE = DEPTH**-0.5
# An int8 or 16-bit result may be rounded the other way.
ONE_LEVEL = 1e-2


class Backward(NamedTuple):
    """Autograd's pass back through `forward`, which is itself not timed.

    The operands are each result's gradient, `count` inputs, and any that only the operator takes.
    """

    forward: Callable[..., Any]
    count: int = 1
    results: int = 1

    def contender(self, *arrays: Any) -> Callable[[], Any]:
        grads, rest = [torch.tensor(x) for x in arrays[: self.results]], arrays[self.results :]
        inputs = [torch.tensor(x, requires_grad=True) for x in rest[: self.count]]
        result = self.forward(*inputs)
        return partial(torch.autograd.grad, result, inputs, grads, retain_graph=True)


class Pair(NamedTuple):
    operands: Callable[[], list[Any]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any] | Backward
    tolerance: float = 1e-4

    def contenders(self) -> Contenders:
        arrays, theirs = self.operands(), self.theirs
        peer = theirs.contender if isinstance(theirs, Backward) else partial(eager, theirs)
        return {OPWIRE: Finished(self.ours, *arrays), PYTORCH: peer(*map(_for_torch, arrays))}


def _for_torch(x: Any) -> Any:
    """PyTorch takes no 8-bit floats from NumPy."""
    if isinstance(x, np.ndarray) and x.dtype.name.startswith("float8"):
        return torch.tensor(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
    return x


def written(operator: Callable[..., Any], *places: int) -> Callable[..., Any]:
    """`operator`, giving the operands that it writes to."""

    def call(*operands: Any) -> Any:
        operator(*operands)
        return [operands[place] for place in places]

    return call


def normals(count: int, *shape: int) -> list[np.ndarray]:
    return [normal(*shape, seed=seed) for seed in range(count)]


def tokens(count: int = 1, width: int = WIDTH) -> list[np.ndarray]:
    return normals(count, TOKENS, width)


def integers(high: int, *shape: int, low: int = 0, dtype: Any = np.int64) -> np.ndarray:
    return np.random.default_rng(shape).integers(low, high, shape, dtype)


def distinct(high: int, *shape: int) -> np.ndarray:
    """No row has a number twice."""
    return (
        np.random.default_rng(shape).random((*shape[:-1], high)).argsort()[..., : shape[-1]].copy()
    )


def levels(*shape: int) -> np.ndarray:
    return integers(128, *shape, low=-127, dtype=np.int8)


def positive(*shape: int) -> np.ndarray:
    return (abs(normal(*shape)) + 0.5) / 100


def ends(rows: int) -> np.ndarray:
    return np.bincount(integers(EXPERTS, rows), minlength=EXPERTS).cumsum()


def angles(*shape: int) -> list[np.ndarray]:
    """Cosines and sines of true rotations, which can be repeated in place."""
    turns = np.tile(normal(*shape[:-1], shape[-1] // 2), 2)
    return [np.cos(turns), np.sin(turns)]


def to_int8(x: Any) -> Any:
    return x.round().clamp(-128, 127).to(torch.int8)


def quantize(x: Any) -> Any:
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


def int8_product(x: Any, weight: Any) -> Any:
    """Without VNNI, PyTorch's integer product is a plain loop, and floats are far faster."""
    if torch.cpu.get_capabilities().get("avx512_vnni"):
        return torch._int_mm(x, weight)
    return x.float() @ weight.float()


def rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> Any:
    return F.rms_norm(x, gamma.shape, gamma, epsilon)


def swiglu(x: Any) -> Any:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def interleave_rope(x: Any, cos: Any, sin: Any) -> Any:
    return rope(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)
