"""Reading and writing through keys of every kind, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opwire

SEEDS = st.integers(0, 2**32)


def random_slice(rng, extent):
    start, stop = (rng.choice([None, *range(-extent - 1, extent + 2)]) for _ in range(2))
    return slice(start, stop, rng.choice([None, 1, 2, -1, -2]))


def random_key(rng, shape):
    """Any mix of parts. Some keys are invalid, as when their arrays do not broadcast."""
    key, axis, count = [], 0, int(rng.integers(4))
    while axis < len(shape) and rng.random() < 0.9:
        extent, used = shape[axis], 1
        match rng.choice(["slice", "slice", "int", "array", "array", "mask", "new", "flag", "..."]):
            case "int":
                part = int(rng.integers(-extent, extent + 1))
            case "array" if extent:
                part = rng.integers(-extent, extent, [(), (count,), (2, 1)][rng.integers(3)])
            case "mask":
                used = int(rng.integers(1, 3))
                part = rng.random(shape[axis : axis + used]) < 0.5
            case "new":
                part, used = None, 0
            case "flag":
                part, used = bool(rng.random() < 0.8), 0
            case "..." if not any(part is ... for part in key):
                part, used = ..., int(rng.integers(len(shape) - axis + 1))
            case _:
                part = random_slice(rng, extent)
        key.append(part)
        axis += used
    return key[0] if len(key) == 1 and rng.random() < 0.5 else tuple(key)


def with_tensors(rng, key):
    if isinstance(key, tuple):
        return tuple(with_tensors(rng, part) for part in key)
    return opwire.asarray(key) if isinstance(key, np.ndarray) and rng.random() < 0.6 else key


class Twins:
    """An array and a tensor with the same values, the same view of each, and a key."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        shape = rng.choice(5, rng.integers(5), p=[0.03, 0.17, 0.2, 0.3, 0.3])
        self.array = rng.standard_normal(shape)
        self.tensor = opwire.asarray(self.array)
        window = (*(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in shape), ...)
        order = rng.permutation(len(shape)).tolist()
        self.array_view = self.array[window].transpose(order)
        self.tensor_view = self.tensor[window].transpose(order)
        self.array_key = random_key(rng, self.array_view.shape)
        self.tensor_key = with_tensors(rng, self.array_key)

    def selected(self):
        """What NumPy reads, or None once the tensor is seen to refuse the key as NumPy does."""
        try:
            return np.asarray(self.array_view[self.array_key])
        except IndexError:
            with pytest.raises(IndexError):
                self.tensor_view[self.tensor_key].numpy()
            return None


@settings(max_examples=500)
@given(SEEDS)
def test_reading(embedded, seed):
    twins = Twins(seed)
    if (expected := twins.selected()) is not None:
        got = twins.tensor_view[twins.tensor_key].numpy()
        np.testing.assert_array_equal(got, expected, strict=True)


@settings(max_examples=500)
@given(SEEDS, st.sampled_from(["number", "array", "broadcast", "in place"]))
def test_writing(embedded, seed, kind):
    twins = Twins(seed)
    if (selected := twins.selected()) is None:
        return
    shape = selected.shape[-1:] if kind == "broadcast" else selected.shape
    value = 7.0 if kind == "number" else twins.rng.standard_normal(shape)
    if kind == "in place":
        twins.array_view[twins.array_key] += value
        twins.tensor_view[twins.tensor_key] += value
    else:
        twins.array_view[twins.array_key] = value
        twins.tensor_view[twins.tensor_key] = with_tensors(twins.rng, value)
    np.testing.assert_array_equal(twins.tensor.numpy(), twins.array, strict=True)


def test_slices_share_memory_and_arrays_copy(context):
    x = opwire.zeros((2, 3))
    row, picked = x[1], x[[1]]
    x[:, 1] = 5
    row += 1
    assert x.tolist() == [[0, 5, 0], [1, 6, 1]]
    assert picked.tolist() == [[0, 0, 0]]


def test_an_overlapping_source_is_read_first(context):
    x = opwire.arange(5)
    x[1:] = x[:-1]
    x[[4, 3, 2]] = x[2:]
    assert x.tolist() == [0, 0, 3, 2, 1]


def test_a_tensor_index_out_of_range_names_the_line(context):
    x, positions = opwire.arange(3), opwire.asarray([0, 3])
    with pytest.raises(IndexError, match=r"(?s)index 3 is out .*test_indexing.py.*late = x\[pos"):
        late = x[positions]
        late.numpy()


def test_a_write_out_of_range_names_the_line_and_changes_nothing(context):
    x, positions = opwire.arange(3), opwire.asarray([0, -4])
    with pytest.raises(IndexError, match=r"(?s)index -4 is out .*x\[positions\] = 9"):
        x[positions] = 9
        x.numpy()
    assert x.tolist() == [0, 1, 2]
