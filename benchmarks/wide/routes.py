"""The three ways to reach a function, each with its subjects: samples and peers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
import msgspec
import numpy as np
import scipy.special
import torch

import opwire
from benchmarks.wide.scaling import Arguments, found, memory_of
from opwire.array_api.catalog import served_functions
from opwire.prims.layout import strided
from opwire.torch.tensors import host_array, host_tensor
from opwire_service.process import RunningServer
from tests.operators.table import all_cases, convert, leaves

Run = Callable[[], Any]
Shapes = list[tuple[int, ...]]
# Puts the operands in place, and returns what is then timed.
Peer = Callable[[Arguments], Run]

_NUMPY = (np, np.linalg, np.fft, scipy.special)
_PYTORCH = (torch, torch.nn.functional, torch.linalg, torch.fft)


@dataclass(frozen=True)
class Subject:
    name: str
    function: Callable[..., Any]
    samples: Callable[[], list[Arguments]]
    # That of the samples, then the others that the function takes.
    dtypes: tuple[np.dtype, ...]
    peers: dict[str, Peer]


def _torch_view(x: np.ndarray, device: str = "cpu") -> torch.Tensor:
    memory, strides = memory_of(x)
    return host_tensor(memory.copy()).to(device).as_strided(x.shape, strides)


def _on_numpy(function: Callable[..., Any], arguments: Arguments) -> Run:
    args, kwargs = arguments
    return partial(function, *args, **kwargs)


def _on_torch(function: Callable[..., Any], arguments: Arguments) -> Run:
    args, kwargs = convert(arguments, np.ndarray, _torch_view)
    return partial(function, *args, **kwargs)


def _namesakes(name: str) -> dict[str, Peer]:
    last = name.rpartition(".")[2]
    return {
        f"{module.__name__}.{last}": partial(adapter, getattr(module, last))
        for modules, adapter in ((_NUMPY, _on_numpy), (_PYTORCH, _on_torch))
        for module in modules
        if callable(getattr(module, last, None))
    }


def shapes_of(result: Any) -> Shapes:
    return [tuple(x.shape) for x in leaves(result) if hasattr(x, "shape")]


class Client:
    """The functions of every front end, called from Python."""

    name = "client"

    def __init__(self, server: RunningServer, context: opwire.Context) -> None:
        self.context = context

    @staticmethod
    def subjects() -> Iterator[Subject]:
        names = {function: name for name, function in served_functions().items()}
        by_name = defaultdict(list)
        for case in all_cases():
            by_name[names.get(case.function, case.function.__name__)].append(case)
        for name, cases in by_name.items():
            case = max(cases, key=lambda case: len(case.samples))
            if not case.samples and not case.edges:
                continue
            peers = _namesakes(name)
            if hasattr(case.reference, "torch_function"):
                peers["its PyTorch oracle"] = partial(_on_torch, case.reference.torch_function)
            # MindSpore's others return recorded results, or write into their arguments.
            elif not name.startswith("mindspore."):
                peers["its oracle"] = partial(_on_numpy, case.reference)

            def samples(case: Any = case) -> list[Arguments]:
                given = [sample.arrays(case.dtypes[0]) for sample in case.samples or case.edges]
                return convert(given, np.ndarray, np.ndarray.copy)  # row-major

            yield Subject(name, case.function, samples, tuple(case.dtypes), peers)

    def idle(self) -> Run:
        """The least that a call can cost: one small operator, and the wait for it."""
        return self._finished(partial(opwire.negative, opwire.zeros(1)))

    def prepare(self, subject: Subject, arguments: Arguments) -> Run:
        def view(x: np.ndarray) -> opwire.Tensor:
            memory, strides = memory_of(x)
            whole = opwire.asarray(memory)
            return opwire.Tensor(whole.buffer, strided(whole.dtype, x.shape, strides), 0)

        args, kwargs = convert(arguments, np.ndarray, view)
        return self._finished(partial(subject.function, *args, **kwargs))

    def shapes(self, result: Any) -> Shapes:
        return shapes_of(result)

    def peak_bytes(self, run: Run) -> int:
        self.context.reset_peak_memory()
        run()
        return self.context.memory_stats()["peak_bytes"]

    def release(self) -> None:
        """Tensors free themselves."""

    def _finished(self, call: Run) -> Run:
        def run() -> Any:
            result = call()
            self.context.synchronize()
            return result

        return run


class Device(Client):
    """PyTorch's operators on "npu", with the samples of its OpInfo database."""

    name = "device"

    @staticmethod
    def subjects() -> Iterator[Subject]:
        from tests.torch_device.opinfo import entries  # noqa: PLC0415

        others = (torch.float16, torch.float64, torch.int64)
        for name, op in entries().items():

            def samples(op: Any = op) -> list[Arguments]:
                given = [
                    ((x.input, *x.args), x.kwargs) for x in op.sample_inputs("cpu", torch.float)
                ]
                given.sort(key=lambda x: -sum(t.numel() for t in found(x, torch.Tensor)[:1]))
                return convert(given[:3], torch.Tensor, lambda x: host_array(x).copy())

            taken = [torch.float32, *(x for x in others if x in op.supported_dtypes("cpu"))]
            kinds = tuple(np.dtype(str(x).removeprefix("torch.")) for x in taken)
            yield Subject(name, op, samples, kinds, {"PyTorch": partial(_on_torch, op)})

    def idle(self) -> Run:
        return self._finished(torch.zeros(1, device="npu").neg)

    def prepare(self, subject: Subject, arguments: Arguments) -> Run:
        moved = convert(arguments, str | torch.device, lambda x: "npu" if str(x) == "cpu" else x)
        args, kwargs = convert(moved, np.ndarray, partial(_torch_view, device="npu"))
        return self._finished(partial(subject.function, *args, **kwargs))


class Http:
    """`POST /v1/ops/{name}` on handles, and a second request that frees the results."""

    name = "http"

    def __init__(self, server: RunningServer, context: opwire.Context) -> None:
        headers = {
            "authorization": f"Bearer {server.token}",
            "content-type": "application/msgpack",
            "accept": "application/msgpack",
        }
        self._http = httpx.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)
        self._id = self._post("/v1/contexts", {})["id"]
        self._batches = 0
        self._held: list[int] = []

    @staticmethod
    def subjects() -> Iterator[Subject]:
        return (subject for subject in Client.subjects() if subject.name in served_functions())

    def idle(self) -> Run:
        return self._call("negative", ([np.zeros(1)], {}))

    def prepare(self, subject: Subject, arguments: Arguments) -> Run:
        return self._call(subject.name, arguments)

    def shapes(self, result: Any) -> Shapes:
        return [tuple(x["shape"]) for x in leaves(result) if isinstance(x, dict) and "shape" in x]

    def peak_bytes(self, run: Run) -> int:
        """Not measured: the engine runs the same calls as for the client."""
        return 0

    def release(self) -> None:
        self._finish(self._held)
        self._held = []

    def _call(self, name: str, arguments: Arguments) -> Run:
        args, kwargs = convert(
            arguments, np.ndarray | np.generic | np.dtype | complex, self._spelled
        )

        def run() -> Any:
            outputs = self._kept(name, args, kwargs)
            self._finish(
                [x["handle"] for x in leaves(outputs) if isinstance(x, dict) and "handle" in x]
            )
            return outputs

        return run

    def _spelled(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, complex):
            return {"real": value.real, "imag": value.imag}
        if isinstance(value, np.generic):
            return value.item()
        memory, strides = memory_of(value)
        inline = {"dtype": value.dtype.name, "shape": memory.shape, "data": memory.tobytes()}
        (kept,) = self._kept("asarray", [inline], {"copy": True})
        self._held.append(kept["handle"])
        return {"handle": kept["handle"], "shape": value.shape, "strides": strides}

    def _kept(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        body = {"args": args, "kwargs": kwargs, "context": self._id, "keep": True}
        return self._post(f"/v1/ops/{name}", body)["outputs"]

    def _finish(self, handles: list[int]) -> None:
        batch = {"number": self._batches, "free": handles, "wait": "context"}
        self._batches += 1
        acknowledged = [self._batches - 2] if self._batches > 1 else []
        self._post(f"/v1/contexts/{self._id}/batches", batch | {"acknowledge": acknowledged})

    def _post(self, path: str, body: Any) -> Any:
        response = self._http.post(path, content=msgspec.msgpack.encode(body))
        answer = msgspec.msgpack.decode(response.content)
        if response.is_error:
            raise RuntimeError(str(answer))
        return answer


Route = Client | Http
ROUTES: dict[str, type[Route]] = {route.name: route for route in (Client, Device, Http)}


def elements(arguments: Arguments, results: Shapes) -> int:
    """The work that a call cannot avoid: reading its operands and writing its results."""
    return sum(x.size for x in found(arguments, np.ndarray)) + sum(map(math.prod, results))
