"""Values, gradients and parameter names, against those recorded from real MindSpore."""

import json

import pytest

from opwire import mindspore as ms
from tests.mindspore_nn.programs import OPTIMIZERS, PROGRAMS, RECORDED, summary

EXPECTED = json.loads(RECORDED.read_text())


def assert_matches(found, expected, place="result"):
    assert type(found) is type(expected), place
    if isinstance(expected, dict):
        assert list(found) == list(expected), place
        for key in expected:
            assert_matches(found[key], expected[key], key)
    elif isinstance(expected, list):
        for n, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(*pair, f"{place}[{n}]")
    elif expected and expected.startswith("("):
        (shape, *sums), (expected_shape, *expected_sums) = found.split(), expected.split()
        assert shape == expected_shape, place
        wanted = pytest.approx(list(map(float, expected_sums)), rel=1e-3, abs=1e-4)
        assert list(map(float, sums)) == wanted, place
    else:
        assert found == expected, place


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_mindspores_results(name):
    assert_matches(summary(PROGRAMS[name](ms)), EXPECTED[name])


@pytest.mark.parametrize("name", [*OPTIMIZERS, "hand_written_step"])
def test_graph_mode_gives_them_too(name):
    ms.set_context(mode=ms.GRAPH_MODE)
    assert_matches(summary(PROGRAMS[name](ms)), EXPECTED[name])
