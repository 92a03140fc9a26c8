"""What a server with a GPU promises, over and above right values."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwire
from opwire import nn
from opwire_kernels.devices import open_device
from opwire_service.process import local_server
from tests.helpers import environment


@pytest.fixture(scope="module")
def gpu_server(private_environment, gpu):
    with local_server(f"--device={gpu}", "--memory-limit=1GiB") as running:
        yield running


@pytest.fixture
def card(gpu_server):
    with opwire.connect(gpu_server.url, gpu_server.token) as context:
        yield context


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_a_bad_index_is_an_ordinary_error(card, index):
    x, indices = opwire.arange(5.0), opwire.asarray([0, index]) + 0
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        x[indices].numpy()
    x[indices] = 9.0
    with pytest.raises(IndexError, match="out of range"):
        opwire.synchronize()
    assert (x + 1).tolist() == [1, 2, 3, 4, 5]


def test_running_out_of_memory_loses_nothing(card):
    values = normal(2**24)
    x = opwire.asarray(values) * 2
    with pytest.raises(opwire.OutOfMemoryError):
        (x * opwire.ones((64, 1), opwire.float32)).numpy()
    for size in range(100, 200, 9):  # each new size makes the allocator give cached blocks back
        assert opwire.ones(size * 2**20, opwire.float32)[::4096].sum().item() == size * 256
    np.testing.assert_array_equal(x.numpy(), values * 2)


def test_a_block_that_is_handed_on_from_a_dead_cycle_keeps_its_memory(gpu):
    memory, handed_on = open_device(gpu).memory, []

    class Holder:
        def __del__(self):
            handed_on.append(self.array)

    holder = Holder()
    holder.array, holder.itself = memory.from_host(np.arange(100)), holder
    del holder
    gc.collect()
    others = [memory.from_host(np.zeros(100, np.int64)) for _ in range(50)]
    assert memory.to_host(handed_on[0]).tolist() == list(range(100))
    assert not any(memory.to_host(x).any() for x in others)


def test_float32_stays_float32_until_asked(card):
    a, image, weight = normal(512, 512), normal(8, 64, 32, 32), normal(64, 64, 3, 3)

    def errors():
        for function, operands in ((opwire.matmul, (a, a)), (nn.conv2d, (image, weight))):
            narrow, wide = (
                function(*(opwire.asarray(x, dtype) for x in operands)).numpy()
                for dtype in (opwire.float32, opwire.float64)
            )
            yield np.linalg.norm(narrow - wide) / np.linalg.norm(wide)

    assert max(errors()) < 1e-5
    card.allow_tf32()
    assert all(1e-5 < error < 1e-3 for error in errors())
    card.allow_tf32(False)
    assert max(errors()) < 1e-5


def test_the_profile_and_the_list_show_what_runs_on_the_cpu(card, gpu_server):
    with opwire.profile() as profile:
        opwire.tanh(opwire.random.normal(size=3)).numpy()
    assert {"draw (on the CPU)", "tanh"} <= profile.operators().keys()
    command = [sys.executable, "-m", "opwire", "ops", "draw"]
    listed = subprocess.run(command, env=environment(gpu_server), capture_output=True, check=True)
    assert b"run on the server's CPU: draw" in listed.stdout


def test_a_graph_sees_new_arguments_and_stops_at_a_bad_index(card):
    table, weight = opwire.asarray(normal(9, 32)), opwire.asarray(normal(32, 32, seed=1))
    cache, steps = opwire.zeros((8, 32), opwire.float32), opwire.zeros((), opwire.int64)

    def decode(token, position, cache=cache, steps=steps):
        hidden = nn.softmax(nn.layer_norm(table[token + 0] @ weight, (32,)) @ weight)
        cache[position + 0] = hidden @ weight
        steps += 1
        return opwire.sort(cache @ weight, axis=1).sum(0)

    compiled, plain = opwire.compile(lambda *args: decode(*args)), (cache.copy(), steps.copy())
    for step in range(8):
        operands = opwire.asarray([step]), opwire.asarray([7 - step])
        np.testing.assert_allclose(compiled(*operands), decode(*operands, *plain), 1e-5, 1e-5)
    for token, position in ((9, 0), (0, 8)):
        with pytest.raises(IndexError, match="out of range"):
            compiled(opwire.asarray([token]), opwire.asarray([position])).numpy()
        assert steps.item() == 8
        np.testing.assert_allclose(cache, plain[0], 1e-5, 1e-5)
    compiled(*operands)
    assert steps.item() == 9


def test_streams_that_free_and_share_memory_do_not_race(gpu_server):
    def work(seed):
        with opwire.connect(gpu_server.url, gpu_server.token):
            identity, streams = (
                opwire.eye(1024, dtype=opwire.float32),
                [opwire.Stream() for _ in "abc"],
            )
            x = opwire.full((1024, 1024), seed, opwire.float32)
            for turn in range(60):
                with streams[turn % 3]:
                    x = (x @ identity) + 1
                    x[turn] += 0
            return np.unique(x.numpy()).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[60 + seed] for seed in range(4)]


def test_an_event_marks_the_end_of_the_work_before_it(card):
    x, start, end = opwire.eye(4096, dtype=opwire.float32), opwire.Event(), opwire.Event()
    start.record()
    y = x @ x
    end.record()
    assert start.elapsed_time(end) > 0
    assert end.query()
    assert y.sum().item() == 4096


def test_published_tensors_and_large_transfers(card):
    values = normal(1500, 1501)
    x = opwire.asarray(values)
    opwire.publish("weights", {"w": x.T})
    np.testing.assert_array_equal((opwire.lookup("weights")["w"] + 0).numpy(), values.T)
    np.testing.assert_array_equal(x[::-1, 1:].numpy(), values[::-1, 1:])
