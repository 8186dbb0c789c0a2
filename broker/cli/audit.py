"""`broker audit`: query, verify, export and prove the record, with no need of the host."""

import sys
from base64 import b64encode
from itertools import chain, islice
from pathlib import Path

import click

from broker.audit import database, proofs, queries, snapshot
from broker.audit import verify as verification
from broker.audit.checkpoints import VerifierKey, read_notes, read_verifier_key
from broker.audit.findings import VerificationFailed
from broker.audit.reading import operation_receipts
from broker.cli.audit_erase import erase
from broker.cli.audit_feed import follow, mirror
from broker.cli.audit_options import key_option, showing_progress
from broker.cli.audit_result import check_result
from broker.cli.common import counted, json_option, note, print_json, print_table, printable, root_option
from broker.cli.record import archive_of, client_option, file_option, opened_record
from broker.cli.values import OutputPath
from broker.domain.errors import invalid, quoted
from broker.workspace import Workspace

TABLE_ROWS = 1000
_OTHER_FORMATS = {".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".sqlite"}


@click.group()
def audit() -> None:
    """Query, export and verify the record, whether the host runs or not."""


audit.add_command(erase)


class _QueryCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A query may start with a comment, which looks like an option until it is indented."""
        words = [f" {word}" if word.startswith("--") and "\n" in word.strip() else word for word in args]
        return super().parse_args(ctx, words)


@audit.command(cls=_QueryCommand)
@click.argument("query")
@click.option("--format", "style", type=click.Choice(["table", "json", "csv"]), default="table")
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@file_option
@key_option
@root_option
def sql(
    query: str, style: str, as_json: bool, file: Path | None, key: VerifierKey | None, workspace: Workspace
) -> None:
    """Run a read-only query. A QUERY of - is read from standard input.

    \b
    Tables: receipts, checkpoints, policy_sets, simulation_runs, simulation_models
    Views:  clients, grants, grant_usage, denials_by_rule, disclosures, approvals,
            operation_timeline, unknown_outcomes, simulation_success, outbound,
            rule_changes, access_changes, configuration_changes, refusals
    """
    if as_json and style == "csv":
        raise click.UsageError("give --json or --format csv, not both")
    style = "json" if as_json else style
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    with opened_record(workspace, file, memory_mb=None) as record:
        if key:
            database.signed_head(record.connection, record.path, key)
        answer = queries.run_query(record.connection, query)
        if style != "table":
            for text in (queries.json_text if style == "json" else queries.csv_text)(answer):
                click.echo(text.encode(), nl=False)
            return
        rows = list(islice(chain.from_iterable(answer.batches), TABLE_ROWS + 1))
    print_table(answer.columns, ([queries.as_text(value) for value in row] for row in rows[:TABLE_ROWS]))
    if len(rows) > TABLE_ROWS:
        note(f"these are the first {TABLE_ROWS:,} rows; --format csv or json gives them all")


@audit.command()
@click.option(
    "--against",
    type=click.Path(dir_okay=False, path_type=Path),
    multiple=True,
    help="A file of checkpoints kept elsewhere, to detect truncation and rewritten history.",
)
@click.option("--deep", is_flag=True, help="Also decide every call again, and add up budgets and tallies.")
@json_option
@file_option
@key_option
@root_option
def verify(
    against: tuple[Path, ...],
    deep: bool,
    as_json: bool,
    file: Path | None,
    key: VerifierKey | None,
    workspace: Workspace,
) -> None:
    """Check every receipt, run and policy set against the signed checkpoints. Exits with 1 on any fault."""
    try:
        with showing_progress() as progress, archive_of(file) as archive:
            report = verification.verify(
                workspace, archive, key, against=against, deep=deep, progress=progress
            )
    except VerificationFailed as failure:
        _print_failure(failure, as_json)
        raise SystemExit(1) from None
    _print_report(report, as_json)
    if file and not key:
        note("the key is the file's own: compare its fingerprint with the owner's, or give --key")


def _print_failure(failure: VerificationFailed, as_json: bool) -> None:
    if as_json:
        findings = [
            {
                "step": int(finding.step),
                "message": finding.message,
                "first_seq": finding.seqs[0] if finding.seqs else None,
                "last_seq": finding.seqs[-1] if finding.seqs else None,
            }
            for finding in failure.findings
        ]
        print_json({"verified": False, "findings": findings})
    else:
        lines = (f"  {printable(finding)}" for finding in failure.findings)
        note("\n".join(["error: the record does not verify", *lines, f"hint: {failure.hint}"]))


def _print_report(report: verification.Report, as_json: bool) -> None:
    root = b64encode(report.root).decode()
    if as_json:
        keys = {"key": str(report.key), "fingerprint": report.key.fingerprint}
        print_json({"verified": True, **vars(report), **keys, "root": root})
        return
    click.echo(
        f"verified {counted(report.size, 'receipt')}, {counted(report.checkpoints, 'checkpoint')}, "
        f"{counted(report.policy_sets, 'policy set')} and {counted(report.simulation_runs, 'simulation run')}"
    )
    if waiting := report.size - report.signed_size:
        click.echo(
            f"not yet archived or signed, and checked against state.sqlite: {counted(waiting, 'receipt')}"
        )
    if report.kept_checkpoints:
        click.echo(f"the record extends {counted(report.kept_checkpoints, 'kept checkpoint')}")
    if report.decisions is not None:
        click.echo(f"Cedar repeats {counted(report.decisions, 'decision')}, and every budget adds up")
    if report.masked_calls:
        calls = counted(report.masked_calls, "denied or waiting call")
        click.echo(f"not decided again, because sensitive text is masked in the record: {calls}")
    if report.erased:
        click.echo(f"erased, each as a later receipt says: {counted(report.erased, 'receipt')}")
    if report.unchecked_tallies:
        values = counted(report.unchecked_tallies, "decision")
        click.echo(f"a tally was not added up again, because it rests on erased receipts: {values}")
    click.echo(f"root {root}\nkey fingerprint {report.key.fingerprint}")


@audit.command()
@click.argument("target", type=OutputPath())
@click.option(
    "--format",
    "style",
    type=click.Choice(["duckdb", "parquet"]),
    help="One DuckDB file, or a folder of Parquet files. Default: duckdb, unless TARGET ends in .parquet.",
)
@root_option
def export(target: Path, style: snapshot.Format | None, workspace: Workspace) -> None:
    """Write a snapshot that stands alone: every receipt, a final checkpoint and the verifier key."""
    if style is None and target.suffix.lower() in _OTHER_FORMATS:
        raise invalid(
            f"a snapshot is a DuckDB file or a folder of Parquet files, not {quoted(target.suffix)}",
            "end the name in .duckdb; for CSV or JSON, use `broker audit sql 'FROM receipts' --format csv`",
        )
    style = style or ("parquet" if target.suffix.lower() == ".parquet" else "duckdb")
    with showing_progress() as progress:
        written = snapshot.export(workspace, target, style, progress)
    click.echo(f"wrote {counted(written.size, 'receipt')} to {printable(target)}")
    click.echo(f"verifier key {printable(written.key)}\nkey fingerprint {written.key.fingerprint}")


@audit.command("key")
@file_option
@root_option
def show_key(file: Path | None, workspace: Workspace) -> None:
    """Print the verifier key as --key reads it, and its fingerprint to standard error."""
    if file is None:
        key = read_verifier_key(workspace.require().verifier_key)
    else:
        with opened_record(workspace, file) as record:
            key = verification.default_key(record, None)
    click.echo(printable(key))
    note(f"key fingerprint {key.fingerprint}")


@audit.command()
@file_option
@key_option
@root_option
def checkpoint(file: Path | None, key: VerifierKey | None, workspace: Workspace) -> None:
    """Print a signed checkpoint of the whole record, to keep where the host cannot reach it."""
    signer = None if file else workspace
    with opened_record(workspace, file) as record:
        signed = proofs.latest_checkpoint(record, key or verification.default_key(record, signer), signer)
    click.echo(signed.encode(), nl=False)


@audit.command()
@click.argument("seq", type=click.IntRange(0, 2**63 - 1), required=False)
@click.option("--operation", metavar="ID", help="Prove this operation's latest receipt, in place of SEQ.")
@click.option(
    "--extends",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Prove instead that the record extends the last checkpoint in this file.",
)
@client_option
@file_option
@key_option
@root_option
def prove(
    seq: int | None,
    operation: str | None,
    extends: Path | None,
    client: str | None,
    file: Path | None,
    key: VerifierKey | None,
    workspace: Workspace,
) -> None:
    """Print the proof that receipt SEQ is in the record. It shows nothing of any other receipt."""
    if [seq, operation, extends].count(None) != 2:
        raise click.UsageError("give a receipt's SEQ, or --operation, or --extends")
    signer = None if file else workspace
    with showing_progress() as progress, opened_record(workspace, file) as record:
        key = key or verification.default_key(record, signer)
        signed = proofs.latest_checkpoint(record, key, signer)
        if extends:
            _, kept = read_notes(extends, key)[-1]
            proof: object = proofs.prove_consistency(record, kept, signed, key, progress)
        else:
            if seq is None:
                seq = operation_receipts(record.connection, operation or "", client)[-1].seq
            proof = proofs.prove(record, seq, signed, key, progress)
    print_json(proof)


@audit.command("verify-proof")
@click.argument("proof", type=click.Path(dir_okay=False, path_type=Path))
@key_option
@root_option
def verify_proof(proof: Path, key: VerifierKey | None, workspace: Workspace) -> None:
    """Check a proof with nothing but the verifier key, and print what it shows."""
    if key is None and not workspace.verifier_key.exists():
        raise click.UsageError("give the verifier key with --key")
    key = key or read_verifier_key(workspace.verifier_key)
    claim = proofs.read_proof(Path("/dev/stdin") if proof == Path("-") else proof)
    if isinstance(claim, proofs.ConsistencyProof):
        old, new = proofs.check_consistency(claim, key)
        click.echo(
            f"verified: the signed record of {counted(new.size, 'receipt')} extends that of {old.size:,}"
        )
        click.echo(f"old root {b64encode(old.root).decode()}\nroot {b64encode(new.root).decode()}")
        click.echo(f"key fingerprint {key.fingerprint}")
        return
    signed = proofs.check_proof(claim, key)
    click.echo(f"verified: receipt {claim.seq} is in the signed record of {counted(signed.size, 'receipt')}")
    click.echo(f"key fingerprint {key.fingerprint}\n{printable(claim.body)}")


audit.add_command(check_result)
audit.add_command(mirror)
audit.add_command(follow)
