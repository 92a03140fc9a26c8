"""The families of problems, and how each draws its shapes, axes, layouts and dtypes."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

FLOATS = (*[torch.float32] * 5, torch.bfloat16, torch.bfloat16, torch.float16, torch.float64)
NUMBERS = (*FLOATS, torch.int32, torch.int64)
LAYER_FLOATS = (torch.float32, torch.float32, torch.bfloat16)


class Problem(NamedTuple):
    name: str
    function: Callable[..., Any]
    # After the first, those that a model would hold as weights come last.
    operands: tuple[torch.Tensor, ...]
    weights: int = 0
    multiply_adds: int = 0


class Draw(random.Random):
    def extent(self, least: float, most: float) -> int:
        """Uniform in its logarithm."""
        return round(math.exp(self.uniform(math.log(least), math.log(max(most, least)))))

    def shape(self, ranks: tuple[int, int] = (1, 5), most: float = 1.2e7) -> list[int]:
        """With 0.3 million elements or more, and extents from 2."""
        rank, left = self.randint(*ranks), self.extent(3e5, most)
        shape = []
        for others in reversed(range(1, rank)):
            shape.append(self.extent(2, left / 2**others))
            left = max(left // shape[-1], 2)
        return self.sample([*shape, left], rank)

    def dense(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(self.getrandbits(32)))
        return (values if dtype.is_floating_point else values * 100).to(dtype)

    def tensor(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        """One in four has its axes in another order in memory."""
        axes = range(len(shape))
        order = self.sample(axes, len(axes)) if self.random() < 0.25 else list(axes)
        x = self.dense([shape[axis] for axis in order], dtype)
        return x.permute([order.index(axis) for axis in axes])

    def image(self, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        layout = torch.channels_last if self.random() < 0.3 else torch.contiguous_format
        return self.dense(shape, dtype).contiguous(memory_format=layout)

    def image_shape(self) -> list[int]:
        total, batch, channels = self.extent(3e5, 8e6), self.extent(1, 32), self.extent(3, 512)
        height = max(round(math.sqrt(total / batch / channels) * self.uniform(0.7, 1.4)), 7)
        return [batch, channels, height, max(total // (batch * channels * height), 7)]

    def named(self, functions: dict[str, Any]) -> tuple[str, Any]:
        return self.choice(list(functions.items()))


def _torch(names: str) -> dict[str, Any]:
    return {name: getattr(torch, name, None) or getattr(F, name) for name in names.split()}


def unary(draw: Draw) -> Problem:
    name, function = draw.named(_torch("abs erf exp gelu neg relu sigmoid silu sin softplus tanh"))
    return Problem(name, function, (draw.tensor(draw.shape(), draw.choice(FLOATS)),))


def binary(draw: Draw) -> Problem:
    name, function = draw.named(_torch("add div lt maximum mul sub"))
    shape, dtype = draw.shape(), draw.choice(FLOATS if name == "div" else NUMBERS)
    other = [n if draw.random() < 0.6 else 1 for n in shape]
    return Problem(name, function, (draw.tensor(shape, dtype), draw.tensor(other, dtype)))


def reduction(draw: Draw) -> Problem:
    name, function = draw.named(_torch("amax argmax logsumexp mean norm sum sum var"))
    x = draw.tensor(draw.shape(), draw.choice(NUMBERS if name in ("amax", "sum") else FLOATS))
    count = 1 if name == "argmax" or draw.random() < 0.7 else draw.randint(1, x.ndim)
    axes = sorted(draw.sample(range(x.ndim), count))
    dim = axes[0] if count == 1 else axes
    return Problem(f"{name} over {dim}", partial(function, dim=dim), (x,))


def along_an_axis(draw: Draw) -> Problem:
    name, function = draw.named(_torch("softmax log_softmax cumsum"))
    x = draw.tensor(draw.shape(), draw.choice(FLOATS))
    dim = draw.choice([x.ndim - 1, draw.randrange(x.ndim)])
    return Problem(f"{name} along {dim}", partial(function, dim=dim), (x,))


def ordering(draw: Draw) -> Problem:
    x = draw.tensor(draw.shape(most=2e6), draw.choice(NUMBERS))
    dim = draw.choice([x.ndim - 1, draw.randrange(x.ndim)])
    if draw.random() < 0.3:
        return Problem(f"sort along {dim}", lambda x: x.sort(dim).values, (x,))
    k = draw.extent(1, min(x.shape[dim], 100))
    return Problem(f"top {k} along {dim}", lambda x: x.topk(k, dim).values, (x,))


def movement(draw: Draw) -> Problem:
    x = draw.dense(draw.shape((2, 5)), draw.choice(NUMBERS))
    dim, axes = draw.randrange(x.ndim), list(range(x.ndim))
    while axes == sorted(axes):
        draw.shuffle(axes)
    dtype = torch.bfloat16 if x.dtype is torch.float32 else torch.float32
    name, function = draw.named(
        {
            f"permute to {axes}": lambda x: x.permute(axes).contiguous(),
            f"cat along {dim}": lambda x: torch.cat([x, x], dim),
            f"flip along {dim}": lambda x: x.flip(dim),
            "pad by 2": lambda x: F.pad(x, (2, 2, 2, 2)),
            f"cast to {dtype}": lambda x: x.to(dtype),
        }
    )
    return Problem(name, function, (x,))


def indexing(draw: Draw) -> Problem:
    x = draw.dense(draw.shape((1, 4), 4e6), draw.choice(FLOATS))
    dim = draw.randrange(x.ndim)
    name = draw.choice(["index_select", "gather", "index_add"])
    picks = draw.dense(x.shape if name == "gather" else x.shape[dim], torch.float32)
    indices = (picks.abs() * 1e6).long() % x.shape[dim]
    extra = (x.flip(0),) if name == "index_add" else ()
    return Problem(
        f"{name} along {dim}",
        lambda x, *rest: getattr(torch, name)(x, dim, *rest),
        (x, indices, *extra),
    )


def normalization(draw: Draw) -> Problem:
    name = draw.choice(["layer_norm", "rms_norm", "batch_norm", "group_norm"])
    dtype = draw.choice(LAYER_FLOATS)
    if name in ("layer_norm", "rms_norm"):
        x = draw.dense(draw.shape((2, 3)), dtype)
        weight = draw.dense(x.shape[-1], dtype)
        return Problem(name, lambda x, w: getattr(F, name)(x, w.shape, w, eps=1e-5), (x, weight), 1)
    x = draw.image(draw.image_shape(), dtype)
    weights = draw.dense(x.shape[1], dtype), draw.dense(x.shape[1], dtype)
    if name == "batch_norm":
        return Problem(name, lambda x, *w: F.batch_norm(x, None, None, *w, True), (x, *weights), 2)
    groups = draw.choice([n for n in range(1, 33) if x.shape[1] % n == 0])
    return Problem(
        f"{name} of {groups}", lambda x, *w: F.group_norm(x, groups, *w), (x, *weights), 2
    )


def pooling(draw: Draw) -> Problem:
    size, stride, side = draw.randint(2, 5), draw.randint(1, 3), draw.randint(1, 7)
    scale, mode = draw.choice([0.5, 1.5, 2]), draw.choice(["nearest", "bilinear"])
    name, function = draw.named(
        {
            f"max_pool {size} by {stride}": lambda x: F.max_pool2d(x, size, stride),
            f"avg_pool {size} by {stride}": lambda x: F.avg_pool2d(x, size, stride),
            f"adaptive_avg_pool to {side}": lambda x: F.adaptive_avg_pool2d(x, side),
            f"{mode} by {scale}": lambda x: F.interpolate(x, scale_factor=scale, mode=mode),
        }
    )
    return Problem(name, function, (draw.image(draw.image_shape(), draw.choice(LAYER_FLOATS)),))


def fourier(draw: Draw) -> Problem:
    x = draw.dense(draw.shape((1, 3), 2e6), draw.choice([torch.float32] * 3 + [torch.float64]))
    name, dim = draw.choice(["rfft", "fft"]), draw.choice([x.ndim - 1, draw.randrange(x.ndim)])
    function = getattr(torch.fft, name)
    return Problem(f"{name} along {dim}", lambda x: torch.view_as_real(function(x, dim=dim)), (x,))


def product(draw: Draw) -> Problem:
    while True:
        batch = [draw.extent(2, 512)] * (draw.random() < 0.3)
        rows, columns, terms = draw.extent(1, 2e4), draw.extent(2, 5e3), draw.extent(2, 5e3)
        work = math.prod(batch) * rows * columns * terms
        if 1e7 < work < 2e9 and work / min(rows, columns, terms) < 3e7:
            break
    dtype = draw.choice(LAYER_FLOATS)
    x = draw.dense([*batch, rows, terms], dtype)
    if batch or draw.random() < 0.4:
        y = draw.tensor([*batch, terms, columns], dtype)
        return Problem("matmul", torch.matmul, (x, y), 0, work)
    weights = draw.dense([columns, terms], dtype), draw.dense(columns, dtype)
    return Problem("linear", F.linear, (x, *weights), 2, work)


def convolution(draw: Draw) -> Problem:
    kind = draw.choice(["plain", "plain", "plain", "depthwise", "first"])
    while True:
        channels = draw.randint(1, 4) if kind == "first" else draw.extent(8, 768)
        filters, groups = (channels,) * 2 if kind == "depthwise" else (draw.extent(8, 768), 1)
        sizes = [(3, 3), (5, 5), (7, 7)] + [(1, 1), (3, 3), (1, 7), (7, 1)] * (kind == "plain")
        size, stride = draw.choice(sizes), draw.choice([1, 1, 2])
        height = draw.extent(7, 512)
        shape = [draw.extent(1, 16), channels, height, max(7, int(height * draw.uniform(0.7, 1.4)))]
        work = math.prod([*shape, *size]) * filters // groups // stride**2
        if 1e7 < work < 2e9 and math.prod(shape) * max(filters / channels, 1) < 2e7:
            break
    dtype, padding = draw.choice(LAYER_FLOATS), [n // 2 for n in size]
    weights = draw.dense([filters, channels // groups, *size], dtype), draw.dense(filters, dtype)
    layer = partial(F.conv2d, stride=stride, padding=padding, groups=groups)
    return Problem(f"{kind} by {stride}", layer, (draw.image(shape, dtype), *weights), 2, work)


def attention(draw: Draw) -> Problem:
    while True:
        batch, heads, width = draw.extent(1, 16), draw.extent(1, 32), draw.extent(16, 160)
        keys = draw.extent(16, 4096)
        queries = draw.choice([keys, draw.extent(1, keys)])
        if 1e7 < (work := 2 * batch * heads * width * queries * keys) < 2e9:
            break
    dtype, causal = draw.choice(LAYER_FLOATS), queries == keys and draw.random() < 0.5
    operands = tuple(draw.dense([batch, heads, n, width], dtype) for n in (queries, keys, keys))
    function = partial(F.scaled_dot_product_attention, is_causal=causal)
    return Problem("causal" if causal else "full", function, operands, 0, work // (1 + causal))


PRODUCTS = (product, convolution)
FAMILIES = (
    *(unary, binary, reduction, along_an_axis, ordering, movement, indexing),
    *(normalization, pooling, fourier, attention, *PRODUCTS),
)
