"""What the operator table cannot say about opwire.nn: late errors, state, ties and kinks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opwire
from opwire import bfloat16, float16, float32, float64, nn
from tests.operators.table import assert_matches

RNG = np.random.default_rng(0)
IMAGES, FILTERS, CHANNEL = (RNG.standard_normal(s) for s in ((3, 4, 9, 8), (4, 2, 3, 2), (4,)))
KINKS = np.array([-7, -3, -1, 0, 1, 3, 6, 800.0])
SEES = np.array([True, False, True] * 3)[:, None] & np.tri(9, dtype=bool)
IDS = np.array([[0, 2, 2], [1, 3, 2]])

# Each is called with `nn` or PyTorch's functions, and the arrays as that library's tensors.
LAYERS = {
    "conv": (lambda f, x, w, b: f.conv2d(x, w, b, 2, 1, (1, 3), 2), IMAGES, FILTERS, CHANNEL),
    "deconv": (lambda f, x, w: f.conv_transpose2d(x, w, None, 2, 1, 1), IMAGES, FILTERS),
    "tied-maxima": (lambda f, x: f.max_pool2d(x, 3, 2, 1), IMAGES.round()),
    "tied-adaptive": (lambda f, x: f.adaptive_max_pool2d(x, (4, 3)), IMAGES.round()),
    "averages": (lambda f, x: f.avg_pool2d(x, 3, 2, 1, True, False), IMAGES),
    "bicubic": (lambda f, x: f.interpolate(x, (5, 13), mode="bicubic"), IMAGES),
    "softmax": (lambda f, x: f.softmax(x, 1), IMAGES),
    "log_softmax": (lambda f, x: f.log_softmax(x, -1), IMAGES),
    "group_norm": (lambda f, x, w, b: f.group_norm(x, 2, w, b), IMAGES, CHANNEL, CHANNEL),
    "rms_norm": (lambda f, x, w: f.rms_norm(x, (8,), w, 1e-5), IMAGES, IMAGES[0, 0, 0]),
    "batch_norm": (lambda f, x, w: f.batch_norm(x, None, None, w, None, True), IMAGES, CHANNEL),
    "blind-queries": (lambda f, x, m: f.scaled_dot_product_attention(x, x, x, m), IMAGES, SEES),
    "padding_idx": (lambda f, ids, w: f.embedding(ids, w, 2), IDS, IMAGES[0, :, 0]),
    "zero-vector": (lambda f, x: f.normalize(x, eps=0.1), np.array([[0, 0], [3, 4.0]])),
    **{
        name: (lambda f, x, name=name: getattr(f, name)(x), KINKS)
        for name in ("leaky_relu", "elu", "selu", "relu6", "hardtanh", "hardsigmoid", "logsigmoid")
    },
}
FUSED = ("conv", "deconv", "tied-maxima", "averages", "bicubic", "group_norm", "batch_norm")


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_pytorch(embedded, name):
    layer, *arrays = LAYERS[name]
    for dtype in (float32, *((float64, float16, bfloat16) if name in FUSED else ())):
        ours = [x.astype(dtype) if x.dtype == float64 else x for x in arrays]
        varying = [at for at, x in enumerate(arrays) if x.dtype == float64]
        theirs = [torch.tensor(x) for x in arrays]
        for at in varying:
            theirs[at] = torch.tensor(ours[at].astype(float64), requires_grad=True)
        result = layer(F, *theirs)
        cotangent = np.random.default_rng(1).standard_normal(result.shape).astype(dtype)
        result.backward(torch.tensor(cotangent.astype(float64)))

        def projected(*tensors, cotangent=cotangent):
            return opwire.sum(layer(nn, *tensors) * cotangent)

        gradients = opwire.grad(projected, tuple(varying))(*map(opwire.asarray, ours))
        for at, gradient in zip(varying, gradients, strict=True):
            assert_matches(gradient, theirs[at].grad.numpy().astype(dtype))


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("name", ["embedding", "one_hot", "cross_entropy"])
def test_an_id_out_of_range_names_the_line(remote, name, bad):
    ids, table = opwire.asarray([0, bad]), opwire.zeros((4, 4))
    operands = {"embedding": (ids, table), "one_hot": (ids, 4), "cross_entropy": (table[:2], ids)}
    with pytest.raises(IndexError, match=f"id {bad} is out of range") as caught:
        getattr(nn, name)(*operands[name]).numpy()
    assert "getattr(nn, name)(*operands[name])" in str(caught.value)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics_move_under_grad(embedded, name):
    ours = [opwire.zeros(4), opwire.ones(4)]
    theirs = [torch.tensor(x.numpy()) for x in ours]
    gradient = opwire.grad(lambda x: getattr(nn, name)(x, *ours, None, None, True, 0.3).sum())
    for _ in range(2):
        gradient(opwire.asarray(IMAGES))
        getattr(F, name)(torch.tensor(IMAGES), *theirs, None, None, True, 0.3)
    for got, expected in zip(ours, theirs, strict=True):
        assert_matches(got, expected.numpy())


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask(embedded):
    x = opwire.ones(40_000)
    result, pull_back = opwire.vjp(lambda x: nn.dropout(x, 0.75, seed=1), x)
    assert set(result.numpy()) == {0, 4}
    assert abs(float(result.mean()) - 1) < 0.04
    assert_matches(pull_back(x)[0], result.numpy())
    assert (nn.dropout(x).numpy() != nn.dropout(x).numpy()).any()


def test_attention_drops_whole_weights(embedded):
    query, value = opwire.zeros((64, 1)), opwire.eye(64)
    weights = nn.scaled_dot_product_attention(query, query, value, dropout_p=0.5, seed=0)
    assert set(weights.numpy().ravel()) == {0, 1 / 32}


def test_nearest_is_exact_where_float32_is_not(context):
    inputs, outputs = 50_003, 49_999
    x = opwire.arange(inputs, dtype=float32)[None, None]
    expected = [(2 * o + 1) * inputs // (2 * outputs) for o in range(outputs)]
    assert nn.interpolate(x, outputs, mode="nearest-exact")[0, 0].numpy().tolist() == expected


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "glu", "normalize", "cosine_similarity"]
)
def test_dim_is_accepted_for_axis(embedded, name):
    arrays = [FILTERS, FILTERS + 1][: 2 if name == "cosine_similarity" else 1]
    expected = getattr(F, name)(*map(torch.from_numpy, arrays), dim=0)
    assert_matches(getattr(nn, name)(*arrays, dim=0).numpy(), expected.numpy())
