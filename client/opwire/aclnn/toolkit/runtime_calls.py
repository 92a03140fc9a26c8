"""The table of C functions that are not operators, each with the Python function that does it.

That function takes the parameters which are not marked `out`. It returns those that are, and
then the status.
"""

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from opwire.aclnn import constants as acl
from opwire.aclnn import lifetime, rt
from opwire.aclnn.toolkit import captures, channel, mappings
from opwire.aclnn.toolkit.channel import ProgramPointer


class Parameter(NamedTuple):
    type: str
    name: str
    is_output: bool


class RuntimeCall(NamedTuple):
    name: str
    parameters: list[Parameter]
    function: Callable[..., Any]
    # Of a request's words. A size may have its top bit set.
    words: struct.Struct


def _call(prototype: str, function: Callable[..., Any]) -> RuntimeCall:
    name, _, declared = prototype.removesuffix(")").partition("(")
    found = re.findall(r"(out )?(\w[^,]*?)(\w+)(?:, |$)", declared)
    parameters = [Parameter(kind, x, bool(out)) for out, kind, x in found]
    codes = [
        "Q" if x.type in ("size_t ", "uint64_t ") else "q" for x in parameters if not x.is_output
    ]
    return RuntimeCall(name, parameters, function, struct.Struct("".join(codes)))


def _copying(function: Callable[..., int]) -> Callable[..., int]:
    def copy(dst: int, dest_max: int, src: int, count: int, *rest: int) -> int:
        if not count:  # in C that is no mistake
            return acl.ACL_SUCCESS
        return function(
            dst and ProgramPointer(dst), dest_max, src and ProgramPointer(src), count, *rest
        )

    return copy


def _filling(function: Callable[..., int]) -> Callable[..., int]:
    def fill(pointer: int, max_count: int, value: int, count: int, *rest: int) -> int:
        if not count:
            return acl.ACL_SUCCESS
        return function(pointer and ProgramPointer(pointer), max_count, value, count, *rest)

    return fill


_COPY = "void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind"
_FILL = "void *devPtr, size_t maxCount, int32_t value, size_t count"

_PROTOTYPES: dict[str, Callable[..., Any]] = {
    "aclInit(const char *configPath)": lambda _: lifetime.init(),
    "aclFinalize()": lifetime.finalize,
    "aclrtGetDeviceCount(out uint32_t *count)": rt.get_device_count,
    "aclrtSetDevice(int32_t deviceId)": rt.set_device,
    "aclrtGetDevice(out int32_t *deviceId)": rt.get_device,
    "aclrtResetDevice(int32_t deviceId)": rt.reset_device,
    "aclrtSynchronizeDevice()": rt.synchronize_device,
    "aclrtGetRunMode(out aclrtRunMode *runMode)": rt.get_run_mode,
    "aclrtDeviceCanAccessPeer(out int32_t *canAccessPeer, int32_t deviceId, "
    "int32_t peerDeviceId)": rt.device_can_access_peer,
    "aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags)": (
        rt.device_enable_peer_access
    ),
    "aclrtCreateContext(out aclrtContext *context, int32_t deviceId)": rt.create_context,
    "aclrtDestroyContext(aclrtContext context)": rt.destroy_context,
    "aclrtSetCurrentContext(aclrtContext context)": rt.set_context,
    "aclrtGetCurrentContext(out aclrtContext *context)": rt.get_context,
    "aclrtCreateStream(out aclrtStream *stream)": rt.create_stream,
    "aclrtCreateStreamWithConfig(out aclrtStream *stream, uint32_t priority, uint32_t flag)": (
        rt.create_stream_with_config
    ),
    "aclrtDestroyStream(aclrtStream stream)": rt.destroy_stream,
    "aclrtSynchronizeStream(aclrtStream stream)": rt.synchronize_stream,
    "aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout)": (
        rt.synchronize_stream_with_timeout
    ),
    "aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event)": rt.stream_wait_event,
    "aclrtCreateEvent(out aclrtEvent *event)": rt.create_event,
    "aclrtCreateEventWithFlag(out aclrtEvent *event, uint32_t flag)": rt.create_event_with_flag,
    "aclrtCreateEventExWithFlag(out aclrtEvent *event, uint32_t flag)": rt.create_event_with_flag,
    "aclrtDestroyEvent(aclrtEvent event)": rt.destroy_event,
    "aclrtRecordEvent(aclrtEvent event, aclrtStream stream)": rt.record_event,
    "aclrtSynchronizeEvent(aclrtEvent event)": rt.synchronize_event,
    "aclrtQueryEventStatus(aclrtEvent event, out aclrtEventRecordedStatus *status)": (
        rt.query_event_status
    ),
    "aclrtEventElapsedTime(out float *ms, aclrtEvent startEvent, aclrtEvent endEvent)": (
        rt.event_elapsed_time
    ),
    "aclrtMalloc(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)": rt.malloc,
    "aclrtFree(void *devPtr)": rt.free,
    "aclrtGetMemInfo(aclrtMemAttr attr, out size_t *free, out size_t *total)": rt.get_mem_info,
    f"aclrtMemcpy({_COPY})": _copying(rt.memcpy),
    f"aclrtMemcpyAsync({_COPY}, aclrtStream stream)": _copying(rt.memcpy_async),
    f"aclrtMemset({_FILL})": _filling(rt.memset),
    f"aclrtMemsetAsync({_FILL}, aclrtStream stream)": _filling(rt.memset_async),
    "aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *prop, "
    "aclrtMemGranularityOptions option, out size_t *granularity)": mappings.granularity,
    "aclrtMallocPhysical(out aclrtDrvMemHandle *handle, size_t size, "
    "const aclrtPhysicalMemProp *prop, uint64_t flags)": mappings.malloc_physical,
    "aclrtFreePhysical(aclrtDrvMemHandle handle)": mappings.free_physical,
    "aclrtReserveMemAddress(out void **virPtr, size_t size, size_t alignment, void *expectPtr, "
    "uint64_t flags)": mappings.reserve,
    "aclrtReleaseMemAddress(void *virPtr)": mappings.release,
    "aclrtMapMem(void *virPtr, size_t size, size_t offset, aclrtDrvMemHandle handle, "
    "uint64_t flags)": mappings.map_memory,
    "aclrtUnmapMem(void *virPtr)": mappings.unmap,
    "aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode mode)": captures.begin,
    "aclmdlRICaptureEnd(aclrtStream stream, out aclmdlRI *modelRI)": captures.end,
    "aclmdlRIExecuteAsync(aclmdlRI modelRI, aclrtStream stream)": captures.execute,
    "aclmdlRIDestroy(aclmdlRI modelRI)": captures.destroy,
    # These are for shim/host.c, which has the public functions of the same names.
    "opw_aclrtMallocHost(void *hostPtr, size_t size)": channel.note_pinned,
    "opw_aclrtFreeHost(void *hostPtr, out size_t *size)": channel.forget_pinned,
}

RUNTIME_CALLS = [_call(prototype, function) for prototype, function in _PROTOTYPES.items()]
