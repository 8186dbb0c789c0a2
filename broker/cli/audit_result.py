"""`broker audit check-result`: holds a result to the digest in its receipt."""

from contextlib import suppress
from hashlib import sha256
from typing import BinaryIO

import click
import msgspec

from broker.admin.maintenance import result_salt
from broker.audit.reading import open_record, operation_receipts
from broker.cli.common import root_option
from broker.cli.record import client_option
from broker.domain.errors import Failure, Refusal, quoted
from broker.workspace import Workspace


@click.command("check-result")
@click.argument("operation")
@click.argument("result", type=click.File("rb"))
@client_option
@root_option
def check_result(operation: str, result: BinaryIO, client: str | None, workspace: Workspace) -> None:
    """Check that the JSON file RESULT is what OPERATION released. A RESULT of - is standard input.

    For a tool with `salt_results` it also prints the salt, with which anyone can check this one result.
    """
    with open_record(workspace) as connection:
        receipts = operation_receipts(connection, operation, client)
    outcome = next((r for r in receipts if r.detail and r.detail.result_sha256), None)
    if not (outcome and outcome.detail and outcome.client_id and outcome.operation_id):
        raise Refusal("not_found", f"the operation {quoted(operation)} released no result")
    salted = outcome.detail.result_salted
    salt = result_salt(workspace, outcome.client_id, outcome.operation_id) if salted else ""
    text = result.read().removeprefix(b"\xef\xbb\xbf").strip()
    forms = [text]
    with suppress(ValueError, msgspec.DecodeError):  # A client may have laid it out anew.
        forms.append(msgspec.json.encode(msgspec.json.decode(text)))
    if outcome.detail.result_sha256 not in [sha256(salt.encode() + form).hexdigest() for form in forms]:
        hint = "give the reply's `result` alone, with its fields in their order"
        raise Failure("result_differs", f"this is not the result of receipt {outcome.seq}", hint)
    click.echo(f"verified: this is the result of receipt {outcome.seq}" + (salt and f"\nsalt {salt}"))
