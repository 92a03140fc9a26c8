"""Layers that a compiled function writes out become one primitive, and keep their values."""

import numpy as np
import pytest

import opwire
from opwire import bfloat16, float16, float32, int8, nn
from opwire_service.engine.planning.lowering import Lowering
from tests.operators.table import assert_matches


def normal(*shape, dtype=float32):
    return opwire.asarray(np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype))


def compared(function, *arguments):
    """The compiled result, the uncompiled one, and the names of the program's steps."""
    compiled = opwire.compile(function)
    expected = function(*[x.copy() for x in arguments]).numpy()
    with opwire.profile() as profile:
        found = compiled(*arguments).numpy()
    return found, expected, " ".join(profile.operators())


def rms_norm(x):
    wide = x.astype(float32)
    return (wide * opwire.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-3)).astype(x.dtype)


def layer_norm(x):
    wide = x.astype(float32)
    centred = wide - wide.mean(-1, keepdims=True)
    return (centred / opwire.sqrt(0.1 + (centred * centred).mean(-1)[..., None])).astype(x.dtype)


def turned_halves(x):
    half = x.shape[-1] // 2
    return opwire.concat([-x[..., half:], x[..., :half]], axis=-1)


def turned_neighbours(x):
    return opwire.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)


def repeated(x):
    batch, heads, *rest = x.shape
    return opwire.broadcast_to(x[:, :, None], (batch, heads, 3, *rest)).reshape(batch, -1, *rest)


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_norms(embedded, norm, dtype):
    found, expected, steps = compared(norm, normal(2, 3, 70, dtype=dtype) + 1)
    assert_matches(found, expected)
    assert "normalize" in steps
    assert "mean" not in steps
    assert "cast" not in steps


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
@pytest.mark.parametrize("turned", [turned_halves, turned_neighbours])
@pytest.mark.parametrize("length", [2, 44])
def test_rotary_embeddings_keep_their_bits(embedded, turned, length, dtype):
    def rotate(x, angles):
        x = x[..., :length].swapaxes(1, 2)
        return x * opwire.cos(angles) + opwire.sin(angles) * turned(x)

    x, angles = normal(2, 5, 3, 50, dtype=dtype), normal(5, length, dtype=dtype)
    found, expected, steps = compared(rotate, x, angles)
    np.testing.assert_array_equal(found, expected)
    assert "rotary_embedding" in steps
    assert "concat" not in steps


def test_repeated_heads_are_shared(embedded):
    def attend(query, key, value):
        return nn.scaled_dot_product_attention(query, repeated(key), repeated(value))

    operands = normal(2, 6, 1, 8), normal(2, 2, 9, 8), normal(2, 2, 9, 4)
    found, expected, steps = compared(attend, *operands)
    assert_matches(found, expected)
    assert "copy" not in steps


@pytest.mark.parametrize("convert", [lambda w: w.astype(float32).T, lambda w: w.T.astype(float32)])
def test_bytes_are_multiplied_as_they_are(embedded, convert):
    weight = (30 * normal(24, 24)).astype(int8)
    found, expected, steps = compared(lambda x, w: x @ convert(w), normal(3, 24), weight)
    assert_matches(found, expected)
    assert "quantized_matmul" in steps
    assert "cast" not in steps


def written_meanwhile(x):
    factor = opwire.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)
    x += 1
    return x * factor


def repeated_then_written(x):
    x = x.reshape(1, 2, 8, 4)
    key = repeated(x)
    x += 1
    return nn.scaled_dot_product_attention(key, key, key)


@pytest.mark.parametrize(
    "function",
    [
        written_meanwhile,
        repeated_then_written,
        lambda x: x * opwire.rsqrt((x * x).mean(-1) + 1e-3),
        lambda x: x * opwire.rsqrt((x * x.T).mean(-1, keepdims=True) + 9),
        lambda x: x.T * opwire.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3),
        lambda x: x * opwire.rsqrt((x**4).mean(-1, keepdims=True) + 1e-3),
        lambda x: x * x[0] + turned_halves(x.T) * x[1],
        lambda x: x * x[0] + turned_halves(x).T * x[1],
        lambda x: x * x[0] + opwire.concat([-x[:, :4], x[:, 4:]], axis=1) * x[1],
        lambda x: x * x[0] + opwire.concat([-x[4:], x[:4]], axis=0) * x[1],
    ],
)
def test_near_misses_are_left_alone(embedded, function):
    found, expected, steps = compared(function, normal(8, 8))
    np.testing.assert_array_equal(found, expected)
    assert "normalize" not in steps
    assert "rotary_embedding" not in steps


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("bits", [16, 4])
def test_products_of_one_input_run_together_with_the_same_bits(embedded, monkeypatch, bits, rows):
    def layer(outputs):
        weight = normal(outputs, 512, dtype=bfloat16)
        if bits == 16:
            return lambda x: nn.linear(x, weight)
        quantized = nn.quantize_weight(weight, 4, 32)
        return lambda x: nn.quantized_linear(x, *quantized, bits=4)

    def function(x):
        first, *others = (each(x + 1) for each in layers)
        return opwire.concat([*others, layers[0](first)], axis=1)

    schedules, schedule = [], Lowering.schedule
    monkeypatch.setattr(
        Lowering, "schedule", lambda *x: schedules.append(schedule(*x)) or schedules[-1]
    )
    layers, compiled = list(map(layer, [512, 64, 200, 640, 320, 384])), opwire.compile(function)
    for step in range(6):  # the later ones have prepacked weights, and run from C
        x = normal(rows, 512, dtype=bfloat16) * step
        np.testing.assert_array_equal(compiled(x).numpy(), function(x).numpy())
    assert [op.joins for op in schedules[0].ops if "matmul" in op.name] == [0, 1, 1, 1, 1, 1, 0]
