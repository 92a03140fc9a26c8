import copy
import pickle

import numpy as np
import pytest

import opwire
from opwire.prims.dtypes import BY_NAME
from tests.relay import Relay


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, :, ::-1],
    "gaps": lambda a: a[:, ::2],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "big-endian fortran": lambda a: np.asfortranarray(a.astype(a.dtype.newbyteorder(">"))),
    "read-only": read_only,
    "unaligned": unaligned,
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "0-d": lambda a: a[1, 1, 1, ...],
    "scalar": lambda a: a[1, 1, 1],
    "empty": lambda a: a[:, :0],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 700, 401)], ids=["inline", "streamed"])
def test_arrays_arrive_with_their_values(context, form, shape):
    array = FORMS[form](np.random.default_rng(0).standard_normal(shape, np.float32))
    x = opwire.asarray(array)
    assert (x.dtype, x.shape) == (opwire.float32, array.shape)
    np.testing.assert_array_equal(x.numpy(), array)


@pytest.mark.parametrize("dtype", BY_NAME)
def test_every_dtype_travels(context, dtype):
    for length in (5, 1_200_000):
        array = (np.arange(length) % 7).astype(dtype)
        np.testing.assert_array_equal(np.asarray(opwire.asarray(array)), array, strict=True)


def test_large_views_download_in_row_major_order(context):
    array = np.arange(2 * 300_000 * 3, dtype=np.int32).reshape(2, 300_000, 3)
    x = opwire.asarray(array)
    for view in (lambda a: a.T, lambda a: a[::-1, ::-1], lambda a: a[1], lambda a: a[..., 1]):
        np.testing.assert_array_equal(view(x).numpy(), view(array))


@pytest.mark.parametrize("length", [4, 1_000_000])
def test_neither_side_sees_the_others_later_writes(context, length):
    array = np.ones(length)
    x = opwire.asarray(array)
    array[:] = 2
    x.numpy()[:] = 3
    assert (x.numpy() == 1).all()


def test_what_is_not_numbers_is_refused(embedded):
    with pytest.raises(ValueError, match="masked"):
        opwire.asarray(np.ma.array([1, 2], mask=[0, 1]))
    with pytest.raises(TypeError, match="not supported"):
        opwire.asarray(np.array(["2020-01-01"], "datetime64[D]"))
    with pytest.raises(TypeError, match="expected numbers"):
        opwire.asarray([1, None])


def test_copies_and_pickles_own_their_values(remote):
    x = opwire.arange(3)
    copies = [copy.copy(x), copy.deepcopy({"x": x})["x"], pickle.loads(pickle.dumps(x))]
    x += 1
    assert [y.tolist() for y in copies] == [[0, 1, 2]] * 3


def test_repr_fetches_only_what_it_shows(server):
    array = np.arange(4_000_000).reshape(2, 2000, 1000)
    with Relay(server.url) as relay, opwire.connect(relay.url, server.token):
        x = opwire.arange(array.size).reshape(array.shape)
        before = relay.bytes_to_client
        text = repr(x.mT)
        assert relay.bytes_to_client - before < 2000
    shown = np.array2string(array.mT, separator=", ", prefix="Tensor(")
    assert text == f"Tensor({shown}, shape=(2, 1000, 2000), dtype=int64)"
    assert "closed" in repr(x)


def test_repr_of_small_tensors(embedded):
    assert repr(opwire.asarray([1.5, 2], opwire.bfloat16)) == "Tensor([1.5, 2. ], dtype=bfloat16)"
    assert repr(opwire.asarray(True)) == "Tensor(True, dtype=bool)"
    assert repr(opwire.zeros((0, 2))) == "Tensor([], shape=(0, 2), dtype=float64)"
    assert f"{opwire.asarray(0.125):.2f}" == "0.12"
