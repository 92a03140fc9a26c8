import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import opwire
from opwire import random

COUNT = 20_000


@pytest.fixture(autouse=True)
def unseeded_afterwards():
    yield
    random.seed()


@pytest.mark.parametrize("dtype", [opwire.float32, opwire.float64])
@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("uniform", (-1, 3), stats.uniform(-1, 4)),
        ("normal", (2, 0.5), stats.norm(2, 0.5)),
        ("exponential", (3,), stats.expon(scale=3)),
        ("gamma", (0.7, 2), stats.gamma(0.7, scale=2)),
    ],
)
def test_continuous_distributions(embedded, name, parameters, expected, dtype):
    samples = getattr(random, name)(*parameters, COUNT, dtype=dtype, seed=1).numpy()
    assert stats.kstest(samples, expected.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "shares"),
    [
        (lambda rng: rng.integers(5, size=COUNT), [0.2] * 5),
        (lambda rng: rng.bernoulli(0.3, COUNT, dtype=opwire.int8), [0.7, 0.3]),
        (
            lambda rng: opwire.minimum(rng.poisson(1.5, COUNT), 3),
            [*stats.poisson(1.5).pmf(range(3)), stats.poisson(1.5).sf(2)],
        ),
        (lambda rng: rng.categorical([1, 2, 5], COUNT), [1 / 8, 2 / 8, 5 / 8]),
        # The second of two draws without replacement.
        (
            lambda rng: rng.categorical(np.tile([1, 1, 2], (COUNT, 1)), 2, replace=False)[:, 1],
            [1 / 3] * 3,
        ),
    ],
)
def test_discrete_distributions(embedded, draw, shares):
    counts = np.bincount(draw(random.default_rng(2)).numpy())
    assert stats.chisquare(counts, np.multiply(shares, COUNT)).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [opwire.float16, opwire.bfloat16])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 0.12), (-3.3, -3.2)])
def test_rounding_stays_inside_the_range(embedded, dtype, low, high):
    samples = random.uniform(low, high, COUNT, dtype=dtype, seed=3).numpy().astype(float)
    assert low <= samples.min() < samples.max() < high


def test_choices_without_replacement_are_distinct(embedded):
    assert sorted(random.choice(9, 9, replace=False).tolist()) == list(range(9))
    assert sorted(random.permutation(range(3, 6)).tolist()) == [3, 4, 5]
    assert sorted(random.choice(4, 2, replace=False, p=[0, 0.5, 0, 0.5]).tolist()) == [1, 3]


def test_a_saved_state_repeats_the_draws(embedded):
    random.seed(7)
    first, state = random.randn(4).tolist(), random.get_state()
    second = random.randn(4).tolist()
    random.set_state(state)
    assert random.randn(4).tolist() == second != first
    rng = random.default_rng(7)
    assert rng.randn(4).tolist() == first
    assert pickle.loads(pickle.dumps(rng)).randn(4).tolist() == second


def test_threads_never_share_a_key(embedded):
    rng = random.default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        drawn = set(pool.map(lambda _: rng.random(device=embedded).item(), range(200)))
    assert len(drawn) == rng.get_state().counter == 200


FORKING = """
import os, opwire
rng = opwire.random.default_rng()
child = os.fork()
if child:
    os.waitpid(child, 0)
print(opwire.random.random().item(), rng.random().item())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform cannot fork")
def test_unseeded_runs_and_their_children_differ():
    command = [sys.executable, "-c", FORKING]
    printed = [subprocess.check_output(command, text=True) for _ in range(2)]
    assert len(set(" ".join(printed).split())) == 8


def test_one_callers_seed_leaves_other_callers_alone(http):
    def drawn(**kwargs):
        return http.post("/v1/ops/random.random", json={"args": [2], "kwargs": kwargs}).text

    seeded, after, seeded_again, after_again = drawn(seed=1), drawn(), drawn(seed=1), drawn()
    assert seeded == seeded_again
    assert len({seeded, after, after_again}) == 3
    assert http.post("/v1/ops/random.seed", json={"args": [1]}).status_code == 404


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: random.normal(0, x), "scale holds a negative"),
        (lambda x: random.bernoulli(x), "no probability"),
        (lambda x: random.uniform(0, x), "low <= high"),
        (lambda x: random.categorical(x), "a weight is negative"),
        (lambda x: random.multinomial(3, x), "does not sum to 1"),
    ],
)
def test_bad_parameters_in_tensors_fail_the_draw(embedded, draw, message):
    with pytest.raises(opwire.InvalidValueError, match=message):
        draw(opwire.asarray([0.5, -1.0])).numpy()


def test_the_shape_of_a_gamma_has_no_derivative(embedded):
    with pytest.raises(TypeError, match="gamma draw has no derivative"):
        opwire.grad(random.gamma)(opwire.asarray(2.0))
