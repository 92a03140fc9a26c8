"""Runs the chosen rows against one server, and prints them worst first as a Markdown table."""

import importlib
import pkgutil
import statistics
import sys
from collections import defaultdict

import click

import opwire
from benchmarks import rows
from benchmarks.harness import FLOOR, OPWIRE, Result, Row, measure
from opwire_service.process import local_server


def all_rows() -> list[Row]:
    modules = (f"{rows.__name__}.{module.name}" for module in pkgutil.iter_modules(rows.__path__))
    return [row for module in modules for row in importlib.import_module(module).rows()]


def milliseconds(seconds: float) -> str:
    return f"{float(f'{1000 * seconds:.3g}'):g}"


def line(result: Result) -> str:
    peer, floor = result.best_peer, result.seconds.get(FLOOR)
    note = f" ({FLOOR} {milliseconds(floor)} ms)" if floor else ""
    return (
        f"| {result.row.family} | {result.row.problem}{note} "
        f"| {milliseconds(result.seconds[OPWIRE])} "
        f"| {peer} | {milliseconds(result.seconds[peer])} | {result.speedup:.2f} |"
    )


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--rounds", default=7, show_default=True, help="Turns for each contender.")
def main(texts: tuple[str, ...], rounds: int) -> None:
    """Time the rows whose family or problem holds one of TEXTS, or all rows."""
    chosen = [
        row
        for row in all_rows()
        if not texts or any(text in f"{row.family} {row.problem}" for text in texts)
    ]
    if not chosen:
        raise click.ClickException("no row matches")
    results, disagreements = [], []
    with local_server() as server, opwire.connect(server.url, server.token) as context:
        status = context.status()
        with click.progressbar(chosen, file=sys.stderr) as bar:
            for row in bar:
                try:
                    results.append(measure(row, rounds))
                except AssertionError as error:
                    disagreements.append(str(error))
    click.echo(f"{status['instruction_set']}, {status['threads']} threads\n")
    click.echo("| Family | Problem | opwire, ms | Best peer | Peer, ms | Speed-up |")
    click.echo("|---|---|--:|---|--:|--:|")
    by_family = defaultdict(list)
    for result in sorted(results, key=lambda result: result.speedup):
        click.echo(line(result))
        by_family[result.row.family].append(result.speedup)
    click.echo("\n| Family | Geometric mean |\n|---|--:|")
    for family, speedups in by_family.items():
        click.echo(f"| {family} | {statistics.geometric_mean(speedups):.2f} |")
    if disagreements:
        raise click.ClickException("\n".join(disagreements))


if __name__ == "__main__":
    main()
