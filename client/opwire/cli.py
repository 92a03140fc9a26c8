"""The `opwire` command."""

import importlib
import importlib.util
import time
from contextlib import closing
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar
from urllib.parse import quote

import click
import msgspec

from opwire import __version__
from opwire.array_api.catalog import function_list
from opwire.launch.command import launch
from opwire.runtime.current import EMBEDDED
from opwire.runtime.network.rest import Rest
from opwire.wire.errors import OpwireError
from opwire.wire.listing import LABEL_LENGTH, ContextList, ContextRow
from opwire.wire.messages import DEFAULT_PORT, FunctionList, Status
from opwire.wire.units import format_bytes

Answer = TypeVar("Answer")

_SERVER_COMMANDS = ("demo", "pool", "serve", "token")


class _Commands(click.Group):
    """Loads the server's subcommands by name, since the client can be installed without them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*self.commands, *(_SERVER_COMMANDS if _has_service() else ())])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SERVER_COMMANDS:
            return super().get_command(ctx, cmd_name)
        if not _has_service():
            raise click.ClickException(
                f"`opwire {cmd_name}` needs the whole of opwire, and this is opwire-client; "
                "install the repository's root in its place"
            )
        command: click.Command = getattr(
            importlib.import_module("opwire_service.commands"), cmd_name
        )
        return command


def _has_service() -> bool:
    return importlib.util.find_spec("opwire_service") is not None


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Tensor operators as a service."""


_url_option = click.option(
    "--url",
    envvar="OPWIRE_URL",
    default=f"http://127.0.0.1:{DEFAULT_PORT}",
    show_default=True,
    show_envvar=True,
    help="The server. Its token is OPWIRE_TOKEN, or is found if the server is your own.",
)


def _ask(url: str, path: str, answer: type[Answer], method: str = "GET") -> Answer:
    if "," in url:
        raise click.UsageError("this command asks one server, and got a list; name one with --url")
    try:
        with closing(Rest(url, None)) as rest:
            return rest.call(method, path, answer)
    except (OpwireError, ValueError) as error:
        raise click.ClickException(str(error)) from None


@main.command()
@_url_option
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def status(url: str, as_json: bool) -> None:
    """Show a server's device, instruction set and load."""
    answer = _ask(url, "/v1/status", Status)
    if as_json:
        click.echo(msgspec.json.encode(answer))
        return
    figures: dict[str, Any] = msgspec.structs.asdict(answer)
    for name, value in figures.items():
        label = name.removesuffix("_bytes").replace("_", " ")
        click.echo(f"{label:<16} {format_bytes(value) if name.endswith('_bytes') else value}")


@main.command()
@_url_option
@click.option("--wait", is_flag=True, help="Return once its last context has ended.")
@click.option("--undo", is_flag=True, help="Have it open new contexts again.")
def drain(url: str, wait: bool, undo: bool) -> None:
    """Have a server open no new contexts. It goes on serving those that it has."""
    if wait and undo:
        raise click.UsageError("give --wait or --undo, not both")
    contexts = _ask(url, "/v1/drain", Status, "DELETE" if undo else "PUT").contexts
    click.echo(f"{url} takes {'' if undo else 'no '}new contexts, and has {contexts} open")
    while wait and _ask(url, "/v1/status", Status).contexts:
        time.sleep(1)


@main.group(invoke_without_command=True)
@_url_option
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@click.pass_context
def contexts(command: click.Context, url: str, as_json: bool) -> None:
    """List a server's contexts. The operator's token sees all, and a tenant's its own."""
    if command.invoked_subcommand is not None:
        command.obj = url
        return
    answer = _ask(url, "/v1/contexts", ContextList)
    if as_json:
        click.echo(msgspec.json.encode(answer))
        return
    rows = [
        ("ID", "TENANT", "MEMORY", "QUEUED", "SILENT", "RUNNING"),
        *map(_cells, answer.contexts),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells(row: ContextRow) -> tuple[str, ...]:
    running = ", ".join(f"{x.name} for {x.seconds:.1f} s" for x in row.running)
    memory, silent = format_bytes(row.allocated_bytes), f"{row.silent_seconds:.0f} s"
    return row.label, row.tenant, memory, str(row.queued_batches), silent, running or "-"


# An ID may begin with a dash.
@contexts.command(context_settings={"ignore_unknown_options": True})
@click.argument("label", metavar="ID")
@click.option("--url", help="The server, as for `opwire contexts`.")
@click.pass_obj
def close(group_url: str, label: str, url: str | None) -> None:
    """End the context that is listed under ID. Its work stops, and its tensors are lost."""
    start, dot, node = label.strip().partition(".")
    if not start:
        raise click.BadParameter("expected one that `opwire contexts` lists", param_hint="ID")
    # A whole id is cut to its label, so that one which is not open is reported.
    label = start[:LABEL_LENGTH] + dot + node
    _ask(url or group_url, f"/v1/contexts/{quote(label, safe='')}", NoneType, "DELETE")
    click.echo(f"closed {label}")


@main.command()
@click.argument("text", default="")
@click.option("--url", envvar="OPWIRE_URL", show_envvar=True, help="Ask this server for its list.")
def ops(text: str, url: str | None) -> None:
    """List the functions that can be called by name, or those whose name holds TEXT."""
    listed = _ask(url, "/v1/ops", FunctionList) if url and url != EMBEDDED else function_list()
    for function in listed.ops:
        if text.lower() in function.name.lower():
            click.echo(f"{function.name}{function.signature}\n    {function.summary}")
    if on_cpu := [name for name in listed.on_cpu if text.lower() in name]:
        click.echo(f"\nThese primitives run on the server's CPU: {', '.join(on_cpu)}")


@main.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def toolkit(folder: Path) -> None:
    """Put headers and libraries for aclnn's C and C++ programs in DIR.

    Build with DIR as ASCEND_TOOLKIT_HOME, then use `opwire run ./program`. CC names the compiler.
    """
    from opwire.aclnn.toolkit.installation import ToolkitError, install  # noqa: PLC0415

    try:
        install(folder)
    except (ToolkitError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"The toolkit is in {folder.resolve()}. Its set_env.sh sets ASCEND_TOOLKIT_HOME.")


@main.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--url", envvar="OPWIRE_URL", show_envvar=True, help="Compute on this server.")
@click.option("--cuda", is_flag=True, help="Also send what PyTorch would run on CUDA to opwire.")
@click.option(
    "--mindspore",
    type=click.Choice(["1.8", "2", "2.10"]),
    envvar="OPWIRE_MINDSPORE",
    show_envvar=True,
    help="The MindSpore release that the program was written for. Without it, the release is 2.10, "
    "and a call that means something else in 1.8 raises.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(url: str | None, cuda: bool, mindspore: str | None, command: tuple[str, ...]) -> None:
    """Run a program with torch_npu, mindspore, acl and libkdnn_ext supplied by opwire.

    COMMAND is `SCRIPT.py`, `-m MODULE` or any command, followed by its arguments.
    """
    settings = {"OPWIRE_URL": url, "OPWIRE_MINDSPORE": mindspore}
    if cuda:
        settings |= {"OPWIRE_AS_CUDA": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    try:
        launch(command, {name: value for name, value in settings.items() if value})
    except OSError as error:
        click.echo(f"Error: cannot run {command[0]}: {error.strerror}", err=True)
        # A shell's statuses.
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
