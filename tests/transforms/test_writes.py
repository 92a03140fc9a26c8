"""Views, writes and escaped tensors under the transforms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import opwire
from opwire import asarray, grad, jet, jvp, vjp, vmap

pytestmark = pytest.mark.usefixtures("embedded")

MATRIX = np.arange(6.0).reshape(2, 3)
# Each takes a 4 x 4 tensor to a 2 x 2 view.
VIEWS = [
    lambda x: x[:2, 2:],
    lambda x: x[1::2, ::2],
    lambda x: x.T[2:, 1:3],
    lambda x: x[2].reshape(2, 2),
    lambda x: x[:, 1].reshape(2, 2).T,
    lambda x: x.reshape(2, 2, 4)[:, 1, 1:3],
]


def random_program(seed, xp):
    """Reads and writes through views that were all made beforehand."""

    def program(x):
        rng = np.random.default_rng(seed)
        # PyTorch cannot write through an old view of a tensor that began as a constant.
        ones = x * 0 + 1 if xp is torch else opwire.ones((4, 4))
        bases = [x * 1, xp.sin(x), ones]
        views = [view(base) for base in bases for view in VIEWS]
        for _ in range(12):
            target, first, second = (views[n] for n in rng.integers(len(views), size=3))
            # PyTorch refuses overlapping writes, and writes to what it saved: hence `* 1`.
            value = [first * 1, xp.tanh(first * 1) * (second * 1), first.sum(0) - second][
                rng.integers(3)
            ]
            match rng.integers(6):
                case 0:
                    target[...] = value
                case 1:
                    target += value
                case 2:
                    target *= xp.cos(value)
                case 3:
                    target[[1, 0], [0, 0]] = value[0]
                case 4:
                    target[value > 0.25] = 0.5
                case 5:
                    target[1] = 2.0
        return (bases[0] * bases[1] + xp.sin(bases[2])).sum()

    return program


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_match_pytorch(seed):
    points = np.random.default_rng(seed).standard_normal((2, 4, 4))
    ours, theirs, direction = random_program(seed, opwire), random_program(seed, torch), points[1]
    expected = [torch.autograd.functional.jacobian(theirs, torch.tensor(x)).numpy() for x in points]
    curvature = torch.autograd.functional.vhp(theirs, *map(torch.tensor, points))[1].numpy()
    slope = (expected[0] * direction).sum()
    for got, wanted in [
        (grad(ours)(points[0]), expected[0]),
        (jvp(ours, [points[0]], [direction])[1], slope),
        (vmap(grad(ours))(points), expected),
        (grad(lambda x: vmap(ours)(x).sum())(points), expected),
        (jvp(grad(ours), [points[0]], [direction])[1], curvature),
        (grad(lambda x: (grad(ours)(x) * direction).sum())(points[0]), curvature),
        (jet(ours, [points[0]], [[direction, 0 * direction]])[1][1], (curvature * direction).sum()),
    ]:
        assert_allclose(got, wanted, 1e-10, 1e-10)


def test_running_statistics_keep_their_values():
    running = opwire.zeros(4)
    view = running[1:]

    def loss(x):
        running[1:] *= 0.5
        running[1:] += x.mean(0)
        return view.sum()

    for _ in range(2):
        assert_array_equal(grad(loss)(MATRIX), np.full((2, 3), 0.5))
    assert_array_equal(running, [0, *(1.5 * MATRIX.mean(0))])


def test_a_derivative_leaves_its_argument_alone():
    def loss(x):
        x *= x
        return x.sum()

    x = asarray(MATRIX)
    assert_array_equal(grad(loss)(x), 2 * MATRIX)
    assert_array_equal(x, MATRIX)


def test_vmap_writes_to_its_argument_as_a_loop_would():
    def step(column):
        column[0] += column[1]

    x = asarray(MATRIX)
    vmap(step, 1)(x)
    assert_array_equal(x, [MATRIX.sum(0), MATRIX[1]])


@pytest.mark.parametrize("wrap", [lambda function: function, grad])
def test_vmap_refuses_to_write_a_batch_into_an_outer_tensor(wrap):
    outer = opwire.ones(3)
    with pytest.raises(ValueError, match="made outside"):
        vmap(wrap(lambda row: outer.fill(row).sum()))(MATRIX)
    assert outer.tolist() == [1, 1, 1]


def test_writing_to_what_a_gradient_needs_is_an_error():
    weights = opwire.ones(3)

    def loss(x):
        y = (x * weights).sum()
        weights[0] = 5
        return y

    with pytest.raises(RuntimeError, match="gradient of multiply needs was written to"):
        grad(loss)(MATRIX)
    _, pullback = vjp(lambda x: x * x, weights)
    weights += 1
    with pytest.raises(RuntimeError, match="was written to"):
        pullback(np.ones(3))


@pytest.mark.parametrize(
    "run", [lambda f, x: grad(f)(x), lambda f, x: vmap(f)(x), lambda f, x: jvp(f, [x], [x * 1])]
)
def test_writing_to_an_input_by_another_name_is_an_error(run):
    x = opwire.ones(3)
    with pytest.raises(RuntimeError, match="under another name"):
        run(lambda argument: x.fill(2).sum() * argument.sum(), x)


def test_results_own_their_memory():
    x, seed, captured = opwire.ones(3), opwire.ones(3), opwire.ones(3)

    def function(a, b):
        return a, a + b, captured

    value, pullback = vjp(lambda a, b: opwire.exp(0 * a) + a + b, x, x)
    results = [
        value,
        *vjp(opwire.add, x, x)[1](seed),
        *grad(lambda a, b, _: (a + b).sum(), (0, 1, 2))(x, x, x),
        *grad(lambda a, b: ((a + b) * x).sum(), (0, 1))(x, x),
        *(y for part in jvp(function, (x, x), (seed, seed)) for y in part),
        *vmap(function, out_axes=(0, 0, None))(x, x),
        *jet(lambda a: a, (x,), ([seed, seed],))[1],
        opwire.stop_gradient(x),
    ]
    for number, result in enumerate(results):
        result[...] = number + 2
    assert [y.tolist() for y in results] == [[n + 2] * 3 for n in range(len(results))]
    assert [y.tolist() for y in (x, seed, captured, pullback(seed)[0])] == [[1] * 3] * 4


def test_escaped_tensors():
    kept = []

    def keeping(x):
        kept.append(x * x)
        return kept[-1]

    grad(keeping)(3.0)
    assert grad(lambda x: x * kept[0])(1.0) == 9
    # What leaves an inner derivative is still traced by the outer one.
    assert grad(lambda x: grad(keeping)(x) + kept[-1])(3.0) == 8
    vmap(keeping)(MATRIX)
    with pytest.raises(TypeError, match="cannot be read or kept"):
        kept[-1] + 1


def test_an_exception_ends_the_transform():
    total = opwire.zeros(())

    def failing(x):
        total[...] = x * x
        raise KeyError

    with pytest.raises(KeyError):
        grad(grad(failing))(3.0)
    assert total.numpy() == 9
    assert grad(lambda x: x * total)(1.0) == 9
