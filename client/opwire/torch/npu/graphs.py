"""Capture and replay, as `torch.npu.NPUGraph` offers them, on the programs that `compile` uses."""

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_flatten, tree_unflatten

import opwire.array_api as xp
from opwire.array_api.dispatch import copy_into
from opwire.array_api.recording import recording_to
from opwire.array_api.tensor import Tensor
from opwire.prims import dtypes
from opwire.prims.core import Attrs, Primitive
from opwire.runtime.buffers import Buffer
from opwire.torch.compiling.operands import Operands
from opwire.torch.compiling.programs import Programs
from opwire.torch.npu import graph_tasks
from opwire.torch.npu.optimizers import checking_steps
from opwire.torch.tensors import capturing
from opwire.transforms.compiling import Program, can_replay
from opwire.transforms.compiling.recorder import GraphRecorder

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "make_graphed_callables"]

_ERROR_MODES = ("global", "thread_local", "relaxed")
_next_pool = count(1).__next__


def graph_pool_handle() -> tuple[int, int]:
    """A token for `pool=`. All graphs share the server's free memory, so it changes nothing."""
    return 0, _next_pool()


class _Capture(GraphRecorder):
    def __init__(self) -> None:
        super().__init__()
        self._results: list[weakref.ref[Buffer]] = []
        self.blanks = weakref.WeakSet[Buffer]()

    def record(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        results = super().record(primitive, inputs, attrs)
        self._results += [weakref.ref(x.buffer) for x in results]
        return results

    def keep_results(self) -> None:
        """Give memory to the results that the program still holds, and have replays fill it."""
        moved: dict[int, int] = {}
        for buffer in dict.fromkeys(filter(None, (x() for x in self._results))):
            layout = buffer.layout
            with recording_to(None):
                computed = xp.zeros(layout.nbytes, dtype=dtypes.uint8, device=self.context).buffer
            buffer.take_contents(computed)
            kept = Tensor(buffer, layout, 0)
            if buffer in self.blanks:
                moved[int(computed.handle)] = self.use(kept).handle
            else:
                copy_into([kept], [Tensor(computed, layout, 0)])
        if moved:
            self._use_in_place(moved)

    def _use_in_place(self, moved: dict[int, int]) -> None:
        """Use lasting memory for these blanks, uncleared: the program may fill them itself."""
        self.nodes = [
            node._replace(
                inputs=[x._replace(handle=moved.get(x.handle, x.handle)) for x in node.inputs]
            )
            for node in self.nodes
            if moved.keys().isdisjoint(node.outputs)
        ]


class NPUGraph:
    """The device's work between `capture_begin` and `capture_end`, which only `replay` runs."""

    def __init__(self) -> None:
        self._program: Program | None = None
        self._capture: tuple[_Capture, ExitStack] | None = None
        self._pool = graph_pool_handle()
        self._events: list[graph_tasks.ExternalEvent] = []
        self._tasks: graph_tasks.Tasks | None = None
        self.auto_dispatch_capture = False

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        """Capture this thread's calls. Whatever the mode, other threads go on as usual."""
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"capture_error_mode is {capture_error_mode!r}; expected one of {_ERROR_MODES}"
            )
        if self._program is not None:
            raise RuntimeError("this NPUGraph already owns a captured graph; call reset() first")
        if not can_replay():
            raise RuntimeError("a graph cannot be captured inside another capture or a transform")
        self._pool = pool or self._pool
        self._capture = recorder, cleanup = _Capture(), ExitStack()
        cleanup.callback(recorder.close)
        cleanup.enter_context(recording_to(recorder))
        cleanup.enter_context(capturing(recorder.blanks))
        cleanup.enter_context(checking_steps(recorder))
        self._tasks = graph_tasks.Tasks() if self.auto_dispatch_capture else None
        self._events = cleanup.enter_context(graph_tasks.capturing(self._tasks))

    def capture_end(self) -> None:
        if self._capture is None:
            raise RuntimeError("capture_end was called without capture_begin")
        (recorder, cleanup), self._capture = self._capture, None
        with cleanup:
            recorder.keep_results()
            self._program = Program(recorder, [], [])

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Not needed here: each replay draws anew from every generator."""

    def replay(self) -> None:
        if self._program is None:
            raise RuntimeError("NPUGraph.replay was called without a preceding successful capture")
        if not can_replay():
            raise RuntimeError("a graph cannot be replayed during a capture or under a transform")
        graph_tasks.pass_events(self._events)
        self._program.send([])

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Give the captured attention calls new lengths: a dict for each call, or one for all."""
        if self._tasks is None:
            raise RuntimeError(
                "only a graph captured with auto_dispatch_capture=True can be updated"
            )
        self._tasks.update(cpu_update_input)

    def reset(self) -> None:
        """Drop the graph, or the capture that is under way."""
        if self._capture is not None:
            self._capture[1].close()
        self._program = self._capture = self._tasks = None

    def pool(self) -> Any:
        return self._pool


class graph:  # noqa: N801
    """`with torch.npu.graph(g):` captures the block's work into `g`."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: Any = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self._options = npu_graph, (pool, capture_error_mode)
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        self._stream = stream or ExitStack()

    def __enter__(self) -> None:
        self.npu_graph.capture_begin(*self._options)
        self._stream.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *rest: Any) -> None:
        try:
            (self.npu_graph.reset if kind else self.npu_graph.capture_end)()
        finally:
            self._stream.__exit__(kind, *rest)


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
) -> Any:
    """Functions or modules whose forward and backward passes are each replayed as one program."""
    if not isinstance(callables, tuple):
        return make_graphed_callables((callables,), (sample_args,), num_warmup_iters)[0]
    graphed: list[Any] = []
    for each, args in zip(callables, sample_args, strict=True):
        if not all(map(torch.is_tensor, tree_flatten(args)[0])):
            raise TypeError("make_graphed_callables: sample_args must hold only tensors")
        for _ in range(num_warmup_iters):
            each(*args)
        if isinstance(each, torch.nn.Module):
            each.forward = _Graphed(each.forward, args, each)
            graphed.append(each)
        else:
            graphed.append(_Graphed(each, args, torch.nn.Module()))
    return tuple(graphed)


class _Graphed:
    def __init__(self, function: Callable[..., Any], args: Any, module: torch.nn.Module) -> None:
        self._function, self._module, self._training = function, module, module.training
        self._programs = Programs()
        # By the structure of the arguments, that of the results.
        self._results: dict[Any, Any] = {}
        self._find(args)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and can_replay() and self._module.training == self._training:
            replay = self._find(args)
            if replay is not None:
                return replay()
        return self._function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The programs hold this module's weights, so a copy of it gets its plain `forward`."""
        return copy.deepcopy(self._function, memo)

    def _find(self, args: Any) -> Callable[[], Any] | None:
        leaves, structure = tree_flatten(tuple(args))
        named = {**dict(self._module.named_parameters()), **dict(self._module.named_buffers())}

        def run(weights: Sequence[torch.Tensor], others: Sequence[Any]) -> Any:
            stand_ins = dict(zip(named, weights, strict=True))
            with _reparametrize_module(self._module, stand_ins, tie_weights=True):
                results = self._function(*tree_unflatten(others, structure))
            outputs, self._results[structure] = tree_flatten(results)
            return outputs

        operands = Operands(list(named.values()), leaves)
        operands.key = (operands.key, structure, *[x.requires_grad for x in operands.weights])
        forward = self._programs.find(run, operands)
        if forward is None:
            return None
        return lambda: tree_unflatten(forward.replay(operands), self._results[structure])
