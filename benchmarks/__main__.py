"""Runs the chosen rows against one server, and prints them worst first as Markdown tables."""

import importlib
import pkgutil
import sys
from pathlib import Path

import click

import opwire
from benchmarks import rows
from benchmarks.harness import Row, measure
from benchmarks.report import draw_chart, tables, write_page
from opwire_service.process import local_server


def all_rows(device: str) -> list[Row]:
    if device.startswith("cuda"):
        return list(importlib.import_module("benchmarks.gpu_rows").rows(device))
    modules = (f"{rows.__name__}.{module.name}" for module in pkgutil.iter_modules(rows.__path__))
    return [row for module in modules for row in importlib.import_module(module).rows()]


@click.command()
@click.argument("texts", nargs=-1)
@click.option("--rounds", default=5, show_default=True, help="Turns for each contender.")
@click.option("--chart", type=click.Path(path_type=Path), help="Also draw them, as SVG or PNG.")
@click.option("--page", type=click.Path(path_type=Path), help="Also write them as a Markdown page.")
@click.option("--device", default="cpu", show_default=True, help="cuda:N has rows of its own.")
def main(
    texts: tuple[str, ...], rounds: int, chart: Path | None, page: Path | None, device: str
) -> None:
    """Time the rows whose family or problem holds one of TEXTS, or all rows."""
    chosen = [
        row
        for row in all_rows(device)
        if not texts or any(text in f"{row.family} {row.problem}" for text in texts)
    ]
    if not chosen:
        raise click.ClickException("no row matches")
    results, disagreements = [], []
    with (
        local_server(f"--device={device}") as server,
        opwire.connect(server.url, server.token) as context,
    ):
        status = context.status()
        with click.progressbar(chosen, file=sys.stderr) as bar:
            for row in bar:
                try:
                    results.append(measure(row, rounds))
                except AssertionError as error:
                    disagreements.append(str(error))
    click.echo(f"{status['instruction_set']}, {status['threads']} threads\n")
    click.echo("\n".join(tables(results)))
    if page:
        write_page(results, status["instruction_set"], status["threads"], page)
    if chart:
        draw_chart(results, chart)
    if disagreements:
        raise click.ClickException("\n".join(disagreements))


if __name__ == "__main__":
    main()
