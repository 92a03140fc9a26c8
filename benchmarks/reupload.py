"""What kept uploads save a program's second run, and what they cost data that is seen once."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
import safetensors.numpy

import opwire
from benchmarks.peers.slow_link import shaped_link
from opwire_service.process import local_server

MB = 10**6
# Each prints how long its loading took, after the imports.
_PROGRAM = """
import sys, time
{imports}
start = time.perf_counter()
{load}
opwire.synchronize()
print(time.perf_counter() - start)
"""
PROGRAMS = {
    "opwire.load": _PROGRAM.format(imports="import opwire", load="w = opwire.load(sys.argv[1])"),
    'to("npu")': _PROGRAM.format(
        imports="import opwire.torch, safetensors.torch",
        load="w = [x.to('npu') for x in safetensors.torch.load_file(sys.argv[1]).values()]",
    ),
}
PRETRAINED = _PROGRAM.format(
    imports="import opwire.torch\nfrom transformers import AutoModelForCausalLM as Model",
    load="model = Model.from_pretrained(sys.argv[1], dtype='float32').to('npu')",
)
TENSOR_BYTES = (100_000, 2 * MB, 25 * MB)
BATCH_BYTES = (16_000, 600_000, 5 * MB, 40 * MB)


def report_runs(name: str, program: str, argument: str, delay: float) -> None:
    """Run a program twice against a new server, over 100 Mbit/s."""
    sent, whole, loading = [], [], []
    with local_server() as server, shaped_link(server.url, delay, 1e8) as link:
        env = {**os.environ, "OPWIRE_URL": link.url, "OPWIRE_TOKEN": server.token}
        for _ in range(2):
            before, start = link.bytes_sent(), time.perf_counter()
            printed = subprocess.check_output([sys.executable, "-c", program, argument], env=env)
            whole.append(time.perf_counter() - start)
            loading.append(float(printed))
            sent.append(link.bytes_sent() - before)
    times = " | ".join(f"{a:.1f}, {b:.2f} | {a / b:.1f}" for a, b in (loading, whole))
    click.echo(f"| {name} | {sent[0] / MB:.0f} | {sent[1] / sent[0]:.3%} | {times} |")


def report_batches(nbytes: int, delay: float, bits_per_second: float, rounds: int) -> None:
    """Upload new content and wait for it, to a server that keeps nothing and to one that does."""
    array = np.random.default_rng(0).random(nbytes // 4, np.float32)
    with ExitStack() as stack:
        seconds: dict[opwire.Context, list[float]] = {}
        for flags in (["--keep-uploads=0"], []):
            server = stack.enter_context(local_server(*flags))
            url = server.url
            if math.isfinite(bits_per_second):
                url = stack.enter_context(shaped_link(url, delay, bits_per_second)).url
            seconds[
                stack.enter_context(opwire.connect(url, server.token, shared_memory=False))
            ] = []
        for _ in range(rounds):
            array[:: 2**16] += 1
            for context, times in seconds.items():
                start = time.perf_counter()
                opwire.asarray(array, device=context)[-1].item()
                times.append(time.perf_counter() - start)
    off, on = (1e3 * statistics.median(times) for times in seconds.values())
    link = f"{bits_per_second / 1e9:g} Gbit/s" if math.isfinite(bits_per_second) else "loopback"
    click.echo(f"| {link} | {nbytes / MB:g} | {off:.2f} | {on:.2f} | {on / off - 1:+.1%} |")


@click.command()
@click.argument("part", type=click.Choice(["again", "once"]), required=False)
@click.option("--mb", default=500, show_default=True, help="The size of the model.")
@click.option("--pretrained", help="Also load this causal language model with Transformers.")
@click.option("--rounds", default=101, show_default=True, help="Uploads of each size of batch.")
def main(part: str | None, mb: int, pretrained: str | None, rounds: int) -> None:
    """Measure content that is sent again, content that is sent once, or both.

    A round trip takes 20 ms over 100 Mbit/s, and has no added delay over 1 Gbit/s.
    """
    if part != "once":
        click.echo(
            "| Program | First run, MB | Second run sends | Loading, s | Times sooner "
            "| Whole process, s | Times sooner |\n|---|--:|--:|--:|--:|--:|--:|"
        )
        with tempfile.TemporaryDirectory() as folder:
            path, rng = Path(folder, "model.safetensors"), np.random.default_rng(0)
            for size in TENSOR_BYTES:
                count = max(mb * MB // size, 1)
                weights = {f"w{n}": rng.random(size // 4, np.float32) for n in range(count)}
                safetensors.numpy.save_file(weights, path)
                del weights
                for name, program in PROGRAMS.items():
                    report_runs(f"{name}, {count} tensors", program, str(path), 0.01)
        if pretrained:
            report_runs(f"from_pretrained, {pretrained}", PRETRAINED, pretrained, 0.01)
    if part != "again":
        click.echo("\n| Link | Batch, MB | Off, ms | On, ms | Slower by |\n|---|--:|--:|--:|--:|")
        for bits_per_second in (1e9, math.inf):
            for nbytes in BATCH_BYTES:
                report_batches(nbytes, 0, bits_per_second, rounds)


if __name__ == "__main__":
    main()
