"""The checks that every entry of the operator table gets."""

import base64
import zlib

import numpy as np
import pytest

import opwire
from opwire.array_api.catalog import served_functions
from opwire.array_api.dispatch import COMPOSITES
from opwire.prims.core import PRIMITIVES
from opwire_kernels.devices import open_device
from opwire_kernels.table import REFERENCE
from tests.operators.table import all_cases, assert_matches, call, convert, expected_results, leaves

CASES = all_cases()


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def check(case, dtype, results_of):
    for number, sample in enumerate([*case.samples, *case.edges]):
        try:
            expected = expected_results(case, sample, dtype)
            for got, wanted in zip(results_of(sample), expected, strict=True):
                assert_matches(got, wanted, case.looser[0])
        except Exception as error:
            error.add_note(f"{case.id}, {dtype}, sample or edge {number}")
            raise


def dtypes_through(transport, case):
    """Kernels differ by dtype and routes do not, so each route to a server gets one of a case's."""
    if transport.address == "embedded":
        return case.dtypes
    # Which one changes from case to case, so that each route carries them all.
    turn = zlib.crc32(case.id.encode()) + transport.uses_websocket
    return [case.dtypes[turn % len(case.dtypes)]]


@each(CASES)
def test_values(shared_context, case):
    for dtype in dtypes_through(shared_context.transport, case):
        check(case, dtype, lambda sample, dtype=dtype: call(case, sample, dtype))


def scattered(array):
    """The same values at an offset, with the axes reversed in memory, backwards and with gaps."""
    holder = opwire.zeros([2 * extent + 1 for extent in array.shape[::-1]], array.dtype)
    view = holder[(*[slice(-2, None, -2)] * array.ndim, ...)].T if array.size else holder.T
    view = view[tuple(slice(extent) for extent in array.shape)]
    view[...] = array
    return view


@each(CASES)
def test_strided_inputs(embedded, case):
    for dtype in case.dtypes:
        check(case, dtype, lambda sample, dtype=dtype: call(case, sample, dtype, scattered))


@each([case for case in CASES if case.errors])
def test_errors_name_the_function_and_the_cause(embedded, case):
    for expected in case.errors:
        with pytest.raises(expected.error, match=expected.message) as caught:
            call(case, expected.sample, expected.dtype)
        assert str(caught.value).partition(": ")[0].endswith(case.function.__name__)


def spelled(value):
    if isinstance(value, np.ndarray):
        encoded = base64.b64encode(value.tobytes()).decode()
        return {"dtype": value.dtype.name, "shape": value.shape, "base64": encoded}
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    if isinstance(value, float):
        return value if np.isfinite(value) else str(value)
    return {"dtype": value.name}


def unspelled(value):
    if not isinstance(value, dict):
        return value
    return np.frombuffer(base64.b64decode(value["base64"]), value["dtype"]).reshape(value["shape"])


@each([case for case in CASES if case.name])
def test_called_by_name_over_http(http, case):
    dtype = case.dtypes[0]

    def results_of(sample):
        args, kwargs = convert(
            sample.arrays(dtype), (np.ndarray, np.dtype, float, complex), spelled
        )
        body = {"args": args, "kwargs": kwargs, "encoding": "base64"}
        response = http.post(f"/v1/ops/{case.name}", json=body)
        assert response.status_code == 200, response.text
        return [unspelled(output) for output in leaves(response.json()["outputs"])]

    check(case, dtype, results_of)


def test_every_served_function_has_a_case():
    assert served_functions().keys() - {case.name for case in CASES} == set()


def test_every_primitive_has_a_reference_kernel_or_a_composite_form():
    open_device("reference")
    assert {name for name, p in PRIMITIVES.items() if p not in {*REFERENCE, *COMPOSITES}} == {
        "copy_into"
    }
