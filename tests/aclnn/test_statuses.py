"""Each cause of each status that the operators return."""

import numpy as np
import pytest

import opwire
from opwire import aclnn, broadcast_to, ones
from tests.aclnn.steps import assert_fails, ok

NULL, INVALID = 161001, 161002
pytestmark = pytest.mark.usefixtures("embedded")


def made(arguments):
    """A tuple stands for a tensor of that shape, float32 unless it ends with a dtype."""

    def tensor(*shape):
        named = shape and isinstance(shape[-1], str)
        return ones(shape[:-1], shape[-1]) if named else ones(shape, "float32")

    return {name: tensor(*x) if type(x) is tuple else x for name, x in arguments.items()}


IM2COL = {
    "self": (2, 2, 3),
    "kernelSize": [2, 2],
    "dilation": [1, 1],
    "padding": [1, 1],
    "stride": [2, 2],
    "out": (8, 4),
}
ARRAYS = ("kernelSize", "dilation", "padding", "stride")


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        *[({name: None}, NULL, f"{name} is null") for name in IM2COL],
        ({"self": (2, 2, 3, "int32"), "out": None}, NULL, "out is null"),
        *[({"self": (2, 2, 3, x)}, INVALID, f"self has dtype {x}") for x in ("int32", "float64")],
        *[({"self": x}, INVALID, "expected 3 to 4 axes") for x in [(2, 3), (1, 1, 2, 2, 3)]],
        *[({"self": x}, INVALID, "C, H and W") for x in [(0, 2, 3), (2, 0, 3), (1, 2, 2, 0)]],
        *[({name: x}, INVALID, f"{name} is {x}") for name in ARRAYS for x in ([2], [2, 2, 2])],
        *[({x: [1, 0]}, INVALID, f"{x} is [1, 0]") for x in ("kernelSize", "dilation", "stride")],
        ({"padding": [-1, 0]}, INVALID, "padding is [-1, 0]"),
        *[({"kernelSize": x}, INVALID, "the kernel spans") for x in ([5, 2], [2, 6])],
        *[({"out": x}, INVALID, "out has shape") for x in [(4, 8), (1, 8, 4), (32,)]],
        ({"self": np.ones((2, 2, 3))}, INVALID, "expected an aclTensor or an opwire.Tensor"),
    ],
)
def test_im2col(changes, status, reason):
    returned = aclnn.aclnnIm2colGetWorkspaceSize(**made(IM2COL | changes))
    assert returned[:2] == (0, None)
    assert_fails(returned, status, reason)


SHARED = {"vec1": (3,), "vec2": (2,), "betaOptional": None, "alphaOptional": None}
ADDR = {"self": (3, 2), **SHARED, "out": (3, 2)}
INTEGERS = {"self": (3, 2, "int32"), "vec1": (3, "bool"), "vec2": (2, "uint8")}
ADDR_ROWS = [
    *[({name: None}, NULL, "is null") for name in ("self", "vec1", "vec2")],
    ({"self": (3, 2, "uint16"), "vec2": None}, NULL, "vec2 is null"),
    *[({x: (*ADDR[x], "uint32")}, INVALID, "has dtype uint32") for x in ("self", "vec1", "vec2")],
    ({"betaOptional": 1j}, INVALID, "beta has dtype complex128"),
    ({"alphaOptional": aclnn.aclCreateScalar(1, aclnn.ACL_UINT16)}, INVALID, "dtype uint16"),
    ({"betaOptional": True}, INVALID, "beta is a bool"),
    ({**INTEGERS, "alphaOptional": False}, INVALID, "alpha is a bool"),
    ({**INTEGERS, "betaOptional": 1.0}, INVALID, "no tensor is floating"),
    ({**INTEGERS, "alphaOptional": aclnn.aclCreateScalar(1, 0)}, INVALID, "alpha is float32"),
    ({"vec1": (3, 1)}, INVALID, "vec1 has shape (3, 1)"),
    ({"vec2": ()}, INVALID, "vec2 has shape ()"),
    ({"self": (1, 3, 2)}, INVALID, "has shape (1, 3, 2)"),
    ({"self": (2, 3), "betaOptional": 0}, INVALID, "has shape (2, 3)"),
    ({"vec1": (1,), "out": (1, 2)}, INVALID, "has shape (3, 2)"),
]


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        *ADDR_ROWS,
        ({"out": None}, NULL, "out is null"),
        ({"out": (3, 2, "complex64")}, INVALID, "out has dtype complex64"),
        ({"out": (2, 3)}, INVALID, "out has shape (2, 3)"),
    ],
)
def test_addr(changes, status, reason):
    assert_fails(aclnn.aclnnAddrGetWorkspaceSize(**made(ADDR | changes)), status, reason)


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [*ADDR_ROWS, *[({"self": x}, INVALID, f"selfRef has shape {x}") for x in [(2,), (1, 2)]]],
)
def test_addr_in_place(changes, status, reason):
    *arguments, _ = made(ADDR | changes).values()
    assert_fails(aclnn.aclnnInplaceAddrGetWorkspaceSize(*arguments), status, reason)


def test_an_output_may_not_overlap_itself():
    out = broadcast_to(ones(2, "float32"), (3, 2))
    returned = aclnn.aclnnAddrGetWorkspaceSize(**made(ADDR | {"out": out}))
    assert_fails(returned, INVALID, "more than once")


def test_misuse_of_the_second_phase_touches_nothing():
    arguments = made(ADDR)
    _, executor = ok(aclnn.aclnnAddrGetWorkspaceSize(**arguments))
    assert_fails(aclnn.aclnnAddr(None, 0, None, None), NULL, "executor is null")
    assert_fails(aclnn.aclnnInplaceAddr(None, 0, executor, None), INVALID, "is aclnnAddr's")
    assert_fails(aclnn.aclnnAddr(None, -1, executor, None), INVALID, "workspaceSize is -1")
    assert_fails(aclnn.aclnnAddr(512, 8, executor, None), INVALID, "workspace is 0x200")
    assert_fails(aclnn.aclnnAddr(None, 0, executor, 10**9), INVALID, "is not known")
    assert (arguments["out"].numpy() == 1).all()
    ok(aclnn.aclnnAddr(None, 0, executor, None))
    arguments["out"] += 5
    assert_fails(aclnn.aclnnAddr(None, 0, executor, None), INVALID, "spent")
    assert_fails(aclnn.aclSetAclOpExecutorRepeatable(executor), INVALID, "spent")
    assert (arguments["out"].numpy() == 7).all()


def test_contexts_do_not_mix_and_a_closed_one_is_a_runtime_error():
    outside = ones(3, "float32")
    with opwire.connect("embedded"):
        arguments = made(ADDR)
        returned = aclnn.aclnnAddrGetWorkspaceSize(**arguments | {"vec1": outside})
        assert_fails(returned, INVALID, "different contexts")
        _, executor = ok(aclnn.aclnnAddrGetWorkspaceSize(**arguments))
    assert_fails(aclnn.aclnnAddr(None, 0, executor, None), 361001, "closed")
