import numpy as np

from opwire import int64
from tests.operators.cases.nn import case
from tests.operators.table import Raises, Sample, indices, normal, uniform, values

X, CHANCES, WEIGHT = normal(6, 4), uniform(0.05, 0.95, 6, 4), uniform(0.5, 2, 4)
CLASSES, SOME_IGNORED = indices(4, 6), values([0, 3, -100, 2, -100, 1], int64)


def loss(name, x, target, *more, **options):
    samples = [Sample(x, target, reduction=reduction) for reduction in ("mean", "sum", "none")]
    errors = [
        Raises(ValueError, "reduction is 'all'", Sample(x, target, reduction="all")),
        Raises(
            ValueError,
            "target has shape",
            Sample(normal(5, 1), target if target is CLASSES else normal(5)),
        ),
    ]
    return case(name, *samples, *more, errors=errors, **options)


BY_CLASS = [
    Sample(X, SOME_IGNORED, WEIGHT),
    Sample(normal(2, 4, 3, 2), indices(4, 2, 3, 2), ignore_index=1, reduction="none"),
    Sample(normal(4), indices(4)),
]
ALL_IGNORED = Sample(X, values([-100] * 6, int64))

CASES = [
    loss("mse_loss", X, X),
    loss("l1_loss", X, X),
    loss("huber_loss", X, X, Sample(X, X, delta=0.4)),
    loss("smooth_l1_loss", X, X, Sample(X, X, beta=0.4), Sample(X, X, beta=0.0)),
    loss(
        "binary_cross_entropy",
        CHANCES,
        CHANCES,
        Sample(CHANCES, CHANCES, WEIGHT),
        edges=[Sample(values([0, 0, 1, 1]), values([0, 1, 0, 1]), reduction="none")],
    ),
    loss(
        "binary_cross_entropy_with_logits",
        X,
        CHANCES,
        Sample(X, CHANCES, WEIGHT, pos_weight=WEIGHT),
        edges=[Sample(values([-500, 500, -500, 500]), values([0, 0, 1, 1]), reduction="none")],
    ),
    case(
        "kl_div",
        Sample(X, CHANCES, reduction="batchmean"),
        Sample(X, X, reduction="none", log_target=True),
        edges=[Sample(normal(3), values([0, 1, 0]), reduction="sum")],
    ),
    loss("nll_loss", X, CLASSES, *BY_CLASS, edges=[ALL_IGNORED]),
    loss(
        "cross_entropy",
        X,
        CLASSES,
        *BY_CLASS,
        Sample(X, SOME_IGNORED, WEIGHT, label_smoothing=0.2),
        Sample(X, CHANCES, WEIGHT, label_smoothing=0.2),
        Sample(normal(2, 4, 3), uniform(0, 1, 2, 4, 3), reduction="none"),
        edges=[ALL_IGNORED, Sample(values([[-np.inf, 1, 2]] * 2), values([1, -100], int64))],
    ),
]
