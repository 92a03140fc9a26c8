"""The parts of the namespace that the operator table cannot express."""

import operator

import numpy as np
import pytest
import torch

import opwire


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("std", (1,)), ("var", ()), ("cumsum", ()), ("cumprod", (0,)), ("clip", (0, 1)),
        ("round", (1,)), ("argsort", ()), ("nonzero", ()), ("take", ([4, 0],)), ("repeat", (2, 1)),
        ("swapaxes", (0, 1)), ("conj", ()), ("ravel", ()), ("max", (0,)), ("argmin", ()),
        ("dot", (np.ones(4),)), ("trace", ()), ("diagonal", (1,)), ("transpose", (1, 0)),
    ],
)  # fmt: skip
def test_methods_agree_with_numpy(embedded, name, args):
    array = np.random.default_rng(0).standard_normal((3, 4))
    got = getattr(opwire.asarray(array), name)(*args)
    np.testing.assert_allclose(np.asarray(got), getattr(array, name)(*args), 1e-12, strict=True)


def test_the_sort_method_sorts_in_place(embedded):
    x = opwire.asarray([[3, 1], [2, 0]])
    x[:, 0].sort()
    assert x.tolist() == [[2, 1], [3, 0]]


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.ge])
def test_signed_and_unsigned_64_bit_integers_compare_exactly(embedded, compare):
    signed, unsigned = [-1, 0, 2**62 + 1, 2**63 - 1], [0, 2**62, 2**63, 2**64 - 1]
    column, row = opwire.asarray(signed)[:, None], opwire.asarray(unsigned, opwire.uint64)
    assert compare(column, row).tolist() == [[compare(s, u) for u in unsigned] for s in signed]
    assert compare(row, column).tolist() == [[compare(u, s) for u in unsigned] for s in signed]


def test_dlpack_goes_both_ways_by_copy(remote):
    source = torch.arange(6.0).reshape(2, 3).T
    x = opwire.from_dlpack(source)
    expected = source.tolist()
    source.zero_()
    assert x.tolist() == torch.from_dlpack(x).tolist() == np.from_dlpack(x).tolist() == expected
    with pytest.raises(BufferError, match="cannot share memory"):
        np.from_dlpack(x, copy=False)
    with pytest.raises(BufferError, match="cannot share memory"):
        opwire.from_dlpack(source, copy=False)


def test_inspection(embedded):
    info = opwire.__array_namespace_info__()
    assert info.devices() == (info.default_device(),) == (opwire.zeros(1).device,)
    assert info.default_dtypes()["real floating"] == opwire.zeros(1).dtype
    assert set(info.dtypes(kind=("bool", "real floating"))) == {"bool", "float32", "float64"}


def test_dtype_queries():
    assert opwire.finfo(opwire.bfloat16).eps == 2**-7
    assert opwire.finfo(opwire.complex64).dtype == opwire.float32
    assert opwire.iinfo(opwire.int8).min == -128
    assert opwire.result_type(opwire.int8, opwire.uint8, 1) == opwire.int16
    assert opwire.result_type(opwire.float32, 1j) == opwire.complex64
    assert opwire.can_cast(opwire.uint8, opwire.int16)
    assert not opwire.can_cast(opwire.float16, opwire.bfloat16)
    assert opwire.isdtype(opwire.bfloat16, ("integral", "real floating"))
    with pytest.raises(TypeError, match=r"opwire\.iinfo: the dtype is float32; expected integer"):
        opwire.iinfo(opwire.float32)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_over_a_batch_of_rows(embedded, side):
    rng = np.random.default_rng(0)
    rows, wanted = np.sort(rng.integers(0, 9, (4, 11))), rng.integers(-1, 11, (4, 20))
    search = opwire.vmap(lambda row, values: opwire.searchsorted(row, values, side))
    expected = [np.searchsorted(*pair, side).tolist() for pair in zip(rows, wanted, strict=True)]
    assert search(opwire.asarray(rows), opwire.asarray(wanted)).tolist() == expected


def test_a_long_float32_running_sum_does_not_stall(embedded):
    x = opwire.asarray([2.0**24] + [1.0] * 100, opwire.float32)
    assert opwire.cumsum(x)[-1].item() == 2**24 + 100


@pytest.mark.parametrize("descending", [False, True])
def test_sort_keeps_zeros_of_either_sign_in_order(embedded, descending):
    array = np.random.default_rng(0).choice([-1.0, -0.0, 0.0, 1.0], 300)
    got = opwire.sort(array, descending=descending).numpy()
    assert got.tobytes() == np.array(sorted(array, reverse=descending)).tobytes()


def test_complex_functions_at_the_extremes(embedded):
    far = opwire.asarray([complex(np.inf, 0), complex(-np.inf, np.inf), 800])
    assert opwire.expm1(far).tolist() == [np.inf, -1, np.inf]
    assert opwire.expm1(far[0]).item() == np.inf
    assert not np.signbit(opwire.tanh(complex(np.inf, 2)).item().imag)
    assert opwire.log1p(opwire.asarray(1e-20 + 0j)).item() == pytest.approx(1e-20, abs=1e-35)


def test_assignment_to_a_part_of_a_complex_tensor_is_refused(embedded):
    z = opwire.asarray([1 + 2j])
    for part in (z.imag, z.real[:1], z.real.reshape(1, 1).T):
        with pytest.raises(ValueError, match="read-only"):
            part[0] = 0
        with pytest.raises(ValueError, match="read-only"):
            operator.iadd(part, 1)
    assert (z.real * z.imag).tolist() == [2]
    assert opwire.grad(lambda z: (z.real * z.imag).sum())(z).tolist() == [2 - 1j]


@pytest.mark.parametrize(
    ("obj", "dtype", "error"),
    [
        ([1, None], "float32", TypeError),
        ([[1], ["2"]], "float32", TypeError),
        (1j, "float32", TypeError),
        (np.nan, "int64", ValueError),
        (300.0, "uint8", OverflowError),
    ],
)
def test_asarray_refuses_python_values_that_the_dtype_cannot_hold(embedded, obj, dtype, error):
    with pytest.raises(error, match=r"opwire\.asarray"):
        opwire.asarray(obj, dtype)


def test_less_usual_forms_of_numpy_calls(embedded):
    array = np.array([[7, 0, -7], [0, 3, 0]])
    x = opwire.asarray(array)
    np.testing.assert_array_equal(opwire.where(x), np.where(array))
    np.testing.assert_array_equal(divmod(x, 3), divmod(array, 3))
    np.testing.assert_array_equal(divmod(20, x + 9), divmod(20, array + 9))
    assert opwire.pad(x[0, 0], []).item() == 7
    with pytest.raises(TypeError, match="both or neither"):
        opwire.where(x, 1)
