"""The bound that docs/nn.md states for Winograd's method, against float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from opwire import float32, prims
from opwire_kernels.cpu.convolutions import winograd
from tests.kernels.guarded import run_tuned
from tests.kernels.test_layouts_and_pairs import laid_out
from tests.kernels.test_products import FIRST, LAST, geometry

BOUND = 1e-4


@pytest.fixture(params=[2, 4], autouse=True)
def side(request, monkeypatch):
    monkeypatch.setattr(winograd, "_choose_side", lambda *_, **__: request.param)
    return request.param


def windows_of(x, padding):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    return sliding_window_view(padded, (3, 3), (2, 3))


def scattered(x, rng, share):
    return rng.random((len(x), 1, *x.shape[2:])) < share


def outliers(x, rng):
    sizes = 10 ** rng.uniform(0, rng.choice([2.5, 4, 12]), x.shape)
    return np.where(rng.random(x.shape) < 0.02 / x.shape[1], x * sizes, x)


def holes(x, rng):
    for _ in range(5):
        (top, left), (down, across) = rng.integers(0, x.shape[2:]), rng.integers(3, 9, 2)
        x[rng.integers(len(x)), :, top : top + down, left : left + across] *= rng.choice(
            [0, 0, 1e-4]
        )
    return x


KINDS = {
    "outliers": outliers,
    "holes": holes,
    "outliers and holes": lambda x, rng: holes(outliers(x, rng), rng),
    "bright pixels": lambda x, rng: x * np.where(scattered(x, rng, 0.03), rng.uniform(15, 60), 1),
    "pixels of many scales": lambda x, rng: x * 10 ** rng.normal(0, 0.7, (1, 1, *x.shape[2:])),
    "lone pixels": lambda x, rng: outliers(x, rng) * scattered(x, rng, 0.1),
    "lone values": lambda x, rng: x * (rng.random(x.shape) < 0.005),
    "a mask": lambda x, rng: holes(np.ones_like(x), rng),
    "tiny": lambda x, rng: holes(outliers(x, rng), rng) * 10 ** rng.uniform(-26, -12),
    "a tiny sample": lambda x, rng: outliers(x, rng) * np.reshape([1e-25, 1], (2, 1, 1, 1)),
    "tiny beside zeros": lambda x, rng: x * np.where(scattered(x, rng, 0.1), 1, 1e-25),
    "huge": lambda x, rng: holes(outliers(x, rng), rng) * 1e15,
}


def drawn(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    channels, filters, height, width, padding = map(
        int, rng.integers([32, 32, 9, 9, 0], [70, 70, 19, 23, 3])
    )
    x = KINDS[kind](rng.standard_normal((2, channels, height, width)), rng).astype(float32)
    return rng, laid_out(x, [FIRST, LAST][rng.integers(2)]), filters, padding


def forward_error(kind, seed):
    """The largest, as a share of its result's size. Where that is zero, so is the error."""
    rng, x, filters, padding = drawn(kind, seed)
    by_filter = 10 ** rng.uniform(-2, 2, (filters, 1, 1, 1))
    by_channel = 10 ** rng.uniform(-1, 1, (x.shape[1], 1, 1))
    weight = (rng.standard_normal((filters, x.shape[1], 3, 3)) * by_filter * by_channel).astype(
        float32
    )
    windows = windows_of(x, padding)
    expected = np.einsum("nchwij,fcij->nfhw", windows, weight.astype(float), optimize=True)
    size = np.sqrt(np.einsum("nchwij,c->nhw", windows**2, by_channel.ravel() ** 2))[:, None]
    turned = weight.swapaxes(0, 1)[..., ::-1, ::-1]
    backwards = geometry(1, 2 - padding) | {"extents": expected.shape[2:]}
    worst = 0
    for (got,) in (
        run_tuned(prims.conv, x, weight, **geometry(1, padding)),
        run_tuned(prims.conv_transpose, x, turned, **backwards),
    ):
        error = abs(got - expected) / by_filter[..., 0]
        assert not (error * (size == 0)).any()
        worst = max(worst, (error / np.where(size, size, 1)).max())
    return worst


def gradient_error(kind, seed):
    rng, x, filters, padding = drawn(kind, seed)
    windows = windows_of(x, padding)
    energies = np.einsum("nchwij->nhw", windows**2)[:, None]
    y = outliers(rng.standard_normal((2, filters, *windows.shape[2:4])), rng).clip(-1e8, 1e8)
    # The hardest cases: filters whose gradients lie where the input is faint, or is zero.
    y[:, ::3] *= energies <= np.quantile(energies, 0.3)
    y[:, 1::3] *= np.where(energies == 0, 1e8, 1)
    y[:, 2] *= energies[:, 0] == 0
    y[:, 5] *= scattered(y, rng, 0.01)[:, 0]
    y = y.astype(float32)
    (got,) = run_tuned(prims.conv_weight_gradient, x, y, window=(3, 3), **geometry(1, padding))
    expected = np.einsum("nchwij,nfhw->fcij", windows, y.astype(float), optimize=True)
    size = np.sqrt((y.astype(float) ** 2 * energies).sum((0, 2, 3)))
    error = np.sqrt(((got - expected) ** 2).sum((1, 2, 3)))
    assert not error[size == 0].any()
    return (error / np.where(size, size, 1)).max()


@pytest.mark.parametrize("measure", [forward_error, gradient_error])
@pytest.mark.parametrize("kind", KINDS)
def test_errors_stay_within_the_bound(kind, measure):
    assert max(measure(kind, seed) for seed in range(2)) < BOUND


def test_outliers_that_just_pass_stay_within_the_bound():
    rng = np.random.default_rng(0)
    x, weight = (
        rng.standard_normal(shape, float32) for shape in ((48, 128, 8, 8), (64, 128, 3, 3))
    )
    for sample, (_, row, column) in zip(x, np.ndindex(3, 4, 4), strict=True):
        window = 9 * len(sample)
        sample[3, 2 + row, 2 + column] = np.sqrt(
            rng.uniform(0.6, 0.95) * winograd._CONTRAST * window
        )
    windows = windows_of(x, 1)
    expected = np.einsum("nchwij,fcij->nfhw", windows, weight.astype(float), optimize=True)
    (got,) = run_tuned(prims.conv, x, weight, **geometry(1, 1))
    size = np.sqrt(np.einsum("nchwij->nhw", windows**2))[:, None]
    assert (abs(got - expected) < BOUND * size).all()


def test_a_window_of_zeros_gives_the_bias():
    rng = np.random.default_rng(0)
    weight, bias = rng.standard_normal((40, 33, 3, 3), float32), rng.standard_normal(40, float32)
    for top, left in np.ndindex(4, 4):
        x = rng.standard_normal((1, 33, 9, 10), float32)
        x[..., top + 2 : top + 5, left + 2 : left + 5] = 0
        (got,) = run_tuned(prims.conv, x, weight, bias, **geometry(1, 1))
        np.testing.assert_array_equal(got[0, :, top + 3, left + 3], bias)


def test_masked_taps_pass_nothing_on():
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, float32) for shape in ((1, 33, 9, 10), (40, 33, 3, 3)))
    weight[..., 2, :] = weight[..., 1, 1:] = 0
    changed = x.copy()
    changed[..., 5:, :] += 1
    (before,), (after,) = (run_tuned(prims.conv, a, weight, **geometry(1, 1)) for a in (x, changed))
    np.testing.assert_array_equal(before[..., :5, :], after[..., :5, :])


@pytest.mark.parametrize("kind", ["diagonal", "blocks", "one causal filter"])
def test_a_filter_that_meets_only_zeros_gives_zero(kind):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, float32) for shape in ((1, 64, 9, 10), (70, 64, 3, 3)))
    if kind == "diagonal":
        weight *= np.eye(70, 64, dtype=float32)[..., None, None]
        x *= rng.random(x.shape) < 0.1
    elif kind == "blocks":
        weight[:64, 32:] = x[:, :32, :5] = 0
    else:
        weight[69, :, 2] = x[:, :, :5] = 0
    zeros = np.einsum("nchwij,fcij->nfhw", windows_of(x, 1), weight) == 0
    (got,) = run_tuned(prims.conv, x, weight, **geometry(1, 1))
    assert zeros.any()
    np.testing.assert_array_equal(got == 0, zeros)


def test_an_outlier_changes_only_the_tiles_that_hold_it(side):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, float32) for shape in ((1, 33, 20, 20), (40, 33, 3, 3)))
    marked = x.copy()
    marked[0, 3, 8, 8] = -9999
    (plain,), (got,) = (run_tuned(prims.conv, a, weight, **geometry(1, 1)) for a in (x, marked))
    near = np.zeros((20, 20), bool)
    near[8 - side : 8 + side, 8 - side : 8 + side] = True
    np.testing.assert_array_equal((got != plain).any((0, 1)), near)
