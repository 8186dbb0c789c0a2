"""Policy tests: TOML tables of an imagined call and the decision that it should get."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import tomlkit
from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field, StrictBool

from broker.arguments.contents import dialect_fault
from broker.config.models import StrictModel, validate
from broker.domain.errors import BrokerError, invalid, nearest, quoted
from broker.domain.facts import Decision, Verdict
from broker.domain.tools import Band, Catalog, ToolSpec
from broker.policy.engine import NO_PERMIT, Policy
from broker.policy.rules import (
    OVERRIDES,
    PATTERNS,
    SHIPPED,
    TALLIES,
    InvalidPolicy,
    SourceRule,
    files_in,
    parse_files,
    read_files,
    read_text,
)
from broker.policy.schema import actions_of
from broker.review.imagined import ImaginedCall
from broker.review.rehearsal import Rehearsal, rehearse
from broker.shipped import POLICIES

TESTS = "tests/"
_EXPECTATION = re.compile(rb"^\s*expect\s*=", re.MULTILINE)
ArgumentType = Literal["string", "integer", "number", "boolean", "strings"]


class ToolTable(StrictModel):
    """A tool that exists only in one test file."""

    band: Band = "standard"
    writes: StrictBool = False
    discloses: StrictBool = False
    labels: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()
    emails: tuple[str, ...] = ()
    sql: dict[str, str] = Field(default_factory=dict)
    commands: tuple[str, ...] = ()
    arguments: dict[str, ArgumentType] = Field(default_factory=dict)

    def spec(self, tool_id: str) -> ToolSpec:
        if fault := dialect_fault(self.sql):
            raise invalid(f"`sql` of {quoted(tool_id)} {fault[0]}", fault[1])
        texts = dict.fromkeys((*self.paths, *self.urls, *self.emails, *self.sql, *self.commands), "string")
        properties = {
            name: {"type": "array", "items": {"type": "string"}} if kind == "strings" else {"type": kind}
            for name, kind in (texts | self.arguments).items()
        }
        schema = {"type": "object", "properties": properties}
        return ToolSpec(
            id=tool_id, description="", input_schema=schema, **self.model_dump(exclude={"arguments"})
        )


class Suite(StrictModel):
    tools: dict[str, ToolTable] = Field(default_factory=dict)
    defaults: dict[str, Any] = Field(default_factory=dict)
    test: list[dict[str, Any]] = Field(min_length=1)


class Case(ImaginedCall):
    name: str
    expect: Decision
    rules: tuple[str, ...] | None = None
    shadow: tuple[str, ...] | None = None
    adds_labels: tuple[str, ...] | None = None
    masked: tuple[str, ...] | None = None
    fault: str | None = None
    """Words of the reason for which a tally denies the call."""


class Outcome(Struct, frozen=True, kw_only=True):
    file: str
    name: str
    status: Literal["passed", "failed", "invalid"]
    problem: str | None = None
    expected: Decision | None = None
    expected_rules: tuple[str, ...] = ()
    verdict: Verdict | None = None
    triggered: tuple[str, ...] = ()
    """The rules that applied: those of the verdict, and those that masked or added a label."""


class Report(Struct, frozen=True):
    outcomes: list[Outcome]
    untriggered: list[str]
    """The rules that applied in no test."""

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status != "passed"]


def run_tests(policy: Policy, catalog: Catalog, folder: Path | None) -> Report:
    """The shipped tests, or their overrides, on the guards; then the folder's own tests on the whole set."""
    own = None if folder is None or folder.resolve() == POLICIES.resolve() else folder
    suites = {path.name: (SHIPPED + TESTS + path.name, path) for path in files_in(POLICIES / TESTS, ".toml")}
    outcomes = []
    for path in files_in(own / OVERRIDES, ".toml") if own else []:
        if path.name in suites:
            suites[path.name] = OVERRIDES + path.name, path
        else:
            problem = f"this override replaces no shipped test file ({nearest(path.name, suites)})"
            outcomes.append(
                Outcome(file=OVERRIDES + path.name, name="the file", status="invalid", problem=problem)
            )
    guards = guards_of(policy)
    for name, path in suites.values():
        outcomes += run_file(guards, catalog, path, name)
    for path in files_in(own / TESTS, ".toml") if own else []:
        outcomes += run_file(policy, catalog, path, TESTS + path.name)
    outcomes += _misplaced(own) if own else []
    triggered = {name for outcome in outcomes for name in outcome.triggered}
    testable = [rule.id for rule in policy.rules if rule.effect == "forbid" or rule.label]
    return Report(outcomes, [name for name in testable if name not in triggered])


def _misplaced(folder: Path) -> Iterator[Outcome]:
    """Tests that are not run would leave a CI job green."""
    run = {*files_in(folder / TESTS, ".toml"), *files_in(folder / OVERRIDES, ".toml")}
    for path in sorted({*folder.glob("*"), *folder.glob("*/*"), *folder.glob(TESTS + "*/*")} - run):
        name = path.relative_to(folder).as_posix()
        is_toml = name.lower().endswith((".toml", ".toml.txt")) and "/." not in f"/{name}" and path.is_file()
        if is_toml and _EXPECTATION.search(path.read_bytes()):
            problem = "these tests are not run: tests are read from `tests/*.toml` alone"
            yield Outcome(file=name, name="the file", status="invalid", problem=problem)


def guards_of(policy: Policy) -> Policy:
    """The shipped rules as they now stand, alone: other rules could hide a guard's absence by chance."""
    replaced = {rule.id for rule in replaced_guards(policy)}
    files = {name: text for name, text in policy.files.items() if name.startswith((SHIPPED, OVERRIDES))}
    guards = [rule for rule in policy.rules if rule.file in files or rule.id in replaced]
    files["moved"] = "\n".join(rule.source for rule in guards if rule.file not in files)
    # Any other tally could deny a shipped test's call for lacking its key.
    if read := {name for rule in guards for name in rule.tallies}:
        tables = read_table(policy.files[TALLIES])
        files[TALLIES] = tomlkit.dumps({name: tables[name] for name in read})
    files[PATTERNS] = policy.files.get(PATTERNS, "")
    return Policy(files, policy.actions)


def replaced_guards(policy: Policy) -> list[SourceRule]:
    """The rules, as shipped, of each file that is overridden."""
    return [rule for rule in parse_files(read_files(None))[0] if rule.file not in policy.files]


def read_table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(f"not valid TOML: {error}") from None


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], dict) and isinstance(base.get(key), dict)}
    return base | over | {key: merged(base[key], over[key]) for key in both}


def run_file(policy: Policy, catalog: Catalog, path: Path, name: str) -> Iterator[Outcome]:
    try:
        suite = validate(Suite, read_table(read_text(path, name)))
        imagined = tuple(table.spec(tool_id) for tool_id, table in suite.tools.items())
    except BrokerError as error:
        problem = error.findings[0].message if isinstance(error, InvalidPolicy) else str(error)
        yield Outcome(file=name, name="the file", status="invalid", problem=problem)
        return
    if imagined:
        catalog = replace(catalog, tools=catalog.tools + imagined)
        policy = Policy(policy.files, policy.actions | actions_of(Catalog(tools=imagined)))
    for number, table in enumerate(suite.test, 1):
        title = str(table.get("name", f"test {number}"))
        try:
            case = validate(Case, merged(suite.defaults, table) | {"name": title})
            rehearsal = rehearse(policy, catalog, case, defaults=suite.defaults)
        except BrokerError as error:
            yield Outcome(file=name, name=title, status="invalid", problem=str(error))
            continue
        difference = _difference(case, rehearsal, policy)
        verdict, by_others = rehearsal.verdict, (*rehearsal.masked_by, *rehearsal.labelled_by)
        yield Outcome(
            file=name,
            name=title,
            status="failed" if difference else "passed",
            problem=difference,
            expected=case.expect,
            expected_rules=case.rules or (),
            verdict=verdict,
            triggered=(*verdict.rule_ids, *verdict.shadow, *by_others),
        )


def _difference(case: Case, rehearsal: Rehearsal, policy: Policy) -> str | None:
    verdict, faults = rehearsal.verdict, rehearsal.tally_faults
    # A denial by an error or a fault proves nothing of the rule that the test is about.
    if not case.lenient and (failures := [error for error in verdict.errors if error not in faults]):
        return f"a rule failed: {failures[0]}"
    if case.fault is not None and not any(case.fault in fault for fault in faults):
        return f"expected a fault with {quoted(case.fault)}, got {faults[0] if faults else 'none'}"
    if faults and case.fault is None and (case.expect != "deny" or case.rules):
        return f"expected {_decision(case.expect, case.rules or ())}, got deny: {faults[0]}"
    got = _decision(verdict.decision, verdict.rule_ids)
    if verdict.decision != case.expect or (
        case.rules is not None and set(case.rules) != set(verdict.rule_ids)
    ):
        known = [NO_PERMIT.id, *(rule.id for rule in policy.rules)]
        notes = [
            f"; there is no rule {quoted(name)} ({nearest(name, known)})"
            for name in case.rules or ()
            if name not in known
        ]
        return f"expected {_decision(case.expect, case.rules or ())}, got {got}{''.join(notes[:1])}"
    for what, expected, found in (
        ("the shadow rules", case.shadow, verdict.shadow),
        ("rules to add the labels", case.adds_labels, sorted(set(rehearsal.labelled_by.values()))),
        ("the masking of", case.masked, rehearsal.masked),
    ):
        if expected is not None and set(expected) != set(found):
            return f"expected {what} {list(expected)}, got {list(found)}"
    return None


def _decision(decision: str, rules: Sequence[str]) -> str:
    return f"{decision} by {', '.join(map(quoted, rules))}" if rules else decision


def junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites", _totals(report.outcomes), name="broker policy test")
    for file in dict.fromkeys(outcome.file for outcome in report.outcomes):
        outcomes = [outcome for outcome in report.outcomes if outcome.file == file]
        suite = ElementTree.SubElement(root, "testsuite", _totals(outcomes), name=_xml_text(file))
        for outcome in outcomes:
            case = ElementTree.SubElement(
                suite, "testcase", classname=_xml_text(file), name=_xml_text(outcome.name)
            )
            if outcome.problem:
                tag = "failure" if outcome.status == "failed" else "error"
                ElementTree.SubElement(case, tag, message=_xml_text(outcome.problem))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _totals(outcomes: list[Outcome]) -> dict[str, str]:
    statuses = [outcome.status for outcome in outcomes]
    counts = {
        "tests": len(statuses),
        "failures": statuses.count("failed"),
        "errors": statuses.count("invalid"),
    }
    return {name: str(count) for name, count in counts.items()}


def _xml_text(text: str) -> str:
    """XML cannot hold control characters at all."""
    return quoted(text, 2000)[1:-1]
