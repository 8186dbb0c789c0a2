"""`broker policy explain`: a past operation, an imagined call, or a grant."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import click
import msgspec

from broker.admin.views import read_views
from broker.cli.bodies import parse_arguments
from broker.cli.common import json_option, note, print_json, print_table, printable
from broker.cli.lookup import pick_grant
from broker.cli.policy_options import READABLE_FILE, Candidate, candidate_options, say
from broker.cli.record import client_option, file_option, opened_record
from broker.domain import times
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.grants import MAX_COUNT
from broker.domain.receipts import Receipt
from broker.policy.engine import Policy
from broker.policy.rules import read_text
from broker.review import explain as explaining
from broker.review.explain import Explanation
from broker.review.following import Follower
from broker.review.recorded import Judge, recorded_sets
from broker.review.rehearsal import Live
from broker.review.replay import Judged, judge_each
from broker.review.testing import merged, read_table
from broker.workspace import Workspace

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_COLOURS = {"allow": "green", "pending": "yellow", "deny": "red"}


@click.command()
@click.argument("operation", required=False)
@candidate_options
@client_option
@file_option
@click.option(
    "--grant", help="An id, its start or a client's name: alone, for its tools; with --tool, for a call."
)
@click.option("--tool", help="The tool of an imagined call.")
@click.option("--arguments", metavar="JSON", help="Its arguments.")
@click.option(
    "--set",
    "settings",
    metavar="TOML",
    multiple=True,
    help="Any other field, as in a test: used.tool_calls=12",
)
@click.option(
    "--call", "call_file", type=READABLE_FILE, help="A TOML file with the fields of an imagined call."
)
@json_option
def explain(
    candidate: Candidate,
    operation: str | None,
    client: str | None,
    file: Path | None,
    grant: str | None,
    tool: str | None,
    arguments: str | None,
    settings: tuple[str, ...],
    call_file: Path | None,
    as_json: bool,
) -> None:
    """Show the facts that Cedar saw and the rules that applied.

    \b
    broker policy explain OPERATION
    broker policy explain --tool simulation.start --arguments '{"runs": 600}'
    broker policy explain --grant GRANT

    A past operation is explained under the rules that decided it, or under --policies.
    """
    table = _table(call_file, settings, tool, arguments)
    if operation and not (table or grant):
        _past(candidate, operation, client, file, as_json)
    elif operation or client or file or not (table or grant):
        raise click.UsageError("give either an operation's id, or --tool, --call or --grant")
    elif table:
        _imagined(candidate, table, grant, as_json)
    elif grant:
        _grant(candidate, grant, as_json)


def _table(
    call_file: Path | None, settings: tuple[str, ...], tool: str | None, arguments: str | None
) -> dict[str, Any]:
    table = read_table(read_text(call_file, str(call_file))) if call_file else {}
    for setting in settings:
        try:
            table = merged(table, read_table(setting))
        except Refusal as error:
            hint = """write NAME=VALUE with text in quotes, as in --set 'grant.tasks=["so101-push"]'"""
            raise invalid(f"--set {quoted(setting)} is {error.message}", hint) from None
    if arguments is not None:
        table = merged(table, {"arguments": parse_arguments(arguments)})
    return table | ({"tool": tool} if tool else {})


def _past(candidate: Candidate, operation: str, client: str | None, file: Path | None, as_json: bool) -> None:
    from broker.audit import reading

    with opened_record(candidate.workspace, file) as opened:
        record = opened.connection
        history = reading.operation_receipts(record, operation, client)
        receipts = [
            (receipt, receipt.facts, receipt.policy_digest)
            for receipt in history
            if receipt.facts and receipt.policy_digest
        ]
        documents = {digest: reading.policy_document(record, digest) for _, _, digest in receipts}
        other = candidate.load() if candidate.policies and receipts else None
        again = _judged_again(other, record, [receipt for receipt, *_ in receipts]) if other else {}
    if not receipts:
        raise invalid(
            f"no rule decided {quoted(operation)}", "Cedar decides agents' calls, not the owner's actions"
        )
    decisions = []
    for receipt, facts, digest in receipts:
        judged = again.get(receipt.seq)
        policy = other or Policy.from_document(documents[digest])
        explanation = explaining.explain(policy, judged.facts if judged else facts, receipt.detail)
        if judged and judged.obstacle:
            doubt = f"these rules might have decided otherwise: {judged.obstacle}"
            explanation = msgspec.structs.replace(explanation, remarks=(*explanation.remarks, doubt))
        recorded = receipt.release if facts.action == "release" else receipt.decision
        decisions.append(
            {"seq": receipt.seq, "recorded": recorded, "policy_digest": digest, "explanation": explanation}
        )
        if not as_json:
            under = f"now under {candidate.policies}" if other else f"rules {digest[:12]}"
            say(f"receipt {receipt.seq}, {receipt.recorded_at}: recorded as {recorded}; {under}", dim=True)
            _print(explanation)
            say()
    if as_json:
        print_json(decisions)
    else:
        _print_status(history[-1])


def _judged_again(policy: Policy, record: "DuckDBPyConnection", receipts: list[Receipt]) -> dict[int, Judged]:
    """As a replay would judge these receipts, by `seq`."""
    from broker.audit import reading

    judge = Judge(policy, {}, recorded_sets(reading.policy_documents(record)))
    follower, wanted = Follower(judge), {receipt.seq for receipt in receipts}
    if follower.is_needed:
        batches = reading.receipt_bodies(record, stop=max(wanted) + 1)
        judged = judge_each(judge, (body for batch in batches for body in batch), follower)
    else:
        judged = judge_each(judge, (reading.receipt_body(record, seq) for seq in wanted), None)
    return {
        each.receipt.seq: each for each in judged if isinstance(each, Judged) and each.receipt.seq in wanted
    }


def _print_status(latest: Receipt) -> None:
    """A person or a lapse can end an operation, so Cedar's last answer may not be how it ended."""
    by = f" (by {latest.detail.by})" if latest.detail and latest.detail.by else ""
    say(f"status at receipt {latest.seq}{by}: {latest.status}", bold=True)
    if latest.error:
        say(printable(f"{latest.error.code}: {latest.error.message}"), indent=2)


def _imagined(candidate: Candidate, table: dict[str, Any], grant: str | None, as_json: bool) -> None:
    defaults: dict[str, Any] = {"now": datetime.now(UTC), "workspace": str(candidate.workspace.root)}
    policy = candidate.load()
    with _live(candidate.workspace, grant) if grant else nullcontext() as live:
        explanation = explaining.explain_imagined(policy, candidate.catalog, defaults | table, live)
    (print_json if as_json else _print)(explanation)


def _grant(candidate: Candidate, grant: str, as_json: bool) -> None:
    policy = candidate.load()
    with _live(candidate.workspace, grant) as live:
        outlooks = explaining.explain_grant(
            policy, candidate.catalog, live.chain, _now(), user=live.user, seen=live.seen, live=live
        )
    for remark in explaining.uncounted(policy, live):
        note(remark)
    if as_json:
        print_json(outlooks)
        return
    rows = [(each.tool, each.outlook, ", ".join(each.rules), ", ".join(each.depends_on)) for each in outlooks]
    print_table(("Tool", "Outlook", "Rules that apply", "Rules that depend on the call"), rows)
    if values := {name: value for each in outlooks for name, value in each.tally.items()}:
        say("tallies: " + ", ".join(f"{name} = {value}" for name, value in values.items()))
    say("As of now, for a client that is present and names only the grant's own tasks and records.", dim=True)


def _now() -> str:
    return times.to_text(times.from_datetime(datetime.now(UTC)))


@contextmanager
def _live(workspace: Workspace, wanted: str) -> Iterator[Live]:
    with read_views(workspace) as views:
        try:
            grant_id = str(UUID(wanted.strip()))
        except ValueError:
            grant_id = pick_grant(views.grants(MAX_COUNT), wanted.strip())
        yield views.standing(grant_id)


def _print(explanation: Explanation) -> None:
    colour = _COLOURS[explanation.decision]
    say(f"{explanation.action} of {explanation.tool}: {explanation.decision}", fg=colour, bold=True)
    for remark in explanation.remarks:
        say(printable(remark), indent=2)
    for assumption in explanation.assumed:
        say(f"assumed: {printable(assumption)}", indent=2, fg="yellow")
    for error in explanation.errors:
        say(f"\nerror, which denies: {printable(error)}", fg="red")
    for rule in explanation.rules:
        kind = (
            " (shadow: changes nothing)"
            if rule.shadow
            else f" (approver: {f'{rule.quorum} of ' if rule.quorum else ''}{rule.approver})"
            if rule.approver
            else ""
        )
        say(f"\n{rule.id}{kind}: {rule.message}", bold=True)
        if rule.hint:
            say(f"hint: {rule.hint}", indent=2)
        if rule.source:
            say(f"// {rule.file}:{rule.line}\n{rule.source}", indent=2)
    first: dict[str, str] = {}
    for request in explanation.requests:
        outcome = request.decision + (f" by {', '.join(request.rules)}" if request.rules else "")
        say(f"\n{'Then, with these changed' if first else 'Cedar saw'} ({outcome}):", bold=True)
        width = max(map(len, request.facts))
        for name, value in (dict.fromkeys(first, "absent") | request.facts).items():
            if first.get(name) != value:
                say(f"{name:{width}}  {value}", indent=2)
        first = first or request.facts
