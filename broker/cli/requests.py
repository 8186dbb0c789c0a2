"""The commands that send one request and print its reply as JSON."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
from uuid import UUID, uuid4

import click

from broker.cli.as_person import party_at
from broker.cli.bodies import parse_arguments, read_request
from broker.cli.common import note, print_json
from broker.cli.endpoint import FILE, endpoint_options, exit_code, located_at
from broker.cli.values import OutputPath
from broker.client import Client, OperationError, Owner
from broker.connection import Connection, Endpoint
from broker.domain.decoding import convert
from broker.domain.errors import BrokerError, OutcomeUnknown, invalid
from broker.domain.operations import ErrorReply, Operation, Problem
from broker.domain.requests import OwnerRequest
from broker.workspace import expand_home

_credential = click.option("--credential", type=FILE, required=True, help="The client's credential file.")
_request = click.option(
    "--request", "file", type=click.File("rb"), required=True, help="The JSON body; - is standard input."
)
_optional_request = click.option(
    "--request",
    "file",
    type=click.File("rb"),
    help="The JSON body, in place of the rest; - is standard input.",
)
_request_id = click.option(
    "--request-id", type=click.UUID, help="Makes the request safe to send again. Default: a new UUID."
)
_grant = click.option("--grant", type=click.UUID, help="Default: the client's one live grant.")
_operation = click.argument("operation", type=click.UUID, required=False)
_wait = click.option("--wait", is_flag=True, help="Wait until the operation has ended.")


@contextmanager
def _errors_as_json() -> Iterator[None]:
    """Programs read standard output, so a failure is told there too."""
    try:
        yield
    except OperationError as error:
        _finish(error.operation)
    except BrokerError as error:
        print_json(ErrorReply(Problem.of(error)))
        raise


@contextmanager
def _once_sent(request_id: object) -> Iterator[None]:
    """Ctrl-C ends this command and not the operation, so it must not read as a failure."""
    try:
        yield
    except KeyboardInterrupt:
        hint = f"send it again with the request UUID {request_id} to learn what became of it"
        raise OutcomeUnknown("lost_reply", "interrupted, but the request may take effect", hint) from None


def _awaited(client: Client, operation: Operation) -> Operation:
    try:
        if operation.waiting:
            note(f"waiting for a person: {operation.waiting.message}")
        return client.wait(operation)
    except KeyboardInterrupt:
        message = f"interrupted, but the operation {operation.operation_id} goes on"
        hint = "`broker inspect` follows it up, and `broker cancel` stops it"
        raise OutcomeUnknown("lost_reply", message, hint) from None


def _finish(reply: object) -> NoReturn:
    print_json(reply)
    raise click.exceptions.Exit(exit_code(reply) if isinstance(reply, Operation) else 0)


def _new_request_id() -> UUID:
    request_id = uuid4()
    note(f"request id: {request_id}")
    return request_id


def _identified(body: dict[str, Any], request_id: UUID | None) -> dict[str, Any]:
    if body.get("request_id") is None:
        return {**body, "request_id": request_id or _new_request_id()}
    if request_id and convert(body["request_id"], UUID, "request_id") != request_id:
        raise invalid("--request-id differs from the `request_id` in the file", "give only one")
    return body


def _send(endpoint: Endpoint, credential: Path, path: str, body: dict[str, Any], reply: type) -> NoReturn:
    sending = _once_sent(body["request_id"]) if "request_id" in body else nullcontext()
    with closing(Connection(endpoint, credential)) as connection, sending:
        _finish(connection.post(path, body, reply))


def _body_alone(file: BinaryIO | None, *others: object) -> None:
    if file and any(others):
        raise click.UsageError("--request holds the whole body, so give nothing else of it")


@click.command()
@_credential
@_grant
@click.option("--domain", help="Only this domain's tools.")
@_optional_request
@endpoint_options
@_errors_as_json()
def discover(
    endpoint: Endpoint, credential: Path, grant: UUID | None, domain: str | None, file: BinaryIO | None
) -> None:
    """List the tools that a grant permits. Body, for one page: grant_id, cursor?, domain?"""
    _body_alone(file, grant, domain)
    if file:
        _send(endpoint, credential, "/v1/discover", read_request(file), dict)
    with Client(credential, grant, **located_at(endpoint)) as client:
        _finish({"tools": client.discover(domain), "next_cursor": None})


@click.command()
@_credential
@_request
@endpoint_options
@_errors_as_json()
def presence(endpoint: Endpoint, credential: Path, file: BinaryIO) -> None:
    """Send a heartbeat, or end presence. Body: active, connection?"""
    _send(endpoint, credential, "/v1/presence", read_request(file), dict)


@click.command()
@_operation
@_credential
@_grant
@_wait
@_optional_request
@endpoint_options
@_errors_as_json()
def inspect(
    endpoint: Endpoint,
    operation: UUID | None,
    credential: Path,
    grant: UUID | None,
    wait: bool,
    file: BinaryIO | None,
) -> None:
    """Read OPERATION, or wait for its end. Body: grant_id, operation_id, wait_seconds?"""
    _body_alone(file, operation, grant, wait)
    if file:
        _send(endpoint, credential, "/v1/inspect", read_request(file), Operation)
    with Client(credential, grant, **located_at(endpoint)) as client:
        found = client.inspect(_named(operation))
        _finish(_awaited(client, found) if wait else found)


@click.command()
@_operation
@_credential
@_grant
@_optional_request
@endpoint_options
@_errors_as_json()
def cancel(
    endpoint: Endpoint, operation: UUID | None, credential: Path, grant: UUID | None, file: BinaryIO | None
) -> None:
    """Stop OPERATION. Body: grant_id, operation_id"""
    _body_alone(file, operation, grant)
    if file:
        _send(endpoint, credential, "/v1/cancel", read_request(file), Operation)
    with Client(credential, grant, **located_at(endpoint)) as client:
        _finish(client.cancel(_named(operation)))


def _named(operation: UUID | None) -> UUID:
    if operation is None:
        raise click.UsageError("give an operation's id, or --request")
    return operation


@click.command()
@_credential
@_request
@_request_id
@endpoint_options
@_errors_as_json()
def execute(endpoint: Endpoint, credential: Path, file: BinaryIO, request_id: UUID | None) -> None:
    """Send a tool call, without keeping presence. Body: grant_id, tool, arguments, expected_revision?"""
    _send(endpoint, credential, "/v1/execute", _identified(read_request(file), request_id), Operation)


@click.command()
@_request
@_request_id
@click.option("--credential", type=FILE, help="A person's credential. Default: the owner's.")
@endpoint_options
@_errors_as_json()
def owner(endpoint: Endpoint, credential: Path | None, file: BinaryIO, request_id: UUID | None) -> None:
    """Send an owner's request. Body: action, arguments. The action `discover` lists them all."""
    body = _identified(read_request(file), request_id)
    arguments = body.get("arguments")
    if isinstance(arguments, dict) and isinstance(path := arguments.get("credential_file"), str) and path:
        arguments["credential_file"] = str(expand_home(path).absolute())
    with party_at(endpoint, credential) as party, _once_sent(body["request_id"]):
        if isinstance(party, Owner):
            _finish(party.connection.post("/v1/owner", body, Operation))
        request = convert(body, OwnerRequest)
        _finish(party.act(request.action, request.arguments, request_id=request.request_id))


@click.command()
@click.argument("tool")
@_credential
@_grant
@click.option("--arguments", default="{}", help="The tool's arguments: a JSON object, or @FILE.")
@click.option("--expected-revision", help="The revision that an update replaces.")
@click.option("--user-context", envvar="BROKER_USER_CONTEXT", help="A front end's signed JWT.")
@_request_id
@_wait
@endpoint_options
@_errors_as_json()
def call(
    endpoint: Endpoint,
    tool: str,
    credential: Path,
    grant: UUID | None,
    arguments: str,
    request_id: UUID | None,
    wait: bool,
    **options: Any,
) -> None:
    """Call TOOL, keeping presence.

    Exits with 0 if it succeeded or was accepted, 1 if it failed, was cancelled or invalid, 3 if it was
    denied or withheld, and 4 if its outcome is unknown.
    """
    parsed = parse_arguments(arguments)
    with Client(credential, grant, connection_name="default", **located_at(endpoint)) as client:
        request_id = request_id or _new_request_id()
        with _once_sent(request_id):
            operation = client.call(tool, parsed, request_id=request_id, **options)
        _finish(_awaited(client, operation) if wait else operation)


@click.command()
@click.argument("artifact")
@click.option("--output", "-o", type=OutputPath(dir_okay=False), required=True, help="Where to save it.")
@_credential
@_grant
@endpoint_options
@_errors_as_json()
def fetch(endpoint: Endpoint, artifact: str, output: Path, credential: Path, grant: UUID | None) -> None:
    """Fetch every page of ARTIFACT, a handle from evidence.read, verify it and save it."""
    with Client(credential, grant, **located_at(endpoint)) as client:
        saved = client.fetch(artifact, output)
    _finish({"file": str(saved), "bytes": saved.stat().st_size})
