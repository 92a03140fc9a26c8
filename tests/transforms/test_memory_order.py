"""Results lie in memory under a transform as they do outside, so the same reshapes are views."""

import numpy as np
import pytest

import opwire

VALUES = np.arange(36.0).reshape(3, 3, 4)


def write_through_a_copy(x):
    y = x.transpose(2, 0, 1) + 1
    y.reshape(-1)[1] = 100
    return y


def write_through_a_view(x):
    y = x.transpose(1, 0, 2) * 2
    y.transpose(1, 0, 2).reshape(-1)[5:9] = x[0, 0]
    y[1] *= 3
    return y


def write_through_a_mask(x):
    mask = x.transpose(2, 1, 0) > 7
    mask.reshape(-1)[0] = True
    return x.transpose(2, 1, 0) * mask


def write_through_a_result_of_the_argument(x):
    y = x + 1
    y.reshape(-1)[1] = 100
    return y


def read_through_views(x):
    y = x.transpose(1, 0, 2) - 1
    back = y.transpose(1, 0, 2)
    parts = y[::-1, 1:, ::2], y[2], back, back.reshape(9, 4)[2:7], y[..., 0].diagonal(), y[3:]
    return sum((part * np.arange(part.size).reshape(part.shape)).sum() for part in parts)


def with_custom_vjp(function):
    wrapped = opwire.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), x), lambda x, dy: opwire.vjp(function, x)[1](dy))
    return wrapped


def mapped(function, x):
    return opwire.vmap(function)(opwire.broadcast_to(x, (2, *x.shape)))[1]


TRANSFORMS = {
    "vjp": lambda f, x: opwire.vjp(f, x)[0],
    "jvp": lambda f, x: opwire.jvp(f, (x,), (x,))[0],
    "jet": lambda f, x: opwire.jet(f, (x,), ([x, x],))[0],
    "vmap": mapped,
    "vmap of vjp": lambda f, x: mapped(lambda x: opwire.vjp(f, x)[0], x),
    "vjp of vmap": lambda f, x: opwire.vjp(lambda x: mapped(f, x), x)[0],
    "compiled vjp": lambda f, x: opwire.compile(lambda x: opwire.vjp(f, x)[0])(x),
    "custom vjp": lambda f, x: opwire.vjp(with_custom_vjp(f), x)[0],
    "vmap of custom vjp": lambda f, x: mapped(with_custom_vjp(f), x),
}
FUNCTIONS = [
    write_through_a_copy,
    write_through_a_view,
    write_through_a_mask,
    write_through_a_result_of_the_argument,
    read_through_views,
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_values_are_numpy_s(function, transform, axes):
    got = TRANSFORMS[transform](function, opwire.asarray(VALUES).transpose(axes))
    np.testing.assert_array_equal(got.numpy(), function(VALUES.transpose(axes)))


@pytest.mark.parametrize(
    "function", [write_through_a_copy, write_through_a_view, read_through_views]
)
def test_gradients_follow_the_same_views(function):
    steps = np.eye(VALUES.size).reshape(-1, *VALUES.shape)
    expected = [(function(VALUES + step) - function(VALUES)).sum() for step in steps]
    got = opwire.grad(lambda x: function(x).sum())(opwire.asarray(VALUES))
    np.testing.assert_array_equal(got.numpy().ravel(), expected)


def write_through_reshapes_of_the_argument(x):
    x.reshape(-1)[1] = 100
    x.reshape(len(x), -1)[1, 0] = 200
    x.reshape(-1, x.shape[-1])[0, 0] = 300
    return x * 1


@pytest.mark.parametrize("transform", ["vjp", "jvp", "jet", "vmap", "compiled vjp"])
@pytest.mark.parametrize(
    "key", [np.s_[:, :2], np.s_[..., :3], np.s_[..., ::2], np.s_[::-1], np.s_[::-1, ::-1, ::-1]]
)
def test_an_argument_keeps_its_gaps_and_directions(key, transform):
    function, x = write_through_reshapes_of_the_argument, opwire.asarray(VALUES)[key]
    if transform == "vmap":
        got = opwire.vmap(function)(x[None])[0]
    else:
        got = TRANSFORMS[transform](function, x)
    np.testing.assert_array_equal(got.numpy(), function(VALUES.copy()[key]))


def random_key(rng, shape):
    return tuple(
        slice(rng.integers(n // 2 + 1), n - rng.integers(n // 2 + 1), rng.integers(1, 4))
        for n in shape
    )


def test_the_reshapes_of_an_argument_s_slices_are_views_just_where_they_are_outside(embedded):
    rng = np.random.default_rng(0)

    def views(x, keys):
        return [x[key].reshape(-1).buffer is x.buffer for key in keys]

    for _ in range(60):
        whole = opwire.zeros(rng.choice([4, 6, 12, 40], 3))
        x = whole[:3, : rng.integers(2, 7) : rng.integers(1, 3), : rng.integers(2, 7)]
        keys = [random_key(rng, x.shape) for _ in range(20)] + [np.s_[..., ::2], np.s_[0, :, ::2]]
        inside = opwire.jvp(lambda y, keys=keys: (y, views(y, keys)), (x,), (x,), has_aux=True)[2]
        assert inside == views(x, keys)


@pytest.mark.parametrize("transform", ["vjp", "jvp", "jet", "compiled vjp"])
def test_a_broadcast_argument_is_copied_by_a_reshape_and_takes_no_write(embedded, transform):
    def write_to_a_copy(x):
        x.reshape(-1)[1] = 100
        return x * 1

    x = opwire.broadcast_to(opwire.arange(3.0), (2, 3))
    assert TRANSFORMS[transform](write_to_a_copy, x).tolist() == [[0, 1, 2]] * 2
    with pytest.raises(ValueError, match="read-only"):
        TRANSFORMS[transform](lambda x: x[0].fill(5), x)


def test_a_result_can_be_read_during_its_transform_and_after():
    kept = []

    def function(x):
        kept.append(y := x.transpose(2, 0, 1) + 1)
        assert y[1, 2, 0].item() == VALUES[2, 0, 1] + 1
        assert y.transpose(1, 2, 0).reshape(-1)[5].item() == 6
        return y.sum()

    opwire.grad(function)(opwire.asarray(VALUES))
    np.testing.assert_array_equal(kept[0].numpy(), VALUES.transpose(2, 0, 1) + 1)
