"""A batch that is wrong or unusual has the same outcome whether or not its calls are linked."""

import random

import msgspec
import numpy as np
import pytest

import opwire
from opwire.wire.messages import Batch, encode
from opwire_kernels.cpu.device import Cpu
from opwire_service.engine.engine import Engine
from opwire_service.engine.settings import EngineSettings
from tests.helpers import eventually

FOUR = {"dtype": "int32", "shape": [4]}
SIGNATURES = [
    {"op": "add", "inputs": [FOUR, FOUR]},
    {"op": "add", "inputs": [{**FOUR, "strides": [-1]}, {**FOUR, "strides": [0]}]},
    {"op": "copy_into", "inputs": [FOUR, FOUR]},
    {"op": "copy_into", "inputs": [{**FOUR, "shape": [2]}] * 4},
    {"op": "concat", "inputs": [FOUR, {**FOUR, "shape": [0]}], "attrs": {"axis": 0}},
    {"op": "gather", "inputs": [FOUR, FOUR], "attrs": {"axis": 0}},
    {
        "op": "argmax",
        "inputs": [{**FOUR, "shape": [2**20], "strides": [2**48]}],
        "attrs": {"axis": 0},
    },
]
VALUES = np.int32([0, 1, 2, 3]).tobytes()
OFFSETS = [-1, 1, 2, 3, 4, 2**53, 2**62, 2**64 - 1, -(2**63)]


def random_batch(rng):
    calls, handles = [], [0, 1]
    for handle in range(2, 26):
        number = rng.choices(range(6), [6, 3, 3, 1, 1, 0.3])[0]
        inputs = [rng.choice(handles) for _ in SIGNATURES[number]["inputs"]]
        if number == 1:
            inputs = [[inputs[0], 3], [rng.choice([inputs[1], VALUES]), 2]]
        if number in (2, 3) and rng.random() < 0.9:
            inputs[len(inputs) // 2 :] = [VALUES] * (len(inputs) // 2)
        outputs = [] if number in (2, 3) else [handle]
        calls.append([number, inputs, outputs])
        handles += outputs
    call = rng.choice(calls)
    at = rng.randrange(len(call[1]))
    match rng.randrange(10):
        case 0:
            call[1][at] = [rng.choice([*handles, VALUES]), rng.choice(OFFSETS)]
        case 1:
            call[1][at] = rng.choice([*handles, 99, 2**64 - 1, VALUES, VALUES[1:]])
        case 2:
            call[2] = rng.choice([[], [0], [handles[-1]], [98, 99]])
        case 3:
            call[1].pop()
        case 4:
            call[:2] = 6, [0]
    # A handle that is made twice is refused, unless its first buffer has had its last use.
    made = [handle for call in calls for handle in call[2]]
    free = [x for x in handles if rng.random() < 0.7 and made.count(x) < 2]
    return {"calls": calls, "free": free, "wait": "stream"}, [x for x in handles if x not in free]


def outcome(tenancy, batch, kept):
    session, outcomes = tenancy.new_session(), []
    first = {"signatures": SIGNATURES, "calls": [[0, [VALUES, VALUES], [x]] for x in (0, 1)]}
    reads = [{"reads": [{"layout": FOUR, "source": handle}]} for handle in {0, 1, *kept}]
    number = 0
    for fields in (first, batch, *reads):
        data = encode({"number": number, **fields})
        try:
            session.submit(msgspec.msgpack.decode(data, type=Batch), len(data))
        except opwire.OpwireError as error:
            outcomes.append(str(error))
            continue
        if session.reply_to(number) is None:
            eventually(lambda number=number: session.reply_to(number))
        outcomes.append((session.reply_to(number).error, session.reply_to(number).data))
        number += 1
    session.context.close()
    return outcomes


@pytest.fixture
def tenancy(private_environment):
    engine = Engine(EngineSettings())
    yield engine.tenancy()
    engine.shut_down()


def test_linking_changes_no_outcome(tenancy, monkeypatch):
    refused = 0
    for seed in range(600):
        batch, kept = random_batch(random.Random(seed))
        got = outcome(tenancy, batch, kept)
        with monkeypatch.context() as patch:
            patch.setattr(Cpu, "linker", None)
            assert got == outcome(tenancy, batch, kept), f"seed {seed}"
        refused += isinstance(got[1], str)
    assert 100 < refused < 400
    assert tenancy.plans.usage["add"].in_stretches[0] > 1000
    eventually(lambda: not tenancy.account.allocated)
