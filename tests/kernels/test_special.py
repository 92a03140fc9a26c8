import numpy as np
from scipy import special

from opwire import prims
from tests.kernels.guarded import run_tuned


def test_erf_keeps_its_relative_accuracy_everywhere():
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 6, 50_000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    np.testing.assert_allclose(run_tuned(prims.erf, x)[0], special.erf(x.astype(float)), 4e-7)
