"""Times a two-phase aclnnAdd from C and from Python: `python -m benchmarks.aclnn_from_c`.

Each call makes and destroys its four descriptors. The time includes the wait for all the work.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

import opwire
from opwire import aclnn
from opwire.aclnn import rt
from opwire.aclnn.toolkit.installation import install
from opwire_service.process import local_server

SHAPE, STRIDES = (4, 4), (4, 1)


def from_python(calls: int, step: int) -> float:
    (memory, _), (stream, _) = rt.malloc(4 * (calls + 48)), rt.create_stream()
    start = time.perf_counter()
    for call in range(calls):
        x, y, out = tensors = [
            aclnn.aclCreateTensor(
                SHAPE, 2, 0, STRIDES, 0, 2, SHAPE, 2, memory + 4 * call * step + at
            )
            for at in (0, 64, 128)
        ]
        alpha = aclnn.aclCreateScalar(1.0, aclnn.ACL_FLOAT)
        size, executor, _ = aclnn.aclnnAddGetWorkspaceSize(x, y, alpha, out)
        assert aclnn.aclnnAdd(None, size, executor, stream) == 0
        for tensor in tensors:
            aclnn.aclDestroyTensor(tensor)
        aclnn.aclDestroyScalar(alpha)
    assert rt.synchronize_stream(stream) == 0
    return time.perf_counter() - start


def built(folder: Path) -> Path:
    install(folder)
    source, program = Path(__file__).with_suffix(".c"), folder / "program"
    paths = ["-I", folder / "include", "-L", folder / "lib64"]
    subprocess.run(["cc", "-O2", source, *paths, "-lascendcl", "-o", program], check=True)
    return program


@click.command()
@click.option("--calls", default=10_000, show_default=True, help="Calls in each round.")
@click.option("--rounds", default=3, show_default=True, help="Rounds for each figure.")
def main(calls: int, rounds: int) -> None:
    click.echo("| Engine | Addresses | C, µs | Python, µs | Ratio |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, local_server() as server:
        command = [sys.executable, "-m", "opwire", "run", built(Path(folder)), str(calls)]
        for engine, url in (("embedded", "embedded"), ("server", server.url)):
            os.environ.update(OPWIRE_URL=url, OPWIRE_TOKEN=server.token)
            with opwire.connect():
                rt.set_device(0)
                from_python(100, 0)
                for step, addresses in enumerate(("repeated", "new at each call")):
                    pairs = [
                        (
                            float(subprocess.check_output([*command, str(step)])),
                            from_python(calls, step),
                        )
                        for _ in range(rounds)
                    ]
                    c, python = (
                        1e6 * statistics.median(x) / calls for x in zip(*pairs, strict=True)
                    )
                    click.echo(
                        f"| {engine} | {addresses} | {c:.1f} | {python:.1f} | {c / python:.2f} |"
                    )
                rt.reset_device(0)


if __name__ == "__main__":
    main()
