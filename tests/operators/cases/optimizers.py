import numpy as np

from opwire import float32, int32, torch_npu
from tests.operators.table import OpCase, Raises, Sample, normal, uniform, values

IN_PLACE = "an optimiser step has no derivative"
SHARED_TARGETS = "a batch of steps cannot write to one set of targets"


def state(*shape):
    return normal(*shape), normal(*shape), uniform(0.5, 2, *shape)


def moments(beta1, beta2, g, m, v):
    return m + (1 - beta1) * (g - m), v + (1 - beta2) * (g**2 - v)


def apply_adam(power1, power2, lr, beta1, beta2, epsilon, g, _, nesterov, out):
    m, v = moments(beta1, beta2, g, *out[1:])
    u = m + (1 - beta1) * (g - m) if nesterov else m
    return out[0] - lr * np.sqrt(1 - power2) / (1 - power1) * u / (np.sqrt(v) + epsilon), m, v


def bert_apply_adam(lr, beta1, beta2, epsilon, g, limit, norm, decay, step=None, mode=0, *, out):
    m, v = moments(beta1, beta2, g / norm if not mode and limit > 0 and norm > 1 else g, *out[1:])
    return out[0] * (1 - lr * max(decay, 0)) - (step if mode else lr) * m / (v**0.5 + epsilon), m, v


def adam(*shape, power=0.729, lr=0.1, nesterov=None, out=None):
    numbers = power, 0.97, lr, 0.9, 0.999, 1e-3
    return Sample(*numbers, normal(*shape), None, nesterov, out=out or state(*shape))


def bert(*numbers):
    return Sample(0.1, 0.9, 0.99, 1e-3, normal(3, 7), *numbers, out=state(3, 7))


CASES = [
    OpCase(
        torch_npu.npu_apply_adam,
        apply_adam,
        [adam(3, 7), adam(1100, nesterov=True), adam(5, lr=values(0.25), power=values([0.5]))],
        edges=[adam(), adam(0, 3)],
        errors=[
            Raises(ValueError, "grad has shape", adam(3, out=state(4))),
            Raises(TypeError, "expected the three tensors", adam(3, out=state(3)[:2])),
            Raises(ValueError, "beta1_power is 1", adam(3, power=1)),
            Raises(TypeError, "lr is 'fast'", adam(3, lr="fast")),
            Raises(TypeError, "var has dtype int32", adam(3), int32),
        ],
        no_grad=IN_PLACE,
        no_vmap=SHARED_TARGETS,
    ),
    OpCase(
        torch_npu.npu_bert_apply_adam,
        bert_apply_adam,
        [
            *(bert(1, 2.5, 0.1), bert(0, 2.5, -1), bert(1, 0.5, 0), bert(1, 2.5, 0.1, 0.3, 1)),
            bert(1, values(2.5, float32), values(0.25)),
        ],
        errors=[
            Raises(TypeError, "step_size is None", bert(1, 1, 0, None, 1)),
            Raises(ValueError, "adam_mode is 2", bert(1, 1, 0, 0.1, 2)),
        ],
        no_grad=IN_PLACE,
        no_vmap=SHARED_TARGETS,
    ),
]
