"""The attention and congruential kernels, beside their references and between guards."""

import numpy as np
import pytest

from opwire import bfloat16, float16, float32, float64, prims
from opwire_kernels.reference.attention import attention, attention_backward
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned
from tests.operators.table import assert_matches


def check_gradients(t, results, operands, limits, masks):
    inputs, scale = (t, *results, *operands, *limits, *masks), operands[0].shape[3] ** -0.5
    found = run_tuned(prims.attention_backward, *inputs, scale=scale)
    expected = tuple(np.empty(x.shape) for x in found)
    with np.errstate(all="ignore"):
        wide = (x.astype(float) if x.dtype == float32 else x for x in inputs)
        attention_backward(*wide, out=expected, scale=scale)
    # A lone key's gradient is a difference of equal terms, whose size is about 1.
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_attention_at_any_size_and_stride(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        batch, groups, sharing = map(int, rng.integers(1, 4, 3))
        queries, keys = int(rng.choice([1, 2, 9, 70])), int(rng.choice([1, 17, 96, 250]))
        depth, width = map(int, rng.choice([1, 5, 16, 40, 80], 2))
        scores = (batch, groups * sharing, queries, keys)
        shapes = (*scores[:3], depth), (batch, groups, keys, depth), (batch, groups, keys, width)
        limits = [
            (np.array(0), np.array(keys)),
            (np.array(-(2**63)), np.arange(queries) + keys - queries),
            (rng.integers(-keys, keys, (batch, queries)), rng.integers(0, 2 * keys, (batch, 1))),
        ][rng.integers(3)]
        added = random_array(rng, [n if rng.random() < 0.7 else 1 for n in scores], float32)
        masks = [[], [added], [added > 0], [np.where(added > 0, added, -np.inf)]][rng.integers(4)]
        operands = [random_array(rng, shape, dtype) for shape in shapes]
        results = run_tuned(prims.attention, *operands, *limits, *masks, scale=depth**-0.5)
        expected = tuple(map(np.empty_like, results))
        with np.errstate(all="ignore"):
            attention(*operands, *limits, *masks, out=expected, scale=depth**-0.5)
        # Rows of zeros are compared apart, or they would make the typical size zero.
        sees = expected[2] != 0
        for got, wanted in zip(results, expected, strict=True):
            assert_matches(got[sees], wanted[sees])
            assert not got[~sees].any()
        if dtype is float32:
            check_gradients(
                random_array(rng, results[0].shape, dtype), results, operands, limits, masks
            )


@pytest.mark.parametrize("mask_shape", [(7, 1, 7, 7), (1, 7, 7, 7), (7, 7, 7), (7,)])
def test_float64_attention_is_cut_between_samples(mask_shape):
    rng = np.random.default_rng(0)
    t, *operands = (random_array(rng, (7, 7, 7, 800), float64) for _ in range(4))
    inputs = (*operands, rng.integers(0, 3, (7, 1)), np.arange(1, 8), rng.random(mask_shape))
    assert_agrees_with_reference(prims.attention, *inputs, scale=0.1)
    results = run_tuned(prims.attention, *inputs, scale=0.1)
    assert_agrees_with_reference(prims.attention_backward, t, *results, *inputs, scale=0.1)


@pytest.mark.parametrize("queries", [3, 40])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e30])
def test_attention_with_a_special_score(queries, special):
    rng = np.random.default_rng(0)
    operands = [random_array(rng, (1, 1, n, 8), float32) for n in (queries, 200, 200)]
    mask = np.zeros((queries, 200), float32)
    mask[0, 150] = mask[1, :100] = mask[2] = special
    limits = np.array(0), np.array(200)
    assert_agrees_with_reference(prims.attention, *operands, *limits, mask, scale=0.3)


def test_the_walk_gives_the_same_bits_as_numpy():
    state = np.random.default_rng(0).uniform(-1023, 1023, (2, 700)).astype(float32)
    constants = {"factor": 509.0, "increment": 2**0.5, "modulus": 1023.0}
    (walk,) = run_tuned(prims.congruential_walk, state, steps=200, **constants)
    for step in range(200):
        state = abs(509 * state + 2**0.5 - 1023 * np.floor(state * (509 / 1023)))
        np.testing.assert_array_equal(walk[:, step], state)
