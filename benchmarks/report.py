"""Results as Markdown tables, as a page of the docs, and as a chart."""

import os
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import COUNTED_SECONDS, FLOOR, KERNELS, OPWIRE, Result

SMALL = "Rows that the peer finishes in under 0.2 ms"
_PAGE = """\
# Benchmark rows

`python -m benchmarks --page` writes this page, so do not edit it. [Performance](../performance.md)
has the summary and the method. A speed-up is the peer's time over opwire's, so under 1 is a loss.

- Machine: {machine}
- Peers: {peers}

{tables}
"""
_OWN_GROUPS = {
    "wire": "The wire",
    "model": "Whole models",
    "fusion": "Fused chains",
    "mindspore": "MindSpore",
    "mindcv": "MindSpore's networks",
    "torch_npu": "torch_npu's fused operators",
}


def group_of(result: Result) -> str:
    family, problem = result.row.family, result.row.problem
    if name := _OWN_GROUPS.get(family.split()[0]):
        return name
    if result.seconds[result.best_peer] < COUNTED_SECONDS:
        return SMALL
    if not result.row.is_product:
        return "Other layers"
    return "Products in other dtypes" if re.search("float16|int", problem) else "float32 products"


def _grouped(results: Sequence[Result]) -> dict[str, list[Result]]:
    """The worst row of each group first."""
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: result.speedup):
        groups[group_of(result)].append(result)
    return dict(sorted(groups.items(), key=lambda item: (item[0] == SMALL, item[0])))


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{1000 * seconds:.3g}'):g}"


def _line(result: Result) -> str:
    seconds, peer = result.seconds, result.best_peer
    floor = f"{seconds[KERNELS] / seconds[FLOOR]:.2f} " if KERNELS in seconds else ""
    return (
        f"| {result.row.family} | {result.row.problem} | {_milliseconds(seconds[OPWIRE])} "
        f"| {peer} | {_milliseconds(seconds[peer])} | {result.speedup:.2f} | {floor}|"
    )


def tables(results: Sequence[Result]) -> Iterator[str]:
    groups = _grouped(results)
    yield "| Group | Rows | Geometric mean | Worst | Rows under 0.8 |\n|---|--:|--:|--:|--:|"
    for name, members in groups.items():
        speedups = [result.speedup for result in members]
        mean, losing = statistics.geometric_mean(speedups), sum(x < 0.8 for x in speedups)
        yield f"| {name} | {len(members)} | {mean:.2f} | {speedups[0]:.2f} | {losing} |"
    for name, members in groups.items():
        yield f"\n## {name}\n"
        yield "| Family | Problem | opwire, ms | Best peer | Peer, ms | Speed-up | Over floor |"
        yield "|---|---|--:|---|--:|--:|--:|"
        yield from map(_line, members)


def _machine(instruction_set: str, threads: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{threads} threads on {model[1] if model else platform.machine()} with {instruction_set}, "
        f"{memory / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}"
    )


def write_page(results: Sequence[Result], instruction_set: str, threads: int, path: Path) -> None:
    text = _PAGE.format(
        machine=_machine(instruction_set, threads),
        peers=f"PyTorch {version('torch')} and ONNX Runtime {version('onnxruntime')}",
        tables="\n".join(tables(results)),
    )
    path.write_text(text, "utf-8")


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """A dot for each row."""
    from matplotlib import rc_context  # noqa: PLC0415  (slow to load)
    from matplotlib.figure import Figure  # noqa: PLC0415

    groups, figure = _grouped(results), Figure((9, 4), layout="constrained")
    axes = figure.subplots()
    for height, members in enumerate(groups.values()):
        speedups = [result.speedup for result in members]
        spread = [height + (number % 7 - 3) / 14 for number in range(len(members))]
        colours = ["tab:blue" if x >= 1 else "tab:orange" for x in speedups]
        axes.scatter(speedups, spread, 12, colours)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="Speed-up: the best peer's time over opwire's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(
        range(len(groups)), [name.replace(" in under", "\nin under") for name in groups]
    )
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
