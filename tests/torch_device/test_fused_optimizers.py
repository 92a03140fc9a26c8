"""`torch_npu.optim`, against PyTorch's optimisers or the published formulas in NumPy."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm

from opwire.torch import optim

pytestmark = pytest.mark.usefixtures("embedded")

RNG = np.random.default_rng(0)
START, *GRADS = RNG.standard_normal((5, 3, 4))


def trained(kind, device="npu", grads=GRADS, **options):
    x = torch.tensor(START, device=device, requires_grad=True)
    optimizer = kind([x], **options)
    for grad in grads:
        x.grad = torch.tensor(grad, device=device)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert x.device.type == device
    return x.numpy(force=True)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adadelta", "RMSprop"])
def test_those_that_pytorch_has(name):
    options = {"lr": 0.1, "weight_decay": 0.1}
    expected = trained(getattr(torch.optim, name), "cpu", **options)
    np.testing.assert_allclose(trained(getattr(optim, f"NpuFused{name}"), **options), expected)


def moments(grads):
    mean = square = 0
    for grad in grads:
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        yield mean, np.sqrt(square)


def test_bert_adam():
    x, clipped = START, [g / (norm(g) + 1e-6) for g in GRADS]
    for rate, (mean, root) in zip((0, 0.05, 0.1, 0.05), moments(clipped), strict=True):
        x = x - rate * (mean / (root + 1e-6) + 0.01 * x)
    np.testing.assert_allclose(trained(optim.NpuFusedBertAdam, lr=0.1, warmup=0.5, t_total=4), x)


def test_lamb():
    x = START
    for mean, root in moments(g / norm(g) for g in GRADS):
        step = mean / (root + 1e-6) + 0.1 * x
        x = x - 0.1 * step * norm(x) / norm(step)
    options = {"lr": 0.1, "weight_decay": 0.1, "use_global_grad_norm": True}
    np.testing.assert_allclose(trained(optim.NpuFusedLamb, **options), x)


@pytest.mark.parametrize("axis", [1, None])
def test_adamp_drops_the_radial_part_of_a_step(axis):
    def across(v):
        return v - START * np.sum(v * START, axis, keepdims=True) / np.sum(
            START**2, axis, keepdims=True
        )

    grad = across(GRADS[0])
    got = trained(optim.NpuFusedAdamP, grads=[grad], lr=0.1, weight_decay=0.5, eps=0)
    np.testing.assert_allclose(got, START * 0.995 - 0.1 * across(np.sign(grad)))


def test_adamp_is_otherwise_adamw():
    options = {"lr": 0.1, "weight_decay": 0.1}
    expected = trained(torch.optim.AdamW, "cpu", **options)
    np.testing.assert_allclose(trained(optim.NpuFusedAdamP, delta=0, **options), expected)


def test_rmsprop_tf():
    x, square, mean, velocity = START, 1, 0, 0
    for grad in GRADS:
        square, mean = 0.9 * square + 0.1 * grad**2, 0.9 * mean + 0.1 * grad
        velocity = 0.5 * velocity + 0.01 * grad / np.sqrt(square - mean**2 + 1e-10)
        x = x - velocity
    np.testing.assert_allclose(trained(optim.NpuFusedRMSpropTF, momentum=0.5, centered=True), x)


def test_clipping_and_bad_arguments():
    x = torch.zeros(2, device="npu", requires_grad=True)
    x.grad = torch.tensor([3.0, 4.0]).npu()
    assert optim.NpuFusedSGD([x], lr=1).clip_grad_norm_fused_(1).item() == 5
    assert x.grad.tolist() == pytest.approx([0.6, 0.8])
    with pytest.raises(ValueError, match="NpuFusedLamb: betas has 1"):
        optim.NpuFusedLamb([x], betas=(0.9, 1))
