"""What verification finds, and how it tells of its progress."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import inf

from broker.domain.errors import BrokerError

MAX_FINDINGS_PER_STEP = 20

OnProgress = Callable[[str, int, int], None]
"""Called with what is being done, how much is done, and of how much."""


def silently(_what: str, _done: int, _total: int) -> None:
    """The `OnProgress` of callers that show none."""


class Step(IntEnum):
    """The steps of docs/record.md, by the same numbers."""

    LAYOUT = 1
    SEQUENCE = 2
    LEAVES = 3
    CHECKPOINTS = 4
    KEPT_CHECKPOINTS = 5
    COLUMNS = 6
    POLICY_SETS = 7
    SIMULATION_RUNS = 8
    DECISIONS = 9
    BUDGETS = 10
    TALLIES = 11
    QUORUMS = 12
    ERASURES = 13


@dataclass(frozen=True)
class Finding:
    step: Step
    message: str
    seqs: range | None = None
    """The receipts among which the fault lies."""

    def __str__(self) -> str:
        return f"step {self.step:d} ({self.step.name.lower().replace('_', ' ')}): {self.message}"


class Findings:
    """The first findings of each step. A record that is wrong throughout takes no more memory than that."""

    def __init__(self) -> None:
        self.kept: list[Finding] = []
        self._counts: Counter[Step] = Counter()

    def add(self, step: Step, message: str, seqs: range | int | None = None) -> None:
        self._counts[step] += 1
        if self._counts[step] <= MAX_FINDINGS_PER_STEP:
            self.kept.append(Finding(step, message, range(seqs, seqs + 1) if isinstance(seqs, int) else seqs))
        elif self._counts[step] == MAX_FINDINGS_PER_STEP + 1:
            self.kept.append(Finding(step, "and more, which are not listed"))

    def raise_if_any(self) -> None:
        if self.kept:
            raise VerificationFailed(
                sorted(self.kept, key=lambda f: (f.step, f.seqs.start if f.seqs else inf))
            )


class VerificationFailed(BrokerError):
    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(
            "verification_failed",
            f"the record does not verify: {findings[0]}",
            "keep these files as they are, and compare them with an earlier snapshot or backup",
        )
        self.findings = findings


def receipts_named(seqs: range) -> str:
    return (
        f"receipt {seqs.start}"
        if seqs.stop - seqs.start == 1
        else f"receipts {seqs.start} to {seqs.stop - 1}"
    )
