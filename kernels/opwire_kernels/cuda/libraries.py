"""cuBLAS and cuDNN. CuPy has no cuDNN, and refuses cuBLAS calls while a graph is being captured."""

import ctypes
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from opwire.prims import dtypes
from opwire.prims.dtypes import DType
from opwire_kernels.cuda.streams import CudaStream

# The letters in which signatures are given.
_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64}


class LibraryError(RuntimeError):
    pass


class LibraryMemoryError(LibraryError, MemoryError):
    pass


class Library:
    """Its functions are attributes, named without its prefix. They raise on any bad status."""

    def __init__(
        self, name: str, suffix: str, out_of_memory: Container[int], signatures: Mapping[str, str]
    ) -> None:
        self._out_of_memory = out_of_memory
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
        self._idle: dict[int, list[ctypes.c_void_p]] = {}
        self._create = self._function(f"{name}Create{suffix}", "p")
        self._set_stream = self._function(f"{name}SetStream{suffix}", "pp")
        for function, letters in signatures.items():
            setattr(self, function, self._function(name + function, letters))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    @contextmanager
    def handle(self, stream: CudaStream) -> Iterator[ctypes.c_void_p]:
        """A handle that launches on the stream, and that no other thread is using."""
        idle = self._idle.setdefault(stream.streams.index, [])
        try:
            handle = idle.pop()
        except IndexError:
            self._create(ctypes.byref(handle := ctypes.c_void_p()))
        try:
            self._set_stream(handle, stream.raw.ptr)
            yield handle
        finally:
            idle.append(handle)

    def _function(self, name: str, letters: str) -> Any:
        function = self._library[name]
        function.argtypes = [_TYPES[letter] for letter in letters]
        function.errcheck = self._require_success
        return function

    def _require_success(self, status: Any, function: Any, _arguments: Any) -> Any:
        if status in self._out_of_memory:
            raise LibraryMemoryError(f"the GPU is out of memory ({function.__name__})")
        if status:
            raise LibraryError(f"{function.__name__} gave status {status}")
        return status


def one_and_zero(dtype: DType) -> tuple[bytes, bytes]:
    """The factors of the product and of what was there, for a result of this dtype."""
    one, zero = (np.array(value, dtypes.accumulator(dtype)).tobytes() for value in (1, 0))
    return one, zero


cublas = Library(
    "cublas",
    "_v2",
    {3},  # CUBLAS_STATUS_ALLOC_FAILED
    {
        "SetMathMode": "pi",
        "SetWorkspace_v2": "ppl",
        "GemmStridedBatchedEx": "piiiiip" + "piil" * 2 + "p" + "piil" + "iii",
    },
)
cudnn = Library(
    "cudnn",
    "",
    {4003, 4004},  # CUDNN_STATUS_INTERNAL_ERROR_{HOST,DEVICE}_ALLOCATION_FAILED
    {
        **{f"Create{kind}Descriptor": "p" for kind in ("Tensor", "Filter", "Convolution")},
        **{f"Destroy{kind}Descriptor": "p" for kind in ("Tensor", "Filter", "Convolution")},
        "SetTensorNdDescriptor": "piipp",
        "SetFilterNdDescriptor": "piiip",
        "SetConvolutionNdDescriptor": "pipppii",
        "SetConvolutionGroupCount": "pi",
        "SetConvolutionMathType": "pi",
        **{
            name.format(direction): letters
            for direction in ("Forward", "BackwardData", "BackwardFilter")
            for name, letters in (
                ("GetConvolution{}Algorithm_v7", "pppppipp"),
                ("GetConvolution{}WorkspaceSize", "pppppip"),
                ("Convolution{}", "pppppppiplppp"),
            )
        },
    },
)
