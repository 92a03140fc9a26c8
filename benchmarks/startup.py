"""Times `import opwire` and a server's start: `python -m benchmarks.startup`."""

import statistics
import subprocess
import sys
import time

import click
import httpx

from opwire_service.process import local_server

_IMPORT = "import time; t = time.perf_counter(); import opwire; print(time.perf_counter() - t)"


def import_seconds() -> float:
    return float(subprocess.check_output([sys.executable, "-c", _IMPORT]))


def ready_seconds() -> float:
    """From starting the process to its first answer."""
    with httpx.Client(trust_env=False) as http:
        start = time.perf_counter()
        with local_server() as server:
            http.get(f"{server.url}/health/ready").raise_for_status()
            return time.perf_counter() - start


@click.command()
@click.option("--rounds", default=7, show_default=True, help="Processes for each figure.")
def main(rounds: int) -> None:
    click.echo("| Start-up | Median, s |\n|---|--:|")
    for name, seconds in {"`import opwire`": import_seconds, "server ready": ready_seconds}.items():
        click.echo(f"| {name} | {statistics.median(seconds() for _ in range(rounds)):.2f} |")


if __name__ == "__main__":
    main()
