"""MindSpore's functions. Where real MindSpore left a worked example, its result is the oracle."""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional as F

from opwire import bool as bool_
from opwire import float32, float64, int32
from opwire.mindspore.functions.registry import ALIASES, OPERATORS
from tests.operators.table import (
    OpCase,
    Raises,
    Sample,
    indices,
    normal,
    through_torch,
    uniform,
    values,
)
from tests.vendor.case_files import array_of, decoded, load_cases

SIZED_BY_VALUES = {
    "arange", "col2im", "csr_to_coo", "ctc_greedy_decoder", "dense_to_sparse_coo",
    "dense_to_sparse_csr", "masked_select", "matrix_diag", "matrix_diag_part", "matrix_set_diag",
    "nonzero", "random_gamma", "range", "sequence_mask", "sparse_segment_mean", "unique",
    "unique_consecutive", "unique_with_pad",
}  # fmt: skip
ON_A_KINK = {"dense_to_sparse_coo", "dense_to_sparse_csr", "range", "stop_gradient", "xlogy"}


def case(name, reference, *samples, **options):
    options = {
        "dtypes": (float32,),
        "no_vmap": "it reads a tensor's values" * (name in SIZED_BY_VALUES),
        "no_grad": "the example is at a point with no derivative" * (name in ON_A_KINK),
        **options,
    }
    return OpCase(OPERATORS[name], reference, list(samples), **options)


def recorded(example):
    """float32 inputs stand for any float, so that derivatives are checked in float64."""

    def argument(document):
        array = array_of(document)
        return values(array, None if array.dtype == float32 else array.dtype)

    def result(document):
        array = array_of(document)
        return array.astype(float64) if array.dtype == float32 else array

    kwargs = {key: decoded(value, argument) for key, value in example["kwargs"].items()}
    sample = Sample(*decoded(example["args"], argument), **kwargs)
    return case(example["op"], lambda *_, **__: decoded(example["expect"], result), sample)


def like_torch(name, *samples, function=None):
    function = function or getattr(torch, name, None) or getattr(F, name)
    return case(name, through_torch(function), *samples)


def at(ufunc, by_rows):
    def reference(x, where, updates):
        ufunc.at(x, where if by_rows else tuple(where.T), updates)
        return x

    return reference


def assigned(x, where, updates):
    x[tuple(where.T)] = updates
    return x


def coo(matrix):
    rows, columns = matrix.nonzero()
    return np.stack([rows, columns], 1).astype(int32), matrix[rows, columns], matrix.shape


def csr(matrix):
    found = sparse.csr_array(matrix)
    return found.indptr, found.indices, found.data, found.shape


X, POSITIVE, MASK = normal(3, 4), uniform(0.5, 2, 3, 4), normal(3, 4, dtype=bool_)
IMAGES, HOLED = normal(2, 2, 5, 6), values([[0, 2, 0], [0, 0, 0], [3, 0, 4]])
BY_ROWS = Sample(X, indices(3, 5, dtype=int32), normal(5, 4))
BY_COORDINATES = Sample(X, indices(3, 5, 2, dtype=int32), normal(5))

# Names that release 1.8's page lacks.
LATER = [
    *(like_torch(name, Sample(X)) for name in ("relu", "relu6", "sigmoid", "silu", "gelu", "sign")),
    *(like_torch(name, Sample(POSITIVE)) for name in ("log2", "log10", "rsqrt", "reciprocal")),
    *(like_torch(name, Sample(X, 1)) for name in ("softmax", "sum", "argmax", "tril", "triu")),
    *(like_torch(name, Sample(MASK, 1)) for name in ("all", "any")),
    like_torch("isinf", Sample(X)),
    like_torch("logical_xor", Sample(MASK, MASK)),
    like_torch("leaky_relu", Sample(X, 0.1)),
    like_torch("flip", Sample(X, (1,))),
    like_torch("zeros_like", Sample(X)),
    like_torch("zeros", Sample((2, 3))),
    like_torch("full", Sample((2, 3), 1.5), Sample((2,), 7)),
    like_torch("arange", Sample(5), Sample(1, 2.5, 0.5)),
    like_torch("bmm", Sample(normal(2, 3, 4), normal(2, 4, 5))),
    like_torch("mse_loss", Sample(X, X)),
    like_torch("max_pool2d", Sample(IMAGES, 2), function=F.max_pool2d),
    like_torch("conv2d", Sample(IMAGES, normal(3, 2, 2, 3), normal(3), 2)),
    like_torch(
        "topk",
        Sample(X, 2, 0),
        function=lambda *args: (torch.topk(*args)[0], torch.topk(*args)[1].int()),
    ),
    case("scatter_sub", at(np.subtract, True), BY_ROWS),
    case("scatter_mul", at(np.multiply, True), BY_ROWS),
    case(
        "unsorted_segment_sum",
        lambda x, ids, count: (np.arange(count)[:, None] == ids) @ x,
        Sample(X, values([2, -1, 2], int32), 4),
    ),
]

COMBINERS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum,
    "max": np.maximum,
}  # fmt: skip
COORDINATES = [
    *(
        case(f"{family}_{how}", reference, BY_COORDINATES)
        for family in ("tensor_scatter", "scatter_nd")
        for how, reference in [
            ("update", assigned),
            *((k, at(f, False)) for k, f in COMBINERS.items()),
        ]
    ),
    case("gather_nd", lambda x, where: x[tuple(where.T)], Sample(*BY_COORDINATES.args[:2])),
    case(
        "scatter_nd",
        lambda where, updates, shape: at(np.add, False)(np.zeros(shape), where, updates),
        Sample(*BY_COORDINATES.args[1:], (3, 4)),
    ),
]
# The table compares arrays, so the worked example alone checks this one's result.
DTYPE = case("dtype", None, errors=[Raises(TypeError, "expected a Tensor", Sample(1.0))])

SPARSE = [
    case("dense_to_sparse_coo", coo, Sample(HOLED)),
    case("dense_to_sparse_csr", csr, Sample(HOLED)),
    case(
        "csr_to_coo",
        lambda parts: coo(sparse.csr_array(parts[2::-1], parts[3]).toarray()),
        Sample((values([0, 1, 1, 3], int32), values([1, 0, 2], int32), normal(3), (3, 3))),
    ),
]


def certain(name, expected, *args, **kwargs):
    """A draw with only one outcome. Distributions are tested in tests/vendor/."""
    sample = Sample(*args, **kwargs)
    return replace(case(name, lambda *_, **__: expected), edges=[sample])


ONES, NONE = np.ones((1, 1, 1, 2)), np.zeros((0, 2))
RANDOM = [
    *(
        certain(name, NONE, (0, 2))
        for name in ("standard_normal", "standard_laplace", "rand", "randn")
    ),
    *(certain(name, ONES, (1, 1, 1, 2), values(1), 0) for name in ("normal", "laplace")),
    certain("uniform", np.full(3, 4, int32), (3,), values(4, int32), 5, dtype=int32),
    certain("gamma", np.zeros(3), (3,), values(2), values(0)),
    certain("random_gamma", NONE, values([0], int32), values([1, 2])),
    certain("poisson", np.zeros(3), (3,), values(0)),
    certain("bernoulli", ONES, values(ONES * 5), 1.0),
    certain("multinomial", np.full(4, 2, int32), values([0, 0, 3]), 4),
    certain("gumbel_softmax", np.eye(2), values(np.eye(2) * 1e3), hard=True),
    certain("dropout", ONES * 0, values(ONES), 1.0),
    certain("dropout2d", (ONES, ONES > 0), values(ONES), 0.0),
    certain("dropout3d", (ONES[None] * 0, ONES[None] < 0), values(ONES[None]), 1.0),
    certain(
        "uniform_candidate_sampler",
        (np.ones(1, int32), np.full((1, 1), 0.5), np.full(1, 0.5)),
        *(values([[0]], int32), 1, 1, True, 2, 0, True),
    ),
]

FIRST_EXAMPLES = {example["op"]: example for example in reversed(load_cases("mindspore"))}
BY_NAME = {
    entry.function.__name__: entry
    for entry in (
        *map(recorded, FIRST_EXAMPLES.values()),
        *LATER,
        *COORDINATES,
        DTYPE,
        *SPARSE,
        *RANDOM,
    )
}
SAME_CODE = "it is another name of a function that has these checks"
BY_NAME |= {
    other: replace(BY_NAME[name], function=OPERATORS[other], no_grad=SAME_CODE, no_vmap=SAME_CODE)
    for other, name in ALIASES.items()
}
CASES = list(BY_NAME.values())
