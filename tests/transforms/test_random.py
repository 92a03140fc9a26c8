import numpy as np
import pytest

import opwire
from opwire import random, vmap

pytestmark = pytest.mark.usefixtures("embedded")

DRAWS = {
    "normal": lambda **seed: random.normal(0, 1, 20, **seed),
    "bernoulli": lambda **seed: random.bernoulli(0.5, 40, **seed),
    "permutation": lambda **seed: random.permutation(20, **seed),
    "categorical": lambda **seed: random.categorical(opwire.ones(9), 20, **seed),
}


def distinct_rows(x):
    return len(np.unique(x.numpy().reshape(-1, x.shape[-1]), axis=0))


@pytest.mark.parametrize("name", DRAWS)
def test_each_element_draws_as_a_turn_of_a_loop_would(name):
    random.seed(0)
    draw = DRAWS[name]
    assert distinct_rows(vmap(vmap(draw, axis_size=2), axis_size=3)()) == 6
    assert distinct_rows(vmap(vmap(draw, axis_size=2, randomness="same"), axis_size=3)()) == 3
    assert distinct_rows(vmap(lambda: draw(seed=1), axis_size=3)()) == 1


def test_derivatives_see_the_noise_that_the_value_saw():
    def noisy(x):
        return random.uniform(0, x, 4).sum()

    random.seed(0)
    values, slopes = vmap(opwire.value_and_grad(noisy))(np.ones(3))
    assert len(set(values.tolist())) == 3
    np.testing.assert_allclose(slopes, values)
    jacobian, value = opwire.jacfwd(lambda x: (noisy(x.sum()),) * 2, has_aux=True)(np.ones(2))
    np.testing.assert_allclose(jacobian, [value.item() / 2] * 2)
