"""The subcommands of `opwire` that need the server's packages."""

import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

import click
from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from opwire.wire.errors import OpwireError
from opwire.wire.units import format_bytes
from opwire_service.engine.memory.heap import use_one_heap
from opwire_service.settings import ServerSettings
from opwire_service.tenants import TenantsFile

Command = TypeVar("Command", bound=Callable[..., Any])


def _flags(*names: str) -> Callable[[Command], Command]:
    """An option for each of these settings, described as the setting is."""

    def decorate(command: Command) -> Command:
        for name in reversed(names):
            field = ServerSettings.model_fields[name]
            default = (
                "" if field.default_factory or not field.default else f"; default {field.default}"
            )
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
        if not problem["loc"]:
            raise click.UsageError(problem["msg"]) from None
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
@_flags("host", "port", "device", "memory_limit", "state_dir", "lease", "max_lease")
@_flags("disk_quota", "work_limit", "tls_cert", "tls_key", "allow_origin", "drain", "log_level")
@_flags("keep_uploads")
@click.option("--until-stdin-closes", is_flag=True, hidden=True)
def serve(until_stdin_closes: bool, **flags: Any) -> None:
    """Run a server.

    Its token is OPWIRE_TOKEN, or else one that it keeps in the state directory.
    """
    use_one_heap()  # before any thread, such as those that libraries start as they load
    from opwire_service import server  # noqa: PLC0415  (FastAPI loads slowly)

    if until_stdin_closes:
        threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    with _settings(flags) as settings:
        server.serve(settings)


@click.group(invoke_without_command=True)
@_flags("state_dir")
@click.pass_context
def token(context: click.Context, /, **flags: Any) -> None:
    """Print the operator's token, or manage tenants' tokens. A server needs no restart."""
    context.obj = flags["state_dir"]
    if context.invoked_subcommand is None:
        with _settings(flags) as settings:
            click.echo(settings.resolve_token())


@contextmanager
def _tenants(state_dir: str | None) -> Iterator[TenantsFile]:
    with _settings({"state_dir": state_dir or click.get_current_context().obj}) as settings:
        yield TenantsFile(settings.state_dir)


def _size(text: str) -> int:
    """A positive size such as 8GiB."""
    try:
        return int(TypeAdapter(Annotated[ByteSize, Field(gt=0)]).validate_python(text))
    except ValidationError:
        raise click.BadParameter(f"{text!r} is not a size such as 8GiB") from None


def _limit_options(command: Command) -> Command:
    for option in (
        click.option("--contexts", type=click.IntRange(1), help="The most open at once."),
        click.option("--disk-quota", type=_size, metavar="SIZE", help="The most to publish."),
        click.option("--quota", type=_size, metavar="SIZE", help="The most memory, as in 8GiB."),
        _flags("state_dir"),
        click.argument("name"),
    ):
        command = option(command)
    return command


def _given(limits: dict[str, int | None]) -> dict[str, int]:
    return {name: value for name, value in limits.items() if value is not None}


@token.command()
@_limit_options
def add(name: str, state_dir: str | None, **limits: int | None) -> None:
    """Add a tenant, and print its token. Only a hash is kept, so it is shown this once."""
    with _tenants(state_dir) as tenants:
        click.echo(tenants.add(name, **_given(limits)))


@token.command("set")
@_limit_options
def set_limits(name: str, state_dir: str | None, **limits: int | None) -> None:
    """Change a tenant's limits."""
    with _tenants(state_dir) as tenants:
        tenants.change(name, **_given(limits))


@token.command()
@click.argument("name")
@_flags("state_dir")
def revoke(name: str, state_dir: str | None) -> None:
    """End a tenant's token and its contexts. What it published stays under its name."""
    with _tenants(state_dir) as tenants:
        tenants.revoke(name)


@token.command("list")
@_flags("state_dir")
def list_tenants(state_dir: str | None) -> None:
    """List the tenants and their limits."""
    with _tenants(state_dir) as tenants:
        for name, tenant in sorted(tenants.read().items()):
            quota, disk = (format_bytes(n) if n else "server's" for n in tenant.limits[:2])
            click.echo(f"{name}: quota {quota}, disk quota {disk}, {tenant.contexts} contexts")


@click.command()
@click.option("--ray", "address", required=True, help="A running cluster: HOST:PORT, or auto.")
@click.option("--nodes", type=click.IntRange(1), required=True, help="How many nodes to run.")
@click.option("--cpus", type=click.IntRange(1), default=1, help="Each node's cores.  [default 1]")
@click.option(
    "--memory",
    type=_size,
    metavar="SIZE",
    default="2GiB",
    help="Each node's memory, of which tensors get 3/4.  [default 2GiB]",
)
@click.option(
    "--gpus", type=click.FloatRange(0, 1), default=0, help="Each node's GPU: 1, or a share of one."
)
@_flags("port", "state_dir", "lease", "max_lease", "disk_quota", "work_limit", "log_level")
@_flags("keep_uploads")
def pool(address: str, nodes: int, cpus: int, memory: int, gpus: float, **flags: Any) -> None:
    """Run nodes on a Ray cluster until SIGINT or SIGTERM, and print what to give `connect`.

    They listen on consecutive ports from --port. Every machine must have opwire installed, and
    --state-dir must be one folder that all of them share.
    """
    # Ray would start a cluster of its own for these, and that asks hosts outside the machine.
    if address.strip() in ("", "local"):
        raise click.BadParameter("expected a running cluster; see `ray start`", param_hint="--ray")
    if importlib.util.find_spec("ray") is None:
        raise click.ClickException("`opwire pool` needs Ray; install opwire with the extra [ray]")
    with _settings(flags) as settings:
        from opwire_service import ray_pool  # noqa: PLC0415

        ray_pool.run(address, nodes, ray_pool.Share(cpus, memory, gpus), settings)


@click.command()
def demo() -> None:
    """Start a server on loopback, and do some work through it."""
    from opwire_service.demo import run_demo  # noqa: PLC0415

    try:
        run_demo()
    except OpwireError as error:
        raise click.ClickException(str(error)) from None
