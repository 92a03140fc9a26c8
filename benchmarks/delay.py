"""How many round trips a model loses over a link with delay, for each pass or token."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import click

import opwire
from benchmarks.peers.slow_link import slow_link
from benchmarks.torch_models import WORKLOADS, Workload, Wrap, compiled
from opwire_service.process import RunningServer, local_server

DELAY_SECONDS = 0.005


def seconds_of(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def over_link(
    server: RunningServer, delay: float, workload: Workload, wrap: Wrap | None, rounds: int
) -> tuple[float, float]:
    """The time of a pass, and that of a round trip."""
    with (
        slow_link(server.url, delay) as url,
        opwire.connect(url, server.token, shared_memory=False),
    ):
        run = workload.prepare("npu", wrap)
        for _ in range(2):
            run()
        a_pass, a_trip = (
            statistics.median(seconds_of(timed) for _ in range(rounds))
            for timed in (run, opwire.synchronize)
        )
    return a_pass / workload.passes, a_trip


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--rounds", default=9, show_default=True, help="Runs over each link.")
def main(texts: tuple[str, ...], rounds: int) -> None:
    """Run the models whose names hold one of TEXTS, or all, with 5 ms of delay in each direction.

    The comparison is with the same relay and no delay.
    """
    click.echo("| Model | Form | No delay, ms | With delay, ms | Extra round trips |")
    click.echo("|---|---|--:|--:|--:|")
    chosen = [x for x in WORKLOADS if not texts or any(text in x.problem for text in texts)]
    with local_server() as server:
        for workload in chosen:
            for form, wrap in (("as written", None), ("compiled", compiled)):
                (near, near_trip), (far, far_trip) = (
                    over_link(server, delay, workload, wrap, rounds) for delay in (0, DELAY_SECONDS)
                )
                click.echo(
                    f"| {workload.problem} | {form} | {near * 1e3:.1f} | {far * 1e3:.1f} "
                    f"| {(far - near) / (far_trip - near_trip):.1f} |"
                )


if __name__ == "__main__":
    main()
