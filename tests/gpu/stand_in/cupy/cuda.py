from types import SimpleNamespace

from simulated import kernels, memory
from simulated.functions import malloc_async as malloc_async
from simulated.functions import using_allocator as using_allocator
from simulated.kernels import Module as Module
from simulated.memory import MemoryPointer as MemoryPointer
from simulated.memory import UnownedMemory as UnownedMemory
from simulated.streams import Event as Event
from simulated.streams import Graph as Graph
from simulated.streams import Stream as Stream
from simulated.streams import get_elapsed_time as get_elapsed_time

compiler = kernels
runtime = SimpleNamespace(
    CUDARuntimeError=memory.CUDARuntimeError,
    getDeviceCount=lambda: 1,
    getDeviceProperties=lambda index: {"name": b"a stand-in"},
    setDevice=lambda index: None,
    deviceGetDefaultMemPool=lambda index: None,
    memPoolSetAttribute=lambda pool, attribute, value: None,
    cudaMemPoolAttrReleaseThreshold=4,
    mallocAsync=memory.malloc_async,
    freeAsync=memory.free_async,
    memcpyAsync=memory.memcpy_async,
    memcpyHostToDevice=1,
    memcpyDeviceToHost=2,
)


class Device:
    def __init__(self, index):
        self.mem_info = (len(memory.device.bytes),) * 2
