"""The subcommands of `opwire` that need the server's packages."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from pydantic import ValidationError

from opwire.wire.errors import OpwireError
from opwire_service.settings import ServerSettings

Command = TypeVar("Command", bound=Callable[..., Any])


def _flags(*names: str) -> Callable[[Command], Command]:
    """An option for each of these settings, described as the setting is."""

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            field = ServerSettings.model_fields[name]
            default = "" if field.default_factory else f"; default {field.default}"
            text = f"{field.description}  [OPWIRE_{name.upper()}{default}]"
            command = click.option(f"--{name.replace('_', '-')}", help=text)(command)
        return command

    return decorate


@contextmanager
def _settings(flags: dict[str, Any]) -> Iterator[ServerSettings]:
    try:
        yield ServerSettings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        hint = f"--{name.replace('_', '-')} (OPWIRE_{name.upper()})"
        raise click.BadParameter(problem["msg"], param_hint=hint) from None
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


def _stop_when_stdin_closes() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


@click.command()
@_flags("host", "port", "device", "memory_limit", "state_dir", "lease")
@click.option("--until-stdin-closes", is_flag=True, hidden=True)
def serve(until_stdin_closes: bool, **flags: Any) -> None:
    """Run a server.

    Its token is OPWIRE_TOKEN, or else one that it keeps in the state directory.
    """
    from opwire_service import server  # noqa: PLC0415  (FastAPI loads slowly)

    if until_stdin_closes:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    with _settings(flags) as settings:
        server.serve(settings)


@click.command()
@_flags("state_dir")
def token(**flags: Any) -> None:
    """Print the token that clients of this machine's server need."""
    with _settings(flags) as settings:
        click.echo(settings.resolve_token())


@click.command()
def demo() -> None:
    """Start a server on loopback, and do some work through it."""
    from opwire_service.demo import run_demo  # noqa: PLC0415

    try:
        run_demo()
    except OpwireError as error:
        raise click.ClickException(str(error)) from None
