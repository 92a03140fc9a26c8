"""Whole models on the device "npu", as written and compiled."""

import time
from functools import partial

from benchmarks.harness import FLOOR, OPWIRE, Contenders, Row, Rows, SelfTimed, floor_of
from benchmarks.peers.local import ONNX_RUNTIME, PYTORCH
from benchmarks.torch_models import WORKLOADS, Run, Workload, compiled


def per_pass(run: Run, passes: int) -> SelfTimed:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / passes

    return SelfTimed(run, seconds)


def _beside(workload: Workload, ours: Run, peer: str, theirs: Run) -> Contenders:
    contenders = {OPWIRE: per_pass(ours, workload.passes), peer: per_pass(theirs, workload.passes)}
    if workload.weight_bytes:
        contenders[FLOOR] = floor_of(workload.weight_bytes, 0, workload.flops)
    return contenders


def model(workload: Workload, compiling: bool, peer: str) -> Contenders:
    ours = workload.prepare("npu", compiled if compiling else None)
    if peer == PYTORCH:  # the very code that is compiled, where that differs
        theirs = workload.prepare("cpu", (lambda code: code) if compiling else None)
    else:
        theirs = workload.on_onnx_runtime()
    return _beside(workload, ours, peer, theirs)


def plain_model(workload: Workload) -> Contenders:
    return _beside(workload, workload.plain(), ONNX_RUNTIME, workload.on_onnx_runtime())


def rows() -> Rows:
    for workload in WORKLOADS:
        kinds = [("model as written", False, PYTORCH), ("model compiled", True, PYTORCH)]
        if workload.on_onnx_runtime:
            kinds.append(("model compiled, against ONNX Runtime", True, ONNX_RUNTIME))
        for family, *kind in kinds:
            yield Row(family, workload.problem, partial(model, workload, *kind), tolerance=1e-3)
        if workload.plain:
            family = "model under opwire.compile, against ONNX Runtime"
            yield Row(family, workload.problem, partial(plain_model, workload), tolerance=1e-3)
