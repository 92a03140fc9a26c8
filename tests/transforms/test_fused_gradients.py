"""Layers whose gradients are one primitive, beside the same layers written out."""

import numpy as np
import pytest

import opwire
from opwire import nn, prims
from opwire.array_api import dispatch


def attention(q, k, v):
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5)


def plain_attention(q, k, v):
    return nn.softmax(opwire.where(np.tri(5, dtype=bool), q @ k.mT * 0.5, -np.inf)) @ v


def layer_norm(x, weight, bias):
    return nn.layer_norm(x, 4, weight[0, 0, 0], bias[0, 0, 0], eps=0.1)


def plain_layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    deviation = opwire.sqrt((centred**2).mean(-1, keepdims=True) + 0.1)
    return centred / deviation * weight[0, 0, 0] + bias[0, 0, 0]


def gradient(layer):
    return opwire.grad(lambda x: opwire.sin(layer(x[0], x[1], x[2])).sum())


def transposed_twice(layer):
    def function(x):
        result, pullback = opwire.vjp(lambda x: layer(x[0], x[1], x[2]), x)
        return opwire.vjp(pullback, result)[1]((x,))[0]

    return function


@pytest.mark.parametrize(
    "transformed",
    [
        gradient,
        transposed_twice,
        lambda layer: lambda x: opwire.vmap(gradient(layer))(opwire.stack([x, 2 * x])),
        lambda layer: lambda x: opwire.jvp(gradient(layer), (x,), (x * x,))[1],
        lambda layer: opwire.grad(lambda x: (gradient(layer)(x) ** 2).sum()),
    ],
    ids=["grad", "vjp of vjp", "vmap of grad", "jvp of grad", "grad of grad"],
)
@pytest.mark.parametrize(
    ("fused", "plain", "primitive"),
    [
        (attention, plain_attention, prims.attention_backward),
        (layer_norm, plain_layer_norm, prims.normalize_backward),
    ],
    ids=["attention", "layer norm"],
)
def test_gradients_compose(fused, plain, primitive, transformed, monkeypatch):
    prepare, called = dispatch.prepare, set()

    def noting(primitive, *inputs, **attrs):
        called.add(primitive)
        return prepare(primitive, *inputs, **attrs)

    monkeypatch.setattr(dispatch, "prepare", noting)
    x = opwire.asarray(np.random.default_rng(0).standard_normal((3, 2, 2, 5, 4)))
    got, expected = (transformed(layer)(x).numpy() for layer in (fused, plain))
    np.testing.assert_allclose(got, expected, atol=1e-10)
    assert primitive in called
