"""Times drawn problems through a server, and prints the summary and the worst as Markdown."""

import secrets
import statistics
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import click
import torch

import opwire
import opwire.torch
from benchmarks.drawn.problems import FAMILIES, PRODUCTS, Draw, Problem
from benchmarks.floor import moving
from benchmarks.harness import FLOOR, OPWIRE, in_turns, turn_seconds
from benchmarks.peers.local import ONNX_RUNTIME, PYTORCH, exported
from opwire_service.process import local_server

COUNTED_SECONDS = 0.0005
TURN_SECONDS, ROUNDS = 0.02, 3
# Of the largest element of the float64 result.
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Outcome(NamedTuple):
    family: str
    label: str
    seconds: dict[str, float]

    def speedup(self, *peers: str) -> float:
        return min(self.seconds[x] for x in peers if x in self.seconds) / self.seconds[OPWIRE]


class _Layer(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], weights: Any) -> None:
        super().__init__()
        self.function, self.weights = function, weights

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs, *self.weights)


def _on_onnx_runtime(problem: Problem) -> Callable[[], Any] | None:
    """It has no strides, and few kernels for other dtypes than float32."""
    _, function, operands, weights, _ = problem
    if operands[0].dtype is not torch.float32 or not all(x.is_contiguous() for x in operands):
        return None
    split = len(operands) - weights
    inputs = {f"x{place}": x for place, x in enumerate(operands[:split])}
    try:
        session = exported(_Layer(function, operands[split:]), inputs)
        run = partial(session.run, None, {name: x.numpy() for name, x in inputs.items()})
        run()
    except Exception:  # it lacks the operator, or the result's dtype
        return None
    return run


def _described(x: torch.Tensor) -> str:
    strides = "" if x.is_contiguous() else f" with strides {x.stride()}"
    return "×".join(map(str, x.shape)) + strides


def _require_agreement(problem: Problem, got: torch.Tensor, label: str) -> None:
    wide = [x.double() if x.is_floating_point() else x for x in problem.operands]
    is_cast = problem.name.startswith("cast")
    expected = problem.function(*(problem.operands if is_cast else wide)).double()
    allowed = TOLERANCES.get(got.dtype, 1e-4) * expected[expected.isfinite()].abs().max()
    rounded = expected.to(got.dtype).double()  # which may overflow
    if not torch.isclose(got.double(), rounded, 0, allowed.item()).all():
        raise click.ClickException(f"{label}: the result is not PyTorch's float64 one")


@torch.inference_mode()
def measure(family: str, problem: Problem, label: str, onnx: bool) -> Outcome:
    on_device = [x.to("npu") for x in problem.operands]

    def ours() -> torch.Tensor:
        result = problem.function(*on_device)
        torch.npu.synchronize()
        return result

    result = ours().cpu()
    _require_agreement(problem, result, label)
    contenders = {OPWIRE: ours, PYTORCH: partial(problem.function, *problem.operands)}
    contenders[FLOOR] = moving(sum(x.nbytes for x in problem.operands), result.nbytes)
    if onnx and (session := _on_onnx_runtime(problem)):
        contenders[ONNX_RUNTIME] = session
    timers = {name: partial(turn_seconds, run, TURN_SECONDS) for name, run in contenders.items()}
    return Outcome(family, label, in_turns(timers, ROUNDS))


def drawn(seed: int, number: int) -> tuple[str, Problem, str]:
    """The family, the problem and its label. Any one can be drawn again without the others."""
    family = FAMILIES[number % len(FAMILIES)]
    problem = family(Draw(f"{seed} {number}"))
    dtype = str(problem.operands[0].dtype).removeprefix("torch.")
    shapes = ", ".join(map(_described, problem.operands[:2]))
    return family.__name__, problem, f"{number}: {problem.name}, {dtype} {shapes}"


def summary(outcomes: list[Outcome]) -> Iterator[str]:
    groups = defaultdict(list)
    for x in outcomes:
        if x.seconds[PYTORCH] >= COUNTED_SECONDS:
            for name in ("all, against PyTorch", x.family):
                groups[name].append(x.speedup(PYTORCH))
            if ONNX_RUNTIME in x.seconds:
                is_product = x.family in (family.__name__ for family in PRODUCTS)
                name = f"{'products' if is_product else 'the rest'}, against the faster peer"
                groups[name].append(x.speedup(PYTORCH, ONNX_RUNTIME))
    yield "| Rows that take PyTorch 0.5 ms | Rows | Geometric mean | Worst | Under 0.8 |"
    yield "|---|--:|--:|--:|--:|"
    for name, speedups in sorted(groups.items(), key=lambda item: ("," not in item[0], item[0])):
        mean, losing = statistics.geometric_mean(speedups), sum(x < 0.8 for x in speedups)
        yield f"| {name} | {len(speedups)} | {mean:.2f} | {min(speedups):.2f} | {losing} |"


def worst(outcomes: list[Outcome], count: int) -> Iterator[str]:
    columns = (OPWIRE, PYTORCH, ONNX_RUNTIME, FLOOR)
    yield f"\n| Problem | Speed-up | {', ms | '.join(columns)}, ms |\n|---|{'--:|' * 5}"
    counted = [x for x in outcomes if max(x.seconds[PYTORCH], x.seconds[OPWIRE]) >= COUNTED_SECONDS]
    for x in sorted(counted, key=lambda x: x.speedup(PYTORCH, ONNX_RUNTIME))[:count]:
        times = (f"{1e3 * x.seconds[name]:.2f}" if name in x.seconds else "" for name in columns)
        yield f"| {x.label} | {x.speedup(PYTORCH, ONNX_RUNTIME):.2f} | {' | '.join(times)} |"


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--seed", default=secrets.randbelow(10**6), help="New in each run, if not given.")
@click.option("--count", default=260, show_default=True, help="How many problems to draw.")
@click.option("--show", default=30, show_default=True, help="How many of the worst to list.")
@click.option("--onnx/--no-onnx", default=True, help="Also time ONNX Runtime, where it can.")
def main(texts: tuple[str, ...], seed: int, count: int, show: int, onnx: bool) -> None:
    """Time the problems whose family or label holds one of TEXTS, or all that are drawn."""
    warnings.simplefilter("ignore")
    torch._C._jit_set_onnx_log_enabled(False)  # or a failed export prints its graph
    outcomes = []
    with (
        local_server() as server,
        opwire.connect(server.url, server.token) as context,
        click.progressbar(range(count), file=sys.stderr) as numbers,
    ):
        for number in numbers:
            family, problem, label = drawn(seed, number)
            if not texts or any(text in f"{family} {label}" for text in texts):
                outcomes.append(measure(family, problem, label, onnx))
        click.echo(f"seed {seed}, {context.status()['instruction_set']}\n")
    click.echo("\n".join([*summary(outcomes), *worst(outcomes, show)]))


if __name__ == "__main__":
    main()
