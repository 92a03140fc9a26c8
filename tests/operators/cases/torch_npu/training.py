"""torch_npu's steps of losses and norms that span ranks, and its AdamW."""

import numpy as np

from opwire import int32, uint8
from tests.operators.cases.optimizers import IN_PLACE, SHARED_TARGETS, moments, state
from tests.operators.cases.torch_npu.layers import smooth
from tests.operators.cases.torch_npu.tensors import case
from tests.operators.table import Sample, normal, uniform, values

X, WEIGHT, IMAGES = normal(3, 4), normal(5, 4), normal(2, 3, 4)
# Of three targets, the second is another rank's.
TARGETS, BITS, LOCAL = values([12, 3, 14], int32), values([250], uint8), values([2, 0, 4], int32)


def online_max_sum(x, weight, *_):
    gaps = x @ weight.T - (peaks := (x @ weight.T).max(1))[:, None]
    picked = np.array([gaps[0, 2], 0, gaps[2, 4]])
    return peaks, np.exp(gaps).sum(1), picked, np.uint8([250]), np.int32([2, 0, 4]), x @ weight.T


def linear_gradients(grad, x, weight, *_, softmax=None, logits_max=None, sum_exp_logits=None):
    if softmax is None:
        softmax = np.exp(x @ weight.T - logits_max[:, None]) / sum_exp_logits[:, None]
    slopes = (softmax - np.eye(5)[[2, 0, 4]] * [[1], [0], [1]]) * grad[:, None]
    return slopes @ weight, slopes.T @ x


def joined(x, sums, squares, mean, variance, momentum, eps, counts):
    average = sums.sum(0) / counts.sum()
    return average, (squares.sum(0) / counts.sum() - average**2 + eps) ** -0.5


def renorm_gradient(grad, x, p, dim, limit):
    axis = 1 - dim % 2
    norms = (abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    slopes, scales = np.sign(x) * (abs(x) / norms) ** (p - 1), limit / (norms + 1e-7)
    along = (grad * x).sum(axis, keepdims=True) / (norms + 1e-7)
    return np.where(norms > limit, scales * (grad - along * slopes), grad)


def adam_w(power1, power2, lr, decay, beta1, beta2, epsilon, g, _, __, maximize, out):
    m, v = moments(beta1, beta2, -g if maximize else g, *out[1:])
    step = m / (1 - power1 * beta1) / (np.sqrt(v / (1 - power2 * beta2)) + epsilon)
    return out[0] * (1 - lr * decay) - lr * step, m, v


def adam_sample(amsgrad, maximize):
    return Sample(0.9, 0.8, 0.1, 0.2, 0.9, 0.8, 0.01, X, None, amsgrad, maximize, out=state(3, 4))


CASES = [
    smooth(
        "npu_fused_linear_online_max_sum", online_max_sum, Sample(X, WEIGHT, TARGETS, 10, 14, True)
    ),
    smooth(
        "npu_fused_cross_entropy_loss_with_max_sum",
        lambda peaks, totals, picked, vocab_parallel_logits: (
            np.log(totals) - picked,
            np.exp(vocab_parallel_logits - (peaks + np.log(totals))[:, None]),
        ),
        Sample(normal(3), uniform(1, 2, 3), normal(3), vocab_parallel_logits=X),
        refuses=[("label_smoothing is not", Sample(X, X, X, label_smoothing=0.1))],
    ),
    smooth(
        "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
        linear_gradients,
        Sample(normal(3), X, WEIGHT, BITS, LOCAL, softmax=uniform(0, 1, 3, 5)),
        Sample(
            normal(3), X, WEIGHT, BITS, LOCAL, logits_max=normal(3), sum_exp_logits=uniform(1, 2, 3)
        ),
        refuses=[("softmax is None", Sample(normal(3), X, WEIGHT, BITS, LOCAL))],
    ),
    smooth(
        "batch_norm_reduce",
        lambda x, _: (np.einsum("ncl->c", x), np.einsum("ncl,ncl->c", x, x)),
        Sample(IMAGES, 1e-5),
        refuses=[("input has shape", Sample(normal(3), 1e-5))],
    ),
    smooth(
        "batch_norm_gather_stats_update",
        joined,
        Sample(
            IMAGES,
            uniform(0, 1, 2, 3),
            uniform(2, 3, 2, 3),
            None,
            None,
            0.1,
            1e-3,
            values([3, 5], int32),
        ),
    ),
    smooth(
        "npu_renorm_backward",
        renorm_gradient,
        Sample(X, X, 2, 0, 1.5),
        Sample(X, X, 3, -1, 0.5),
        refuses=[("p is 0", Sample(X, X, 0, 0, 1))],
    ),
    smooth(
        "dropout_with_byte_mask",
        lambda x, p, train: x * (1 - p * train),
        Sample(X, 0.5, False),
        Sample(X, 0, True),
        Sample(X, 1, True),
        no_vmap="it draws",
    ),
    case(
        "npu_apply_adam_w",
        adam_w,
        adam_sample(False, False),
        adam_sample(None, True),
        refuses=[("amsgrad is not supported", adam_sample(True, False))],
        no_grad=IN_PLACE,
        no_vmap=SHARED_TARGETS,
    ),
]
