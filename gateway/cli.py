"""The `tidegate` command. Imports are lazy, so that each subcommand loads only what it needs."""

import importlib
import json
import secrets
import time
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
lazy import yaml
lazy from pydantic import ValidationError
lazy from rich.console import Console, Group

from gateway.operate import AdminClient, AdminError
lazy from gateway.config.document import DocumentError, load
lazy from gateway.config.schema import UNNAMED, Policy
lazy from gateway.config.tenants import hash_key
lazy from gateway.launch import launch
lazy from gateway.reference.policy import json_schema
lazy from gateway.terminal import render

app = typer.Typer(
    help="A reverse proxy that keeps a fleet of LLM engines useful under overload.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AdminUrl = Annotated[
    str, typer.Option("--admin", envvar="TIDEGATE_ADMIN", help="The admin listener's URL.")
]
Token = Annotated[
    str | None, typer.Option("--token", envvar="TIDEGATE_ADMIN_TOKEN", help="The admin token.")
]
Authority = Annotated[Path | None, typer.Option("--ca", help="A private CA to trust, as PEM.")]
Replica = Annotated[str, typer.Argument(help="The replica's URL, as `tidegate status` shows it.")]
ADMIN = "http://127.0.0.1:8081"


@app.command()
def serve(
    config: Annotated[Path | None, typer.Option(help="A policy file.")] = None,
    replica: Annotated[
        list[str] | None, typer.Option(help="An engine's URL, instead of a file. Repeat it.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT for clients, with --replica.")
    ] = None,
    admin_listen: Annotated[str | None, typer.Option(help="The same for operators.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes on one port. Needs Redis.")] = 1,
) -> None:
    """Run the gateway."""
    if config and (replica or listen or admin_listen):
        _fail("with --config, replicas and addresses belong in the file")
    policy = _load(config) if config else _from_options(replica, listen, admin_listen)
    if workers > 1 and policy.redis is None:
        _fail("--workers needs `redis.url`: without it, each worker would have its own limits")
    if policy.tracing:
        try:
            importlib.import_module("gateway.telemetry.tracing")
        except ImportError:
            _fail("`tracing` needs the otel extra: pip install 'tidegate[otel]'")
    try:
        if not launch(policy, config, workers):
            _fail("a worker could not start")
    except OSError as error:
        _fail(str(error))


@app.command()
def check(file: Path) -> None:
    """Validate a policy, and print what it comes to, with secrets hidden."""
    policy = _load(file)
    settings = policy.model_dump(mode="json", exclude={"defaults", "tenants"}, exclude_none=True)
    settings["tenants"] = {
        name: tenant.model_dump(mode="json", exclude_none=True)
        | {"late": "drop" if tenant.drops_late else "deliver"}
        for name, tenant in policy.effective.items()
    }
    typer.echo(f"# {file} is valid")
    typer.echo(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), nl=False)


@app.command()
def schema() -> None:
    """Print the policy's JSON Schema, for editors."""
    typer.echo(json_schema(), nl=False)


@app.command()
def status(
    admin: AdminUrl = ADMIN,
    token: Token = None,
    ca: Authority = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of /status.")] = False,
) -> None:
    """Show what a running gateway is doing, what is wrong, and what to do about it."""
    report = _ask(AdminClient(admin, token, ca), "/status")
    if not isinstance(report, dict) or "findings" not in report:
        _fail(f"{admin} is not a Tidegate admin listener; see --admin")
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        Console().print(Group(*render(report)))


@app.command()
def drain(
    replica: Replica, admin: AdminUrl = ADMIN, token: Token = None, ca: Authority = None
) -> None:
    """Send a replica no new calls, and return when it has finished those it has."""
    client, calls = AdminClient(admin, token, ca), 0
    while (answer := _ask(client, "/drain", {"replica": replica}))["calls"]:
        if answer["calls"] != calls:
            calls = answer["calls"]
            typer.echo(f"waiting for {calls} calls", err=True)
        time.sleep(0.2)
    _confirm(answer, "is drained and idle")


@app.command()
def undrain(
    replica: Replica, admin: AdminUrl = ADMIN, token: Token = None, ca: Authority = None
) -> None:
    """Put a drained replica back into service."""
    answer = _ask(AdminClient(admin, token, ca), "/undrain", {"replica": replica})
    _confirm(answer, "is back in service")


@app.command()
def keygen() -> None:
    """Make a tenant key, and the hash to put in the policy."""
    key = f"tg-{secrets.token_urlsafe(32)}"
    typer.echo(f"key (for the client): {key}\nhash (for the policy): {hash_key(key)}")


def _load(path: Path) -> Policy:
    try:
        return load(path, Policy)
    except DocumentError as error:
        _fail(str(error))


def _from_options(replicas: list[str] | None, listen: str | None, admin: str | None) -> Policy:
    if not replicas:
        _fail("give --config FILE, or --replica URL for each engine")
    fields: dict[str, object] = {"pools": {UNNAMED: {"replicas": replicas}}}
    fields |= {"listen": listen} if listen else {}
    fields |= {"admin": {"listen": admin}} if admin else {}
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:  # it is the policy as a whole that is wrong
            _fail(f"an address off loopback takes a policy file, given with --config: {problem}")
        options = {"pools": "--replica", "listen": "--listen", "admin": "--admin-listen"}
        _fail(f"{options[str(first['loc'][0])]}: {problem}")


def _ask(client: AdminClient, path: str, body: object = None) -> Any:
    try:
        return client.call(path, body)
    except AdminError as error:
        _fail(str(error))


def _confirm(answer: Any, what: str) -> None:
    if answer["state"] == "degraded":
        _fail(
            f"{answer['replica']} {what} on this gateway only: the others hear when Redis is back"
        )
    typer.echo(f"{answer['replica']} {what}")


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)


def main() -> None:
    app(prog_name="tidegate")
