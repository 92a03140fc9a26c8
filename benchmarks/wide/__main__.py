"""Sweeps the chosen functions, and prints the offenders worst first as a Markdown table."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator

import click
import numpy as np

import opwire
from benchmarks.wide.examination import HUNG_SECONDS, Examination, Findings, Overdue, best_seconds
from benchmarks.wide.routes import ROUTES, Route, Subject
from opwire_service.process import local_server


def sweep(kind: type[Route], subjects: Iterator[Subject]) -> Iterator[tuple[str, Findings | str]]:
    """Each subject's findings, or why there are none. A hung or lost server is replaced."""
    with (
        local_server("--memory-limit=4GiB") as server,
        opwire.connect(server.url, server.token) as context,
    ):
        route = kind(server, context)
        trip = best_seconds(route.idle(), turn=0.2)
        for subject in subjects:
            try:
                yield subject.name, Examination(route, subject, trip).run()
            except (Overdue, opwire.ContextLostError) as error:
                yield subject.name, str(error) or f"a call took over {HUNG_SECONDS:g} s"
                server.process.kill()
                break
            except Exception as error:
                yield subject.name, " ".join(str(error).split())[:80]
        else:
            return
    yield from sweep(kind, subjects)


def report(route: str, outcomes: dict[str, Findings | str], every: bool) -> None:
    offences, lists = [], defaultdict(list)
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            lists["Failed"].append(f"{name} ({outcome})")
            continue
        worst_first = sorted(outcome.offences, reverse=True)
        offences += [(offence, name) for offence in worst_first[: None if every else 1]]
        if not outcome.scaled:
            lists["Not scaled, so timed small only"].append(name)
        if not outcome.has_peer:
            lists["No peer, so checked for growth only"].append(name)
    offenders = len({name for _, name in offences})
    click.echo(f"\n## {route}: {offenders} offenders among {len(outcomes)} functions\n")
    click.echo("| Function | Operands | Finding | Times too much |\n|---|---|---|--:|")
    for (ratio, call, finding), name in sorted(offences, reverse=True):
        click.echo(f"| {name} | {call} | {finding} | {ratio:.1f} |")
    for heading, names in lists.items():
        click.echo(f"\n{heading} ({len(names)}): {', '.join(names)}")


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--route", "routes", multiple=True, type=click.Choice(ROUTES), default=list(ROUTES))
@click.option(
    "--every", is_flag=True, help="List all of a function's offences, not just its worst."
)
def main(texts: tuple[str, ...], routes: tuple[str, ...], every: bool) -> None:
    """Time the functions whose names hold one of TEXTS, or all, by each route.

    An offender takes over twice as long as NumPy or PyTorch, not counting the round trip, or its
    time or memory grows over twice as fast as its work. A peer counts as taking at least 0.2 ms.
    """
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    for route in routes:
        kind = ROUTES[route]
        chosen = [x for x in kind.subjects() if not texts or any(t in x.name for t in texts)]
        with click.progressbar(chosen, label=route, file=sys.stderr) as bar:
            outcomes = dict(sweep(kind, iter(bar)))
        report(route, outcomes, every)


if __name__ == "__main__":
    main()
