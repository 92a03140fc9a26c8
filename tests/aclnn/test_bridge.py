"""What a program meets only when one thread frees memory while another is in a call."""

import socket
import struct
import sys

import pytest

from opwire import aclnn
from opwire.aclnn import rt
from opwire.aclnn.device import STREAMS
from opwire.aclnn.executors import Call
from opwire.aclnn.memory import DEVICE_MEMORY
from opwire.aclnn.table import OPERATORS
from opwire.aclnn.toolkit.bridge import Bridge
from opwire.aclnn.toolkit.runtime_calls import RUNTIME_CALLS
from opwire.aclnn.toolkit.sources import FIRST_PHASE, SECOND_PHASE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the toolkit is for Linux")


def packed(*words):
    return struct.pack(f"{len(words)}q", *words)


def zeroing(pointer):
    tensor = (aclnn.ACL_FLOAT, aclnn.ACL_FORMAT_ND, 0, pointer, 1, 4)
    return list(OPERATORS).index("aclnnInplaceZero"), len(tensor), *tensor


def status_of(bridge, name, *arguments):
    return bridge._answer(packed([x.name for x in RUNTIME_CALLS].index(name), *arguments))[0]


@pytest.fixture
def ends(device, monkeypatch):
    monkeypatch.setattr(DEVICE_MEMORY, "watchers", [])
    monkeypatch.setattr(STREAMS, "watchers", [])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, Bridge(theirs, is_current=True)


def test_a_call_that_was_checked_during_a_free_is_checked_again(ends, monkeypatch):
    (_, bridge), (pointer, _) = ends, rt.malloc(16)
    request, tensors = packed(FIRST_PHASE, *zeroing(pointer)), Call.tensors
    with monkeypatch.context() as patch:
        patch.setattr(Call, "tensors", lambda call: (tensors(call), rt.free(pointer))[0])
        assert bridge._answer(request)[0] == 0
    assert bridge._answer(request)[0] == aclnn.ACLNN_ERR_PARAM_INVALID


@pytest.mark.parametrize("wait", ["aclrtSynchronizeStream", "aclrtDestroyStream"])
def test_a_posted_call_fails_on_its_own_stream(ends, wait):
    posts, bridge = ends
    (pointer, _), (stream, _), (other, _) = rt.malloc(16), rt.create_stream(), rt.create_stream()
    request = packed(SECOND_PHASE, 0, 0, stream, *zeroing(pointer))
    posts.sendall(packed(len(request)) + request)
    rt.free(pointer)
    bridge._drain()
    assert status_of(bridge, wait, other) == 0
    assert status_of(bridge, wait, stream) == aclnn.ACL_ERROR_RT_PARAM_INVALID
    assert status_of(bridge, "aclrtSynchronizeDevice") == 0
