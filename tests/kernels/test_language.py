"""Quantised products and paged attention, beside their oracles and between guards."""

import numpy as np
import pytest

import opwire
from opwire import bfloat16, float16, float32, int8, int32, int64, nn, prims, uint8
from opwire_kernels.cpu.products import pairs
from opwire_kernels.table import TUNED
from tests.kernels.guarded import layout_of, random_array, run_tuned
from tests.operators import language_oracles as oracles
from tests.operators.table import assert_matches

each_dtype = pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)


def refilled(rng, values):
    """The same values in a random memory order."""
    with np.errstate(invalid="ignore"):  # negative draws as unsigned numbers, soon overwritten
        array = random_array(rng, values.shape, values.dtype)
    array[...] = values
    return array


@each_dtype
def test_quantized_products_at_any_size_and_stride(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        bits, rows = int(rng.choice([4, 8])), int(rng.choice([1, 2, 3, 4, 5, 7, 16, 200]))
        depth, columns = int(rng.choice([2, 24, 64, 250, 640])), int(rng.choice([2, 18, 64, 134]))
        depth, columns = (n + (bits == 8) * int(rng.integers(2)) for n in (depth, columns))
        group = min(int(rng.choice([8, 32, 48, 320, depth])), depth)
        rounded = int(rng.choice([0, 0, group, min(8, depth)]))
        shape = [(columns, depth * bits // 8), (columns * bits // 8, depth)][rng.integers(2)]
        weight = refilled(rng, rng.integers(0, 256, shape).astype([int8, uint8][rng.integers(2)]))
        x, groups = random_array(rng, (rows, depth), dtype), -(-depth // group)
        scales, shifts = (
            random_array(rng, (columns, rng.choice([groups, groups, 1])), kind)
            for kind in (dtype, [dtype, float32][rng.integers(2)])
        )
        scales /= 8
        shift = str(rng.choice(["none", "zero_points", "offsets"]))
        if shift == "zero_points" and rng.integers(2):
            shifts = (4 * shifts).astype(int8)
        named = {} if shift == "none" else {shift: shifts}
        named |= {"bias": random_array(rng, (columns,), dtype)} if rng.integers(2) else {}
        attrs = {"bits": bits, "group_size": group, "activation_group_size": rounded}
        inputs = (x, weight, scales, *named.values())
        (got,) = run_tuned(prims.quantized_matmul, *inputs, shift=shift, **attrs)
        expected = oracles.quantized_linear(x, weight, scales, **named, **attrs)
        assert_matches(got, expected.astype(dtype))


@pytest.mark.parametrize("has_pairs", {False, pairs.MULTIPLIES_PAIRS})
def test_bfloat16_weights_are_packed_in_16_bits(monkeypatch, has_pairs):
    monkeypatch.setattr(pairs, "MULTIPLIES_PAIRS", has_pairs)
    rng = np.random.default_rng(0)
    for rows, depth, columns in [(1, 1600, 70), (2, 2, 33000), (7, 256, 256), (100, 514, 130)] * 3:
        x, w = (random_array(rng, shape, bfloat16) for shape in ((rows, depth), (depth, columns)))
        (got,) = run_tuned(prims.matmul, x, w)
        assert_matches(got, (x.astype(float) @ w.astype(float)).astype(bfloat16))
        plan = TUNED[prims.matmul](layout_of(x), layout_of(w), out=layout_of(got))
        assert plan.packing.nbytes < 2 * w.nbytes


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_keeps_zeros_and_passes_nan_on(embedded, bits):
    x = np.zeros((4, 64), float32)
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 1
    weight, scales, _ = nn.quantize_weight(opwire.ones((3, 64), float32), bits, 32)
    found = nn.quantized_linear(x, weight, scales, bits=bits, activation_group_size=32)
    np.testing.assert_allclose(found.numpy()[:, 0], [0, np.nan, np.nan, 64], 1e-6)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 32), (4, 40)])
def test_quantized_weights_are_within_a_step(embedded, bits, group, symmetric):
    weight = np.random.default_rng(0).standard_normal((5, 96), float32)
    weight[0] = 0
    quantized = nn.quantize_weight(weight, bits, group, symmetric=symmetric)
    found = nn.quantized_linear(np.eye(96, dtype=float32), *quantized, bits=bits, group_size=group)
    errors, step = abs(found.numpy().T - weight), abs(weight).max() / 2 ** (bits - 1)
    assert errors.max() <= 1.07 * step
    assert errors.mean() < step / 4
    assert not errors[0].any()


@each_dtype
def test_paged_attention_at_any_size_and_stride(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        batch, groups, sharing = map(int, rng.integers(1, 4, 3))
        queries, size = int(rng.choice([1, 1, 2, 25])), int(rng.choice([1, 7, 32, 128]))
        (depth, width), entries = map(int, rng.choice([5, 16, 64], 2)), -(-220 // size)
        query = random_array(rng, (batch, queries, groups * sharing, depth), dtype)
        blocks = batch * entries
        caches = [random_array(rng, (blocks, size, groups, n), dtype) for n in (depth, width)]
        tables = rng.permutation(blocks).reshape(batch, entries)
        lengths = rng.integers(queries, entries * size + 1, batch)
        for table, length in zip(tables, lengths, strict=True):
            unused = np.arange(length, entries * size)
            for cache in caches:
                cache[table[unused // size], unused % size] = np.nan
            table[-(-length // size) :] = -(2**31)
        tables, lengths = (x.astype([int32, int64][rng.integers(2)]) for x in (tables, lengths))
        added = random_array(rng, (batch, 1, queries, entries * size), float32)
        masks = [[], [], [added], [added > -2]][rng.integers(4)]
        causal, window = bool(rng.integers(2)), int(rng.choice([0, 0, 50]))
        inputs = (query, *caches, refilled(rng, tables), lengths[:, None], *masks)
        (got,) = run_tuned(prims.paged_attention, *inputs, scale=0.2, causal=causal, window=window)
        expected = oracles.paged_attention(
            query, *caches, tables, lengths, *masks, is_causal=causal, scale=0.2, window=window
        )
        assert_matches(got, expected.astype(dtype))


@pytest.mark.parametrize("dtype", [float32, opwire.float64], ids=str)
@pytest.mark.parametrize("wrap", [lambda f: f, opwire.compile], ids=["eager", "compiled"])
def test_bad_tables_and_lengths_are_errors(embedded, wrap, dtype):
    query, cache = opwire.ones((1, 1, 2, 8), dtype), opwire.ones((3, 4, 1, 8), dtype)
    attend = wrap(lambda *arguments: nn.paged_attention(query, cache, cache, *arguments))
    for table, length, message in [
        ([0, 3], 5, "block 3 is out of range"),
        ([-1, 0], 5, "block -1 is out of range"),
        ([0, 2**40], 8, "block 1099511627776"),
        ([0, 1], 9, "length 9 is out of range"),
        ([0, 1], -1, "length -1 is out of range"),
    ]:
        with pytest.raises(IndexError, match=message):
            attend(opwire.asarray([table]), opwire.asarray([length])).numpy()
        assert (attend(opwire.asarray([[2, 99]]), opwire.asarray([4])).numpy() == 1).all()
