"""`acl.init` and `acl.finalize`."""

from opwire.aclnn import constants as acl
from opwire.aclnn.device import DEVICES
from opwire.aclnn.memory import HOST_MEMORY
from opwire.aclnn.status import StatusError, acl_error

__all__ = ["finalize", "init"]


class _Process:
    initialized = False
    finalized = False


@acl_error
def init(config_path: str | None = None) -> int:
    """Begin using the runtime. The configuration is for Ascend's own tools, and is not read."""
    if _Process.initialized:
        raise StatusError(acl.ACL_ERROR_REPEAT_INITIALIZE, "already called; call finalize first")
    _Process.initialized = True
    return acl.ACL_SUCCESS


@acl_error
def finalize() -> int:
    """Release all memory, streams and events. `init` may be called again afterwards."""
    if not _Process.initialized:
        if _Process.finalized:
            raise StatusError(acl.ACL_ERROR_REPEAT_FINALIZE, "already called; call init first")
        raise StatusError(acl.ACL_ERROR_UNINITIALIZE, "init has not been called")
    _Process.initialized, _Process.finalized = False, True
    DEVICES.clear()
    HOST_MEMORY.clear()
    return acl.ACL_SUCCESS
