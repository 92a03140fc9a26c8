"""Random programs give the same under `torch.compile` as they do uncompiled.

`pytest --compile-seeds=500` draws more of them.
"""

import logging
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, vmap
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import opwire.torch  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("remote"),
    # Dynamo itself makes an instance of each custom function, and asks each input for its gradient.
    pytest.mark.filterwarnings("ignore:.*should not be instantiated:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]

SIZE = 4
calls = []


@torch.library.custom_op("differential::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x + len(calls) % 5


counted.register_fake(torch.empty_like)
counted.register_autograd(lambda _, gradient: gradient * (1 + len(calls) % 3))


@torch.compiler.allow_in_graph
def opaque(x):
    return x * (1 + len(calls) % 4)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        return gradient * y, 2 * gradient * x


class Tanh(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 - ctx.saved_tensors[0] ** 2)


class Masked(torch.autograd.Function):
    """Saves a tensor that it made, returns one with no gradient, and draws on the way back."""

    @staticmethod
    def forward(ctx, x, scale):
        mask, signs = torch.rand_like(x) < 0.5, x.sign()
        ctx.save_for_backward(mask)
        ctx.scale = scale
        ctx.mark_non_differentiable(signs)
        return x * mask, signs

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.saved_tensors[0] * ctx.scale + torch.rand_like(gradient), None


class Stashed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class NoisyOnTheCpu(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(SIZE).to(gradient.device)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def hooked(model, h, data):
    h = h * 1
    h.register_hook(lambda gradient: gradient * 2)
    return h


def counting(model, h, data):
    model.count.add_(1)
    return h + model.count


def partly_without_gradients(model, h, data):
    with torch.no_grad():
        scale = model.linear(h).sigmoid()
    return h * scale


def in_16_bits(model, h, data):
    with torch.autocast("npu", torch.bfloat16):
        return model.linear(h).float()


def broken(model, h, data):
    torch._dynamo.graph_break()
    return h


def keeping_products(_, op, *args, **kwargs):
    keeps = op is torch.ops.aten.addmm.default
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE


def checkpointed(*names, **options):
    def layer(model, h, data):
        def region(h):
            for name in names:
                h = LAYERS[name](model, h, data)
            return h

        return checkpoint(region, h, **{"use_reentrant": False, **options})

    return layer


# Each takes the model, a square matrix that needs a gradient, and a view that needs none.
RECORDED = {
    "linear": lambda model, h, data: model.linear(h),
    "weight": lambda model, h, data: h * model.weight,
    "data": lambda model, h, data: h * data + h @ data.T,
    "dropout": lambda model, h, data: F.dropout(h, 0.3),
    "batch norm": lambda model, h, data: model.norm(h),
    "buffer": counting,
    "no_grad": partly_without_gradients,
    "autocast": in_16_bits,
    "relative strides": lambda model, h, data: h + data.as_strided((SIZE, SIZE), (1, 2)),
    "numpy": lambda model, h, data: h / np.sqrt(SIZE),
    "vmap": lambda model, h, data: vmap(lambda a, b: a * b.sum().sin())(h, data),
    "function": lambda model, h, data: Product.apply(h, model.weight),
    "function of its result": lambda model, h, data: Tanh.apply(h),
    "function that draws": lambda model, h, data: sum(Masked.apply(h, 1.5)),
    "function that reverses": lambda model, h, data: Reversed.apply(h),
}
LAYERS = RECORDED | {
    "function in place": lambda model, h, data: Doubled.apply(h * 1),
    "generator": lambda model, h, data: h * torch.rand(SIZE, device="npu", generator=model.source),
    "function that stashes": lambda model, h, data: Stashed.apply(h),
    "function that draws on the cpu": lambda model, h, data: NoisyOnTheCpu.apply(h),
    "custom operator": lambda model, h, data: counted(h),
    "opaque call": lambda model, h, data: opaque(h),
    "absolute offset": lambda model, h, data: h + data.as_strided((SIZE,), (1,), 5),
    "offset by keyword": lambda model, h, data: (
        h + torch.as_strided(data, (SIZE,), (1,), storage_offset=6)
    ),
    "scatter into a view": lambda model, h, data: h * data.select_scatter(h[0], 0, 1),
    "per-sample gradients": lambda model, h, data: vmap(grad(lambda r: (r.sin() * r).sum()))(h),
    "per-sample function": lambda model, h, data: vmap(grad(lambda r: Tanh.apply(r).sum()))(h),
    "read under vmap": lambda model, h, data: vmap(lambda a: a * data.cpu()[0, 0])(h),
    "hook": hooked,
    "draw on the cpu": lambda model, h, data: h * torch.rand(SIZE).to("npu"),
    "graph break": broken,
    "checkpoint": checkpointed("linear", "dropout", "weight"),
    "checkpoint of a norm": checkpointed("batch norm", "dropout"),
    "checkpoint of a function": checkpointed("dropout", "function", "function of its result"),
    "checkpoint in a checkpoint": checkpointed("dropout", "checkpoint", "data"),
    "checkpoint that draws anew": checkpointed("dropout", "weight", preserve_rng_state=False),
    "reentrant checkpoint": checkpointed("dropout", "batch norm", "buffer", use_reentrant=True),
    "selective checkpoint": checkpointed(
        "linear", "dropout", context_fn=partial(selective, keeping_products)
    ),
}


def replace_weights(model, x, y):
    for weight in model.parameters():
        weight.data = weight.data * 0.5 + 0.25


def replace_input(model, x, y):
    x.data = x.data.cos()


def replace_result(model, x, y):
    y.data = y.data.sign()


def transpose_weight(model, x, y):
    model.weight.data = model.weight.data.T


def write_unseen(model, x, y):
    for tensor in (x, *model.parameters()):
        tensor.data.mul_(0.75)


def gather_again(model, x, y):
    """As sharded training frees a weight after the forward pass."""
    for weight in model.parameters():
        values, storage = weight.data * 0.5, weight.untyped_storage()
        storage.resize_(0)
        storage.resize_(values.nbytes)
        weight.data.copy_(values)


BETWEEN = [replace_weights, replace_input, replace_result, transpose_weight, write_unseen]
BETWEEN += [gather_again]


def plainly(run, *args):
    return run(*args)


def inside_a_checkpoint(run, *args):
    return checkpoint(run, *args, use_reentrant=False)


def saving_rounded(run, *args):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), rounded):
        return run(*args)


def rounded(x):
    return x.round(decimals=1) if x.dtype is torch.float32 else x


class Model(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = [LAYERS[name] for name in names]
        self.linear, self.norm = nn.Linear(SIZE, SIZE), nn.BatchNorm1d(SIZE)
        self.weight = nn.Parameter(torch.randn(SIZE, SIZE))
        self.source = torch.Generator("npu").manual_seed(1)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, data):
        h = x * x
        for layer in self.layers:
            h = layer(self, h, data)
        return h.tanh(), h


def observed(names, between, around, compile_):
    """All that three steps of training show. The second has two passes under way at once."""
    torch.manual_seed(0)
    calls.clear()
    model, pool, seen = Model(names).to("npu"), torch.randn(40).to("npu"), []
    run = compile_(model)
    for step, count in enumerate((1, 2, 1)):
        inputs = [torch.randn(SIZE, SIZE).to("npu").requires_grad_() for _ in range(count)]
        data = pool[2 * step :][: SIZE**2].view(SIZE, SIZE)
        results = [around(run, x, data) for x in inputs]
        loss = sum((y * pool[:SIZE]).sum() + h.mean() for y, h in results)
        if between and step:
            between(model, inputs[0], results[0][step - 1])
        calls.append(None)
        loss.backward()
        gradients = [x.grad for x in (*inputs, *model.parameters())]
        state = [*model.buffers(), torch.rand(2), torch.rand(2, device="npu")]
        seen += [x if x is None else x.detach().cpu() for x in (loss, *gradients, *state)]
        model.zero_grad()
    return seen, len(calls)


def assert_as_uncompiled(names, between=None, around=plainly, **options):
    torch.compiler.reset()
    expected = observed(names, between, around, lambda model: model)
    actual = observed(names, between, around, partial(torch.compile, backend="opwire", **options))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in RECORDED])
def test_a_feature_that_a_program_cannot_hold(name):
    assert_as_uncompiled([name])


@pytest.mark.parametrize("between", [None, *BETWEEN])
def test_the_other_features_are_recorded_and_follow_the_caller(between, caplog):
    few = ["data", "linear", "weight", "function"]
    with caplog.at_level(logging.INFO, "opwire.torch"):
        assert_as_uncompiled(few if between else list(RECORDED), between, fullgraph=True)
    assert not [x.message for x in caplog.records if x.name == "opwire.torch"]


@pytest.mark.parametrize("around", [inside_a_checkpoint, saving_rounded])
def test_hooks_around_the_call_see_what_is_saved(around):
    assert_as_uncompiled(["batch norm", "dropout", "weight"], around=around)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("compile_seeds")))


def test_random_programs(seed):
    rng = random.Random(seed)
    names = rng.choices(list(RECORDED), k=rng.randint(1, 3))
    names += rng.choices(list(LAYERS), k=rng.randint(0, 2))
    rng.shuffle(names)
    around = rng.choice([plainly] * 6 + [inside_a_checkpoint, saving_rounded])
    if any(name.startswith("per-sample") for name in names):  # torch.func refuses hooks
        around = plainly
    print(names, between := rng.choice([None, None, *BETWEEN]), around)
    assert_as_uncompiled(names, between, around)
