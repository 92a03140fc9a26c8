"""Every operator of the table, against PyTorch and with the mistakes that the vendor lists."""

import numpy as np
import pytest
import torch

import opwire
from opwire import aclnn
from opwire.aclnn.table import OPERATORS, Kind
from tests.aclnn.cases import CASES, OUT, Case
from tests.aclnn.steps import assert_fails, copied_in, copied_out, run, view

NULL, INVALID = 161001, 161002
pytestmark = pytest.mark.usefixtures("embedded")


def in_place(case):
    """The same call in the form that writes into its first argument, if there is one that can."""
    first, result = case.arguments[0], case.results[0]
    if f"aclnnInplace{case.name}" in OPERATORS and first.dtype == result.dtype:
        yield Case(f"Inplace{case.name}", case.arguments[:-1], case.results)


ALL_CASES = [*CASES, *(form for case in CASES for form in in_place(case))]
FIRST_CASES = {case.name: case for case in reversed(ALL_CASES)}


def placed(x):
    """On the device, and with its axes reversed in memory."""
    if isinstance(x, list):
        return [placed(member) for member in x]
    if not isinstance(x, torch.Tensor):
        return x
    values = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    copy = opwire.asarray(values.T.copy(), str(x.dtype).removeprefix("torch.")).copy()
    return copy.T


def arguments_of(case):
    blanks = (torch.full_like(x, 1) for x in case.results)
    return [placed(next(blanks) if x is OUT else x) for x in case.arguments]


def first_phase(name, arguments):
    return getattr(aclnn, f"aclnn{name}GetWorkspaceSize")(*arguments)


def test_every_operator_has_a_case():
    assert {f"aclnn{name}" for name in FIRST_CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", ALL_CASES, ids=lambda case: case.name)
def test_values(case):
    arguments = arguments_of(case)
    run(f"aclnn{case.name}", *arguments)
    outputs = [x for x, given in zip(arguments, case.arguments, strict=True) if given is OUT]
    for output, expected in zip(outputs or arguments[:1], case.results, strict=True):
        found = torch.tensor(output.astype("float64").numpy()).to(expected.dtype)
        torch.testing.assert_close(found, expected)


def test_each_required_pointer_is_checked():
    for name, case in FIRST_CASES.items():
        arguments = arguments_of(case)
        for place, parameter in enumerate(OPERATORS[f"aclnn{name}"].parameters):
            if parameter.kind.is_pointer and not parameter.is_optional:
                changed = [*arguments[:place], None, *arguments[place + 1 :]]
                assert_fails(first_phase(name, changed), NULL, f"{parameter.name} is null")


def test_each_output_has_to_have_its_shape_and_each_input_8_axes_at_most():
    for name, case in FIRST_CASES.items():
        arguments = arguments_of(case)
        for place, x in enumerate(arguments):
            if OPERATORS[f"aclnn{name}"].parameters[place].kind is Kind.TENSOR and x is not None:
                shape = (*x.shape[:-1], 11) if case.arguments[place] is OUT else (1,) * 9
                changed = [*arguments[:place], opwire.ones(shape, x.dtype), *arguments[place + 1 :]]
                assert_fails(first_phase(name, changed), INVALID, "has shape")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("Silu", {"self": "int32"}, "self has dtype int32"),
        ("Relu", {"out": "float16"}, "out has dtype float16"),
        ("Add", {"out": "int32"}, "cannot hold"),
        ("Add", {"self": "int32", "other": "int32"}, "alpha is float64"),
        ("InplaceDivs", {"selfRef": "int32"}, "cannot hold"),
        ("PowTensorTensor", {"self": "bool", "exponent": "bool"}, "both bool"),
        ("Clamp", {"clipValueMin": None, "clipValueMax": None}, "both null"),
        ("GeluV2", {"approximate": 2}, "approximate is 2"),
        ("SwiGlu", {"dim": 1}, "even extent"),
        ("Softmax", {"dim": 3}, "dim 3 is out of range"),
        ("ReduceSum", {"dims": [0, -3]}, "at most once"),
        ("ReduceSum", {"dtype": aclnn.ACL_FLOAT}, "out has dtype int64"),
        ("Arange", {"step": 2}, "step is 2"),
        ("Slice", {"step": 0}, "step is 0"),
        ("Repeat", {"repeats": [2]}, "at least 3 counts"),
        ("Roll", {"shifts": [1]}, "expected 2"),
        ("ConstantPadNd", {"pad": [1]}, "expected pairs"),
        ("ReflectionPad1d", {"padding": [4, 0]}, "below the last extent"),
        ("IndexSelect", {"index": "float32"}, "index has dtype"),
        ("IndexFillTensor", {"index": [4]}, "an axis of 4"),
        ("LayerNorm", {"normalizedShape": [3]}, "the last extents"),
        ("GroupNorm", {"group": 3}, "a divisor"),
        ("GroupNorm", {"HxW": 41}, "as self has"),
        ("Mv", {"cubeMathType": 9}, "cubeMathType is 9"),
        ("AvgPool2d", {"paddings": [2]}, "at most half"),
        ("MaxPool", {"dilations": [2]}, "only ones"),
        ("RotaryPositionEmbedding", {"mode": 4}, "mode is 4"),
        ("FusedInferAttentionScoreV2", {"numHeads": 3}, "expected 3 heads"),
        ("FusedInferAttentionScoreV2", {"sparseMode": 3}, "requires one"),
        ("FusedInferAttentionScoreV2", {"actualSharedPrefixLenOptional": [1]}, "not supported"),
    ],
)
def test_refusals(name, changes, reason):
    """A string is the dtype that a tensor is converted to."""
    names = [x.name for x in OPERATORS[f"aclnn{name}"].parameters]
    arguments = dict(zip(names, arguments_of(FIRST_CASES[name]), strict=True))
    arguments |= {k: arguments[k].astype(x) if type(x) is str else x for k, x in changes.items()}
    assert_fails(first_phase(name, arguments.values()), INVALID, reason)


@pytest.mark.parametrize("order", ["C", "F"])
def test_int4_weights(device, order):
    weight = np.random.default_rng(0).integers(-8, 8, (64, 6), np.int8)
    nibbles = weight.ravel(order) & 15
    pointer = copied_in(nibbles[::2] | nibbles[1::2] << 4)
    packed = view(pointer, (64, 6), (6, 1) if order == "C" else (1, 64), 0, aclnn.ACL_INT4)
    x, y = opwire.eye(64, dtype="float16"), opwire.empty((64, 6), "float16")
    scale = opwire.full(1, 0.5, "float16")
    run("aclnnWeightQuantBatchMatmulV2", x, packed, scale, None, None, None, None, 0, y)
    np.testing.assert_array_equal(y.numpy(), weight / 2)
    assert_fails(aclnn.aclnnInplaceZeroGetWorkspaceSize(packed), INVALID, "INT4")


def test_an_image_with_channels_last(device):
    pixels, resized = np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3), (1, 4, 2, 3)
    pointers = copied_in(pixels), copied_in(np.zeros(resized, np.float32))
    image, out = (
        aclnn.aclCreateTensor(shape, 4, 0, None, 0, aclnn.ACL_FORMAT_NHWC, None, 0, pointer)
        for shape, pointer in zip((pixels.shape, resized), pointers, strict=True)
    )
    run("aclnnUpsampleNearest2d", image, [4, 2], out)
    np.testing.assert_array_equal(copied_out(pointers[1], resized), pixels.repeat(2, 1))
