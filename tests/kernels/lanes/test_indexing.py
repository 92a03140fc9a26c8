"""The gather and scatter kernels beside the reference ones."""

import numpy as np
import pytest

import opwire
from opwire import prims
from opwire.prims import dtypes
from tests.kernels.guarded import assert_agrees_with_reference, random_array, run_tuned

ELEMENTS = sorted(dtypes.REAL, key=str)
INDICES = sorted(dtypes.INTEGRAL, key=str)


def selection(rng, dtype):
    shape = tuple(map(int, rng.integers(1, 14, rng.integers(1, 5))))
    axis = int(rng.integers(len(shape)))
    count = rng.integers(1, len(shape) - axis + 1)
    picked = tuple(map(int, rng.integers(1, 30, rng.integers(3))))
    indices = []
    for extent in shape[axis : axis + count]:
        kind = INDICES[rng.integers(len(INDICES))]
        own = [1 if indices and rng.random() < 0.3 else n for n in picked]
        indices.append(
            np.array(rng.integers(-extent * (kind.kind == "i"), extent, own), kind).T.copy().T
        )
    with np.errstate(invalid="ignore"):
        x = random_array(rng, shape, dtype)
        updates = random_array(rng, (*shape[:axis], *picked, *shape[axis + count :]), dtype)
    return x, np.asarray(updates), indices, axis


@pytest.mark.parametrize("seed", range(60))
def test_every_mode_dtype_and_layout(seed):
    rng = np.random.default_rng(seed)
    x, updates, indices, axis = selection(rng, ELEMENTS[seed % len(ELEMENTS)])
    assert_agrees_with_reference(prims.gather, x, *indices, axis=axis)
    for mode in ("set", "add", "mul", "min", "max"):
        with np.errstate(all="ignore"):
            assert_agrees_with_reference(prims.scatter, x, updates, *indices, axis=axis, mode=mode)


def test_a_gather_of_many_tasks():
    rng = np.random.default_rng(0)
    index = rng.integers(0, 999, 100_003, np.int32)
    assert_agrees_with_reference(prims.gather, rng.random((999, 3)), index, axis=0)
    assert_agrees_with_reference(prims.checked_ids, index, count=999)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_extremes_pass_nan_on(mode):
    x, updates = np.array([np.nan, 1.0]), np.array([2.0, np.nan, 3.0])
    (got,) = run_tuned(prims.scatter, x, updates, np.array([0, 1, 1]), axis=0, mode=mode)
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    "bad", [np.int64(4), np.int8(-5), np.int64(-(2**63)), np.uint64(2**64 - 1)]
)
def test_a_bad_index_stops_a_scatter_in_place_before_any_write(embedded, bad):
    x, index = opwire.zeros(4), opwire.asarray(np.array([0, 1, bad], bad.dtype))
    x[index] = 1
    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
        x.numpy()
    assert x.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(24))
def test_ids_along_an_axis(seed):
    rng = np.random.default_rng(seed)
    shape = [(70_001,), (300, 250), (23_000, 3), (2, 150, 230), (5, 3, 4, 9), (3, 1)][seed % 6]
    axis, dtype = int(rng.integers(len(shape))), [np.float16, np.float32, np.float64][seed // 8]
    x, updates = (random_array(rng, shape, dtype) for _ in range(2))
    own = [n if a == axis or seed // 6 % 2 else 1 for a, n in enumerate(shape)]
    ids = rng.integers(shape[axis], size=own[::-1]).T
    (got,) = run_tuned(prims.gather_along, x, ids, axis=axis)
    np.testing.assert_array_equal(got, np.take_along_axis(x, ids, axis))
    key, expected = list(np.indices(shape)), x.astype(dtypes.accumulator(x.dtype))
    key[axis] = np.broadcast_to(ids, shape).copy()
    np.add.at(expected, tuple(key), updates)
    (got,) = run_tuned(prims.scatter_along, x, updates, ids, axis=axis, mode="add")
    np.testing.assert_array_equal(got, expected.astype(dtype))
    assert_agrees_with_reference(prims.gather_along, x, ids, axis=axis)
    assert_agrees_with_reference(prims.scatter_along, x, updates, ids, axis=axis, mode="set")


@pytest.mark.parametrize("bad", [-1, 4, -(2**63), 2**63 - 1])
@pytest.mark.parametrize("width", [1, 9])
def test_a_bad_id_along_an_axis(bad, width):
    x, ids = np.zeros((4, 9), np.float32), np.zeros((4, width), np.int64)
    ids[-1, -1] = bad
    with pytest.raises(IndexError, match=str(bad)):
        run_tuned(prims.gather_along, x, ids, axis=0)
    with pytest.raises(IndexError, match=str(bad)):
        run_tuned(prims.scatter_along, x, x, ids, axis=0, mode="set")


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
@pytest.mark.parametrize("row", [(3,), (2, 5), (160,)])
def test_slots_skip_negatives_and_the_last_repeat_wins(dtype, row):
    rng = np.random.default_rng(0)
    cache, rows = (random_array(rng, (*n, *row), dtype) for n in [(40, 6), (2000,)])
    slots = rng.integers(-40, 240, len(rows))
    written, read = cache.reshape(240, *row).copy(), np.zeros_like(rows)
    for place, slot in enumerate(slots):
        if slot >= 0:
            written[slot], read[place] = rows[place], cache[slot // 6, slot % 6]
    np.testing.assert_array_equal(run_tuned(prims.gather_slots, cache, slots)[0], read)
    (got,) = run_tuned(prims.scatter_slots, cache, rows, slots)
    np.testing.assert_array_equal(got, written.reshape(cache.shape))
    assert_agrees_with_reference(prims.gather_slots, cache, slots)
    assert_agrees_with_reference(prims.scatter_slots, cache, rows, slots)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16, dtypes.bfloat16])
@pytest.mark.parametrize("width", [3, 150])
def test_a_bag_skips_negative_ids(dtype, width):
    rng = np.random.default_rng(0)
    table, weights = random_array(rng, (9, width), dtype), random_array(rng, (20, 3), np.float32)
    ids = rng.integers(-2, 9, (20, 3))
    weights[ids < 0] = np.inf
    matrix = np.where(ids[..., None] == np.arange(9), weights[..., None], 0).sum(1)
    (got,) = run_tuned(prims.embedding_bag, table, weights, ids)
    np.testing.assert_allclose(got, matrix @ table.astype(np.float64), atol=1e-5)
    assert_agrees_with_reference(prims.embedding_bag, table, weights, ids)


def test_a_slot_or_an_id_past_the_end_is_refused():
    x, ids = np.ones((2, 3, 4), np.float32), np.array([-1, 6])
    for primitive, *arrays in [
        (prims.gather_slots, x, ids),
        (prims.scatter_slots, x, x[:, 0], ids),
        (prims.embedding_bag, x.reshape(6, 4), x[0, :1, :2], ids[None]),
    ]:
        with pytest.raises(IndexError, match="6"):
            run_tuned(primitive, *arrays)
