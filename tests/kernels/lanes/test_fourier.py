"""The Fourier kernels, against NumPy's transforms in float64."""

import numpy as np
import pytest

from opwire import prims
from tests.kernels.guarded import random_array, run_tuned

CASES = [
    *(((19, length), (1,)) for length in (1, 2, 3, 8, 30, 49, 64, 127, 131, 262, 1000)),
    ((45, 37), (0,)),
    ((274, 9), (0,)),
    ((7, 12, 3), (1,)),
    ((3, 20, 21), (1, 2)),
    ((6, 139, 10), (2, 0, 1)),
    *(((length,), (0,)) for length in (2048, 2049, 2096, 2160, 5003, 2**17, 60_002)),
    ((3, 2500), (1,)),
    ((2304, 2), (0,)),
]


def assert_close(got, expected):
    error = np.abs(got - expected).max()
    assert error <= 16 * np.finfo(got.dtype).eps * np.abs(expected).max()


@pytest.mark.parametrize(("shape", "axes"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_transform(shape, axes, dtype):
    rng = np.random.default_rng([*shape, np.dtype(dtype).itemsize])
    norm = str(rng.choice(["backward", "ortho", "forward"]))
    reals = random_array(rng, shape, dtype)
    numbers = random_array(rng, shape, np.result_type(dtype, np.complex64))
    numbers.imag = rng.standard_normal(shape)
    for x in (reals, numbers):
        for inverse, oracle in ((False, np.fft.fftn), (True, np.fft.ifftn)):
            (got,) = run_tuned(prims.fft, x, axes=axes, inverse=inverse, norm=norm)
            assert_close(got, oracle(x.astype(complex), axes=axes, norm=norm))
    (got,) = run_tuned(prims.rfft, reals, axes=axes, norm=norm)
    assert_close(got, np.fft.rfftn(reals.astype(float), axes=axes, norm=norm))
    half, lengths = numbers[tuple(map(slice, got.shape))], [shape[axis] for axis in axes]
    (got,) = run_tuned(prims.irfft, half, axes=axes, length=lengths[-1], norm=norm)
    assert_close(got, np.fft.irfftn(half.astype(complex), lengths, axes, norm))


@pytest.mark.parametrize("shape", [(20, 16), (20, 131), (2, 2049)])
def test_a_nan_stays_in_its_signal(shape):
    x = np.ones(shape, np.float32)
    x[1, 3] = np.nan
    (got,) = run_tuned(prims.rfft, x, axes=(1,), norm="backward")
    assert np.isnan(got).any(1).tolist() == [row == 1 for row in range(len(x))]
