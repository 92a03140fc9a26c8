"""The device `cuda:N`: our kernels and NVIDIA's libraries, then CuPy, then the server's CPU."""

import importlib
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cupy.cuda import runtime

from opwire import prims
from opwire.prims import dtypes
from opwire.prims.core import PRIMITIVES, Attrs, Primitive
from opwire.prims.layout import Layout, dense
from opwire.wire.units import format_bytes
from opwire_kernels import cancellation
from opwire_kernels.arrays import Array, array_over, outputs_of
from opwire_kernels.cancellation import Flag
from opwire_kernels.cuda.elementwise import fuse
from opwire_kernels.cuda.graphs import GraphRunner
from opwire_kernels.cuda.memory import CudaMemory
from opwire_kernels.cuda.ops import is_op
from opwire_kernels.cuda.portable import PORTABLE, is_portable, on_cupy
from opwire_kernels.cuda.recipes import ALIGNMENT, PLANNERS, Declined, Recipe
from opwire_kernels.cuda.streams import CudaStream, StreamPool, current_stream
from opwire_kernels.device import Device
from opwire_kernels.fusion import Fusion
from opwire_kernels.memory import Memory
from opwire_kernels.schedule import Runner, Schedule
from opwire_kernels.table import Plan, is_served

for _module in pkgutil.iter_modules([str(Path(__file__).parent)]):  # they fill the table
    importlib.import_module(f"{__package__}.{_module.name}")


def _has_float8(operands: Sequence[Layout]) -> bool:
    """The kernels have no type for these. A copy needs none, since it moves bits."""
    return any(x.dtype in dtypes.FLOAT8 for x in operands)


def on_host(
    cpu: Device,
    memory: Memory,
    primitive: Primitive,
    inputs: Sequence[Layout],
    outputs: tuple[Layout, ...],
    attrs: Attrs,
) -> Plan:
    """The outputs are dense. The copies on the host count against the card's limit."""
    plan = cpu.plan(primitive, [dense(x.dtype, x.shape) for x in inputs], outputs, attrs)
    needed = sum(x.nbytes for x in (*inputs, *outputs)) + plan.scratch + plan.temporaries
    room = cpu.memory.default_limit()

    def run(*arrays: Array, out: Array | tuple[Array, ...]) -> None:
        stream = current_stream()
        stream.require_time()
        if needed > room:
            raise MemoryError(
                f"runs on the server's CPU, which lacks {format_bytes(needed)} for it"
            )
        stream.used_host = True
        blocks = [cpu.memory.block(x.nbytes) for x in outputs]
        results = tuple(map(array_over, blocks, outputs))
        scratch = {"scratch": cpu.memory.block(plan.scratch)} if plan.scratch else {}
        copies = list(map(memory.to_host, arrays))
        stream.wait()
        stream.is_unattended = True
        try:
            plan.run(*copies, out=results if isinstance(out, tuple) else results[0], **scratch)
        finally:
            cancellation.check()  # the stream may have gone to another job
            stream.is_unattended = False
        for target, block in zip(outputs_of(out), blocks, strict=True):
            memory.write(target, block)

    return Plan(run, temporaries=needed, tables=plan.tables)


class Cuda(Device):
    alignment = ALIGNMENT
    has_streams = True
    prefers_composite = frozenset({prims.gather_slots, prims.scatter_slots, prims.embedding_bag})

    def __init__(self, index: int, cpu: Device) -> None:
        if index >= (cards := runtime.getDeviceCount()):
            raise ValueError(f"there is no cuda:{index}; this machine has cuda:0 to {cards - 1}")
        runtime.setDevice(index)
        self._cpu, self._streams = cpu, StreamPool(index)
        self.name, self.threads = f"cuda:{index}", self._cpu.threads
        self.instruction_set = runtime.getDeviceProperties(index)["name"].decode()
        self.memory = CudaMemory(self._streams)
        known = {prims.copy_into, *PLANNERS, *map(PRIMITIVES.__getitem__, PORTABLE)}
        known |= self.prefers_composite
        self.on_cpu = sorted(
            name for name, x in PRIMITIVES.items() if is_served(x) and x not in known
        )
        # cuDNN loads most of itself at its first plan, which must not be made while clients wait.
        image = dense(dtypes.float32, (2, 1, 1))
        sliding = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,), "groups": 1}
        self.plan(prims.conv, (image, dense(dtypes.float32, (1, 1, 1))), (image,), sliding)

    def acquire_stream(self) -> CudaStream:
        return self._streams.acquire()

    def plan(
        self,
        primitive: Primitive,
        inputs: Sequence[Layout],
        outputs: tuple[Layout, ...],
        attrs: Attrs,
    ) -> Plan:
        recipe, operands = Recipe(self._streams, inputs, outputs), (*inputs, *outputs)
        if not any(x.size for x in outputs):
            return recipe.plan()
        if primitive is not prims.copy and _has_float8(operands):
            return on_host(self._cpu, self.memory, primitive, inputs, outputs, attrs)
        if primitive in PLANNERS and (primitive is prims.concat or all(x.size for x in operands)):
            out = recipe.outputs if len(outputs) > 1 else recipe.outputs[0]
            # A ValueError is a view that has too many axes, or reaches too far, to be described.
            with suppress(Declined, ValueError):
                PLANNERS[primitive](recipe, *recipe.inputs, out=out, **attrs)
                return recipe.plan()
        if is_portable(primitive, operands):
            return on_cupy(primitive, super().plan(primitive, inputs, outputs, attrs))
        return on_host(self._cpu, self.memory, primitive, inputs, outputs, attrs)

    def is_op(self, primitive: Primitive, inputs: Sequence[Layout], out: Layout) -> bool:
        return out.size > 0 and not _has_float8((*inputs, out)) and is_op(primitive, inputs, out)

    def plan_fusion(self, fusion: Fusion) -> Plan | None:
        out = fusion.reduction.out if fusion.reduction else fusion.result
        recipe = Recipe(self._streams, fusion.inputs, (out,))
        with suppress(Declined):
            fuse(recipe, fusion)
            return recipe.plan()
        return None

    def runner(self, schedule: Schedule) -> Runner:
        return GraphRunner(schedule)

    def abandon(self, flag: Flag) -> None:
        self._cpu.abandon(flag)
