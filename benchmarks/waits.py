"""How often programs wait for the server, beside how often they read a value themselves."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import opwire
from benchmarks.rows.programs import GENERATORS, TOKENS, generating
from opwire_service.process import local_server


class Reads(TorchDispatchMode):
    """Counts the calls that give Python a number, or a shape that depends on values."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_by_integers = op is torch.ops.aten.index.Tensor and not any(
            x is not None and x.dtype is torch.bool for x in args[1]
        )
        self.count += bool(tags.intersection(op.tags)) and not is_by_integers
        return op(*args, **kwargs or {})


def waits_of(run: Callable[[], Any]) -> int:
    run()
    opwire.synchronize()
    with opwire.profile() as profile:
        run()
    return len(profile.waits)


def lines() -> Iterator[str]:
    for name, make in GENERATORS.items():
        model = make("npu")
        waits = waits_of(run := generating(model))
        with Reads() as reads:
            run()
        yield f"| a token of {name} | {waits / TOKENS:.2f} | {reads.count / TOKENS:.2f} |"
    x = torch.randn(128, 32, device="npu")
    yield f"| printing a 128×32 tensor | {waits_of(lambda: str(x))} | |"
    state = {f"weight {number}": x * number for number in range(200)}
    yield f"| saving 200 such tensors | {waits_of(lambda: torch.save(state, io.BytesIO()))} | |"


@click.command()
def main() -> None:
    """Count the round trips of `generate`, of printing and of saving."""
    click.echo("| Work | Round trips | The program's own reads |\n|---|--:|--:|")
    with local_server() as server, opwire.connect(server.url, server.token):
        for line in lines():
            click.echo(line)


if __name__ == "__main__":
    main()
