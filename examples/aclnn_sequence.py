"""The whole aclnn sequence: im2col on one stream, then addr on its result on another.

    OPWIRE_URL=http://127.0.0.1:8470 python examples/aclnn_sequence.py

Start that server with `opwire serve`. Without OPWIRE_URL, it runs on the embedded engine.
"""

from typing import Any

import numpy as np

from opwire import aclnn
from opwire.aclnn import rt


def check(returned: Any) -> Any:
    """A call's results without the status, which comes last."""
    *results, status = returned if isinstance(returned, tuple) else (returned,)
    if status != aclnn.ACL_SUCCESS:
        raise SystemExit(f"error {status}: {aclnn.aclGetRecentErrMsg()}")
    return results[0] if len(results) == 1 else results


def copy_in(array: np.ndarray) -> tuple[int, Any]:
    """New device memory that holds a float32 array, and a tensor that describes it."""
    size, shape = array.nbytes, array.shape
    pointer = check(rt.malloc(size, aclnn.ACL_MEM_MALLOC_HUGE_FIRST))
    host = aclnn.util.bytes_to_ptr(array.tobytes())
    check(rt.memcpy(pointer, size, host, size, aclnn.ACL_MEMCPY_HOST_TO_DEVICE))
    tensor = aclnn.aclCreateTensor(
        shape, len(shape), aclnn.ACL_FLOAT, None, 0, aclnn.ACL_FORMAT_ND, shape, len(shape), pointer
    )
    return pointer, tensor


def main() -> None:
    check(aclnn.init())
    check(rt.set_device(0))
    first, second = check(rt.create_stream()), check(rt.create_stream())
    unfolded = check(rt.create_event())

    image_memory, image = copy_in(np.arange(12, dtype=np.float32).reshape(2, 2, 3))
    columns_memory, columns = copy_in(np.zeros((8, 4), np.float32))
    vec1_memory, vec1 = copy_in(np.arange(8, dtype=np.float32))
    vec2_memory, vec2 = copy_in(np.ones(4, np.float32))
    ones, twos = aclnn.aclCreateIntArray([1, 1], 2), aclnn.aclCreateIntArray([2, 2], 2)
    alpha = aclnn.aclCreateScalar(100, aclnn.ACL_FLOAT)

    # Kernel size, dilation, padding and stride.
    size, executor = check(
        aclnn.aclnnIm2colGetWorkspaceSize(image, twos, ones, ones, twos, columns)
    )
    check(aclnn.aclnnIm2col(None, size, executor, first))  # the workspace size is always 0
    check(rt.record_event(unfolded, first))

    size, executor = check(aclnn.aclnnInplaceAddrGetWorkspaceSize(columns, vec1, vec2, None, alpha))
    check(rt.stream_wait_event(second, unfolded))
    check(aclnn.aclnnInplaceAddr(None, size, executor, second))
    check(rt.synchronize_stream(second))

    size = 8 * 4 * 4
    host = check(rt.malloc_host(size))
    check(rt.memcpy(host, size, columns_memory, size, aclnn.ACL_MEMCPY_DEVICE_TO_HOST))
    print(np.frombuffer(aclnn.util.ptr_to_bytes(host, size), np.float32).reshape(8, 4))

    for tensor in (image, columns, vec1, vec2):
        check(aclnn.aclDestroyTensor(tensor))
    for array in (ones, twos):
        check(aclnn.aclDestroyIntArray(array))
    check(aclnn.aclDestroyScalar(alpha))
    for memory in (image_memory, columns_memory, vec1_memory, vec2_memory):
        check(rt.free(memory))
    check(rt.free_host(host))
    check(rt.destroy_event(unfolded))
    for stream in (first, second):
        check(rt.destroy_stream(stream))
    check(rt.reset_device(0))
    check(aclnn.finalize())


if __name__ == "__main__":
    main()
