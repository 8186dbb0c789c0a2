"""`broker policy`: the reviewer's commands. Those that only look at rules work with no host."""

import sys
from pathlib import Path
from threading import Timer

import click
import msgspec

from broker.cli.as_person import as_owner
from broker.cli.common import counted, json_option, note, print_json, print_table, root_option
from broker.cli.policy_explain import explain
from broker.cli.policy_options import Candidate, candidate_options, say
from broker.cli.policy_proof import diff, prove
from broker.cli.policy_replay import replay
from broker.cli.policy_tallies import tallies
from broker.cli.proof_reports import print_diff
from broker.cli.proposals import propose, pull, rollback
from broker.cli.values import OutputPath
from broker.client import Person, result_of
from broker.domain.errors import BrokerError, invalid, nearest, quoted
from broker.policy.engine import read_rule_set
from broker.policy.rules import (
    OVERRIDES,
    TALLIES,
    InvalidPolicy,
    files_in,
    parse_files,
    read_files,
    read_text,
)
from broker.policy.schema import actions_of, groups_of, schema_text, with_placeholder
from broker.review import check as checking
from broker.review import testing
from broker.review.explain import effect_in_words
from broker.review.formatting import formatted
from broker.review.proof.files import GUARANTEES
from broker.shipped import POLICIES
from broker.workspace import Workspace, write_private

_LOOK = {"error": "red", "fault": "red", "alarm": "red", "warning": "yellow", "note": "cyan"}
_LABEL = {"error": "error", "fault": "error", "alarm": "WARNING", "warning": "warning", "note": "note"}


@click.group(commands=[diff, explain, propose, prove, pull, replay, rollback, tallies])
def policy() -> None:
    """Check, test, explain, compare, prove, replay and reload the rules."""


@policy.command()
@candidate_options
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def check(candidate: Candidate, strict: bool, as_json: bool) -> None:
    """Validate the rules, and find those that cannot do what they say."""
    review = checking.check(candidate.folder, candidate.catalog)
    errors = sum(finding.severity in ("error", "fault") for finding in review.findings)
    notes = sum(finding.severity == "note" for finding in review.findings)
    warnings = len(review.findings) - errors - notes
    if as_json:
        print_json(review)
    else:
        for finding in review.findings:
            heading = f"{candidate.place(finding.file)}:{finding.line}: {_LABEL[finding.severity]}"
            say(f"{heading}: {finding.message}", fg=_LOOK[finding.severity], bold=finding.severity == "alarm")
            if finding.hint:
                say(f"hint: {finding.hint}", indent=2)
        if broken := [str(finding.rule) for finding in review.findings if finding.severity == "alarm"]:
            say(f"\n*** SHIPPED GUARDS THAT NO LONGER HOLD: {', '.join(broken)} ***\n", fg="red", bold=True)
        say(
            f"{counted(review.rules, 'rule')}, {counted(len(candidate.catalog.tools), 'tool')}: "
            f"{counted(errors, 'error')}, {counted(warnings, 'warning')}"
            + (f", {counted(notes, 'note')}" if notes else "")
        )
    sys.exit(1 if errors or (strict and warnings) else 0)


@policy.command("test")
@candidate_options
@click.option("--junit", type=OutputPath(dir_okay=False), help="Write JUnit XML to this file.")
@click.option("--strict", is_flag=True, help="Fail if a rule is triggered by no test.")
@click.option("--verbose", "-v", is_flag=True, help="List the tests that pass too.")
@json_option
def run_tests(candidate: Candidate, junit: Path | None, strict: bool, verbose: bool, as_json: bool) -> None:
    """Run the shipped tests, and those in the folder's tests/*.toml."""
    report = testing.run_tests(candidate.load(), candidate.catalog, candidate.folder)
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(testing.junit(report))
    if as_json:
        print_json(report)
    else:
        for outcome in report.outcomes if verbose else report.failures:
            line = f"{outcome.status}: {candidate.place(outcome.file)}: {outcome.name}"
            say(line, fg="red" if outcome.problem else None)
            if outcome.problem:
                say(outcome.problem, indent=2)
        if report.untriggered:
            say(f"no test triggers: {', '.join(report.untriggered)}", fg="yellow")
        own = sum(outcome.file.startswith(testing.TESTS) for outcome in report.outcomes)
        total, failed = len(report.outcomes), len(report.failures)
        say(f"{total - failed} passed, {failed} failed ({own} your own, {total - own} shipped)")
    sys.exit(1 if report.failures or (strict and report.untriggered) else 0)


@policy.command()
@click.argument("rule_id", metavar="[RULE]", required=False)
@candidate_options
@json_option
def show(candidate: Candidate, rule_id: str | None, as_json: bool) -> None:
    """List the rules on disk with their digest, or print one."""
    loaded = candidate.load()
    rules = [rule for rule in loaded.rules if rule_id in (None, rule.id)]
    if rule_id and not rules:
        raise invalid(
            f"there is no rule {quoted(rule_id)}", nearest(rule_id, (rule.id for rule in loaded.rules))
        )
    if as_json:
        fields: tuple[str, ...] = (
            "id",
            "effect",
            "file",
            "line",
            "message",
            "hint",
            "approver",
            "shadow",
            "source",
        )
        fields += ("quorum", "label", "masks")
        listed = [{name: getattr(rule, name) for name in fields} for rule in rules]
        print_json({"digest": loaded.digest, "rules": listed})
    elif rule_id:
        say(f"// {candidate.place(rules[0].file)}:{rules[0].line}\n{rules[0].source}")
    else:
        rows = []
        for rule in rules:
            effect = effect_in_words(rule)
            scope = ", ".join(sorted(rule.scope or ["everything"]))
            rows.append((rule.id, effect + " (shadow)" * rule.shadow, scope, f"{rule.file}:{rule.line}"))
        print_table(("Rule", "Effect", "Applies to", "Where"), rows)
        say(f"digest {loaded.digest}")


@policy.command()
@candidate_options
def schema(candidate: Candidate) -> None:
    """Print the Cedar schema, with an action for each tool, for an editor's plug-in."""
    actions = actions_of(candidate.catalog)
    given = read_rule_set(read_files(candidate.policies or candidate.workspace.policies), actions)
    if errors := [error for error in given.errors if error.file == TALLIES]:
        raise InvalidPolicy(errors)
    click.echo(schema_text(actions, given.vocabulary(actions).tally_types), nl=False)


@policy.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@root_option
def catalog(workspace: Workspace, file: Path | None) -> None:
    """Export tools, labels and groups to FILE, or print them, for use with --catalog."""
    if not workspace.root.is_dir():
        workspace.require()
    found = Candidate(workspace, None, None).catalog
    groups = groups_of(with_placeholder(actions_of(found)))
    labels = [group.removeprefix("label:") for group in groups if group.startswith("label:")]
    exported: dict[str, object] = {
        "labels": labels,
        "groups": found.groups,
        "tasks": found.tasks,
        "tools": found.tools,
    }
    exported = exported | ({"group_sizes": found.group_sizes} if found.group_sizes else {})
    if file is None or file == Path("-"):
        print_json(exported)
    else:
        file.write_bytes(msgspec.json.format(msgspec.json.encode(exported), indent=2) + b"\n")
        note(f"wrote {counted(len(found.tools), 'tool')} to {file}")


@policy.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@candidate_options
@click.option("--check", "only_check", is_flag=True, help="Change nothing, and fail if a file would change.")
def fmt(candidate: Candidate, files: tuple[Path, ...], only_check: bool) -> None:
    """Lay out FILES, or all of the folder's rules, in Cedar's standard way."""
    paths = files or tuple(
        path for part in ("", OVERRIDES, GUARANTEES) for path in files_in(candidate.folder / part)
    )
    paths = tuple(path for path in paths if path.suffix.lower() != ".toml")  # As from `fmt policies/*.*`.
    # Every file is parsed before any is written.
    texts = {path: read_text(path, str(path)) for path in paths}
    changes = {path: new for path, text in texts.items() if (new := formatted(str(path), text)) != text}
    for path, text in changes.items():
        if not only_check:
            target = path.resolve()
            mode = target.stat().st_mode
            write_private(target, text.encode())
            target.chmod(mode)
        say(f"{'would format' if only_check else 'formatted'} {path}")
    if len(changes) < len(paths) or not paths:
        say(f"{counted(len(paths) - len(changes), 'file')} already formatted")
    sys.exit(1 if only_check and changes else 0)


@policy.command()
@click.argument("name")
@candidate_options
def override(candidate: Candidate, name: str) -> None:
    """Copy a shipped file into overrides/ for editing. NAME is the file, or a rule in it.

    A `.toml` name copies that file's tests.
    """
    shipped = {
        path.name: path for path in (*files_in(POLICIES), *files_in(POLICIES / testing.TESTS, ".toml"))
    }
    by_rule = {rule.id: shipped[Path(rule.file).name] for rule in parse_files(read_files(None))[0]}
    source = shipped.get(name) or shipped.get(f"{name}.cedar") or by_rule.get(name)
    if source is None:
        raise invalid(f"no shipped file or rule is named {quoted(name)}", nearest(name, (*shipped, *by_rule)))
    target = candidate.folder / OVERRIDES / source.name
    for folder in (candidate.folder, target.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    try:
        write_private(target, source.read_bytes(), replace=False)
    except FileExistsError:
        raise invalid(f"{quoted(target, 400)} already exists", "edit it, or remove it first") from None
    say(str(target))
    note("It replaces the shipped file, also after upgrades. Edit it, then run `broker policy check`.")


@policy.command()
@as_owner
@json_option
def reload(owner: Person, as_json: bool) -> None:
    """Make the running host use the workspace's rules, and print what that changed.

    A set that does not load, or breaks a guarantee, changes nothing.
    """
    from broker.review.proof.diff import Diff

    waiting = Timer(5, note, ["Still proving guarantees or counting a new tally, under the old rules."])
    waiting.start()
    try:
        operation = owner.act("reload_policy")
    finally:
        waiting.cancel()
    if problem := operation.error:
        if as_json:
            print_json(operation)
        raise BrokerError(problem.code, f"the rules in force are unchanged: {problem.message}", problem.hint)
    digest = operation.result["policy_digest"]
    if not as_json:
        say(f"reloaded: digest {digest}, receipt {operation.receipt.seq}")
    for line in operation.result.get("notes", ()):
        note(line)
    changed = None
    try:
        if digest != operation.result["previous_digest"]:
            changed = result_of(owner.act("diff_reload"))
    except BrokerError as error:  # The rules are in force all the same.
        note(f"cannot say what changed: {error.message}")
    if as_json:
        print_json(msgspec.to_builtins(operation) | {"diff": changed})
    elif changed:
        print_diff(msgspec.convert(changed, Diff))
