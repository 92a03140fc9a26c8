"""Capturing a stream's operators and device copies, to queue them again in one call."""

from collections.abc import Callable

from opwire.aclnn import constants as acl
from opwire.aclnn.device import CAPTURES, DEVICES, STREAMS, Handles, require_uncaptured, submit
from opwire.aclnn.status import acl_error, value_and_acl_error
from opwire.runtime.context import Context

_MODELS: Handles[tuple[Context, list[Callable[[], None]]]] = Handles("modelRI")


@acl_error
def begin(stream: int, mode: int) -> int:
    """The modes differ in which calls other threads may make meanwhile. Here they may make all."""
    if not acl.ACL_MODEL_RI_CAPTURE_MODE_GLOBAL <= mode <= acl.ACL_MODEL_RI_CAPTURE_MODE_RELAXED:
        raise ValueError(f"mode is {mode}; expected 0, 1 or 2")
    CAPTURES[require_uncaptured(STREAMS.find(stream))] = []
    return acl.ACL_SUCCESS


@value_and_acl_error
def end(stream: int) -> tuple[int, int]:
    queue = STREAMS.find(stream)
    if queue not in CAPTURES:
        raise ValueError("the stream is not being captured; call aclmdlRICaptureBegin first")
    return _MODELS.add((queue.device, CAPTURES.pop(queue)), queue.device), acl.ACL_SUCCESS


@acl_error
def execute(model: int, stream: int) -> int:
    context, captured = _MODELS.find(model)
    queue = DEVICES.stream(stream, context)
    for work in captured:
        submit(queue, work)
    return acl.ACL_SUCCESS


@acl_error
def destroy(model: int) -> int:
    _MODELS.remove(model)
    return acl.ACL_SUCCESS
