"""Steps of the aclnn sequence that the tests share."""

import numpy as np

from opwire import aclnn
from opwire.aclnn import rt

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3


def ok(returned):
    *values, status = returned if isinstance(returned, tuple) else (returned,)
    assert status == 0, aclnn.aclGetRecentErrMsg()
    return values[0] if len(values) == 1 else values


def assert_fails(returned, status, reason):
    assert (returned[-1] if isinstance(returned, tuple) else returned) == status
    assert reason in aclnn.aclGetRecentErrMsg()


def copied_in(array):
    pointer, size = ok(rt.malloc(array.nbytes, 0)), array.nbytes
    ok(rt.memcpy(pointer, size, aclnn.util.bytes_to_ptr(array.tobytes()), size, TO_DEVICE))
    return pointer


def copied_out(pointer, shape, dtype=np.float32):
    array = np.empty(shape, dtype)
    ok(rt.memcpy(array, array.nbytes, pointer, array.nbytes, TO_HOST))
    return array


def view(pointer, shape, strides=None, offset=0, data_type=aclnn.ACL_FLOAT):
    rank = len(shape)
    return aclnn.aclCreateTensor(shape, rank, data_type, strides, offset, 2, shape, rank, pointer)


def run(name, *arguments, stream=None):
    size, executor = ok(getattr(aclnn, f"{name}GetWorkspaceSize")(*arguments))
    ok(getattr(aclnn, name)(None, size, executor, stream))
