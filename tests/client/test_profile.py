import json
import tracemalloc

import pytest

import opwire
from tests.helpers import slowly


def calls(profile):
    return {op: time.calls for op, time in profile.operators().items()}


def test_only_the_blocks_operators_are_counted(context):
    x = opwire.sin(opwire.ones((200, 200)))
    with opwire.profile() as profile:
        results = [opwire.tanh(x @ x) for _ in range(3)]
    opwire.cos(results[0]).numpy()
    assert calls(profile) == {"matmul": 3, "tanh": 3}
    seconds = [time.seconds for time in profile.operators().values()]
    assert seconds[0] >= seconds[1] > 0
    head, *rows = (line.split() for line in profile.table().splitlines())
    assert head[:2] == ["operator", "calls"]
    assert [row[:2] for row in rows] == [[op, "3"] for op in profile.operators()]
    assert sum(float(row[-1].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.2)


def test_the_trace_has_a_row_for_each_stream(context, tmp_path):
    x, first, second = opwire.ones((100, 100)), opwire.Stream(), opwire.Stream()
    with opwire.profile() as profile:
        with first:
            y = opwire.tanh(x @ x)
        with second:
            opwire.exp(y)
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert {x["tid"] for x in events if x["ph"] == "M"} == {first.number, second.number}
    spans = [x for x in events if x["ph"] == "X"]
    expected = [("matmul", first.number), ("tanh", first.number), ("exp", second.number)]
    assert [(x["name"], x["tid"]) for x in spans] == expected
    assert spans[0]["ts"] == 0
    assert spans[1]["ts"] + spans[1]["dur"] <= spans[2]["ts"]
    assert "opwire.exp(y)" in spans[2]["args"]["queued at"]


def test_an_empty_profile(embedded, tmp_path):
    with opwire.profile() as profile:
        pass
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_bytes()) == {"traceEvents": []}
    assert len(profile.table().splitlines()) == 1


def test_an_exception_keeps_what_had_finished(context):
    x = opwire.ones(3)
    with pytest.raises(KeyError), opwire.profile() as profile:
        opwire.tanh(x).numpy()
        raise KeyError
    assert calls(profile) == {"tanh": 1, "read": 1}
    with opwire.profile() as again:
        opwire.exp(x)
    assert calls(again) == {"exp": 1}


def test_a_queued_error_is_left_for_the_next_wait(context):
    with opwire.profile() as profile:
        opwire.take(slowly(opwire.ones(3)), opwire.asarray([9]))
    assert calls(profile)["matmul"] == 8
    with pytest.raises(opwire.IndexOutOfRangeError):
        opwire.synchronize()


def test_a_lost_context_does_not_hide_the_blocks_exception(remote):
    with pytest.raises(KeyError), opwire.profile():
        remote.close()
        raise KeyError


def test_profiles_do_not_nest_or_repeat(embedded):
    with opwire.profile() as outer:
        with pytest.raises(RuntimeError, match="already"), opwire.profile():
            pass
        opwire.tanh(opwire.ones(3))
    assert calls(outer)["tanh"] == 1
    with pytest.raises(RuntimeError, match="has ended"), outer:
        pass


def test_the_values_read_are_not_kept(remote):
    x = opwire.ones(2**16)
    tracemalloc.start()
    try:
        with opwire.profile() as profile:
            for _ in range(100):
                x.numpy()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert calls(profile) == {"read": 100}
    assert peak < 20 * x.nbytes
