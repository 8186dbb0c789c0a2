"""Checks, tests, proves, diffs and replays proposed rules. It is a process of its own, so no call waits.

It reads a job on standard input and writes an assessment.
"""

import difflib
import os
import signal
import sys
import time
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from msgspec import json, to_builtins

from broker.admin.assessment_job import LONGEST_S, Job
from broker.audit import reading
from broker.domain.errors import BrokerError, quoted
from broker.domain.proposals import Assessment
from broker.policy.engine import Policy, load_policy
from broker.review import folders, replay
from broker.review.check import check
from broker.review.proof.diff import diff
from broker.review.proof.files import GUARANTEES
from broker.review.proof.guarantees import prove
from broker.review.testing import run_tests
from broker.workspace import Workspace

_STEP_S = 60
_MOST_LINES = 50


def assess(job: Job, folder: Path) -> Assessment:
    found = Assessment(patch="".join(_patch(job.before, job.after)))
    for name in folders.changed(job.before, job.after):
        if name.startswith(GUARANTEES) and name in job.before:
            found.warnings.append(f"it {'changes' if name in job.after else 'removes'} {quoted(name)}")

    review = check(folder, job.catalog)
    for each in review.findings:
        line = f"{each.place}: {each.message}" + (f" ({each.hint})" if each.hint else "")
        (found.faults if each.severity in ("error", "fault") else found.warnings).append(line)
    found.steps["check"] = f"rules: {review.rules}, errors: {len(found.faults)}"
    if not any(each.severity == "error" for each in review.findings):
        policy = load_policy(folder, job.catalog)
        _test_and_prove(found, job, policy, folder)
        _diff(found, job, policy)
        try:
            _replay(found, job, policy)
        except BrokerError as error:
            found.steps["replay"] = "not done"
            found.warnings.append(f"the record could not be replayed: {error.message}")
    for lines in (found.faults, found.warnings, found.replayed):
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more"] if lines[_MOST_LINES:] else []
    return found


def _patch(before: dict[str, str], after: dict[str, str]) -> Iterator[str]:
    for name in folders.changed(before, after):
        yield f"=== {name} ({'added' if name not in before else 'changed' if name in after else 'removed'})\n"
        old, new = (files[name].split("\n") if name in files else [] for files in (before, after))
        yield from (f"{line}\n" for line in list(difflib.unified_diff(old, new, lineterm=""))[2:])


def _test_and_prove(found: Assessment, job: Job, policy: Policy, folder: Path) -> None:
    report = run_tests(policy, job.catalog, folder)
    found.faults += [f"{each.file}: {each.name}: {each.problem}" for each in report.failures]
    found.steps["test"] = (
        f"{len(report.outcomes) - len(report.failures)} passed, {len(report.failures)} failed"
    )
    proof = prove(policy, folders.guarantees_in(job.after), job.catalog, within_s=_STEP_S)
    for each in proof.failures:
        why = f"the rules allow {json.encode(each.example).decode()}" if each.example else each.reason
        found.faults.append(
            f"{each.file}:{each.line}: the guarantee {quoted(each.id)} is {each.status}: {why}"
        )
    total = len(proof.guarantees)
    found.steps["prove"] = (
        f"{total - len(proof.failures)} of {total} guarantees proved" if total else "no guarantees"
    )


def _diff(found: Assessment, job: Job, policy: Policy) -> None:
    changes = diff(Policy.from_document(job.document), policy, job.catalog, within_s=_STEP_S)
    found.diff = to_builtins(changes)
    changed, unproved = ({each.tool for each in part} for part in (changes.changes, changes.unproved))
    found.steps["diff"] = f"tools changed: {len(changed)}, unchanged: {len(changes.unchanged)}"
    if unproved:
        found.warnings.append(f"the diff is unproved for {', '.join(sorted(unproved))}")


def _replay(found: Assessment, job: Job, policy: Policy) -> None:
    read: list[int] = []
    with reading.read_record(Workspace(Path(job.root)), None, memory_mb=replay.RECORD_MEMORY_MB) as record:
        size, deadline = reading.record_size(record.connection), time.monotonic() + _STEP_S
        report = replay.replay(
            policy,
            takewhile(lambda _: time.monotonic() < deadline, reading.receipt_bodies(record.connection)),
            paths={tool.id: tool.paths for tool in job.catalog.tools},
            documents=reading.policy_documents(record.connection),
            workers=1,
            progress=read.append,
        )
    changes = ", ".join(f"{count:,} newly {change}" for change, count in report.changed.items())
    found.steps["replay"] = f"decisions: {report.calls + report.releases:,}; {changes}"
    for group in report.groups:
        receipts = ", ".join(str(example.seq) for example in group.examples)
        cause = "no longer stopped by" if group.change == "allowed" else "by"
        what = f"{group.count:,} newly {group.change}, {cause} {group.rule}"
        found.replayed.append(f"{group.tool} ({group.action}): {what}; see receipts {receipts}")
    if unjudged := sum(report.unjudged.values()):
        found.warnings.append(f"recorded decisions that cannot be judged: {unjudged:,}")
    if sum(read) < size:
        found.warnings.append(
            f"in {_STEP_S} s, only the first {sum(read):,} of {size:,} receipts were replayed"
        )


if __name__ == "__main__":
    os.nice(10)
    signal.alarm(LONGEST_S)  # It ends by itself even if the host was killed.
    given = json.decode(sys.stdin.buffer.read(), type=Job)
    with folders.scratch_folder(given.after) as scratch:
        sys.stdout.buffer.write(json.encode(assess(given, scratch)))
