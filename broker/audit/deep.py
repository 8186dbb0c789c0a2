"""Steps 9 to 12 of verification: every decision is made again, and all that it rests on is added up again."""

import signal
from collections import deque
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import lru_cache
from multiprocessing import get_context

import msgspec
from duckdb import DuckDBPyConnection as Connection

from broker.audit.budgets import Budgets
from broker.audit.decisions import decide_again, is_masked_call
from broker.audit.findings import Findings, OnProgress, Step
from broker.audit.quorums import Quorums
from broker.audit.reading import policy_document, receipt_bodies, record_size
from broker.audit.tallies import Tallies
from broker.domain.receipts import RECEIPT_VERSION, Receipt
from broker.review.counters import Roster
from broker.review.replay import usable_cores

WORKERS_FROM_RECEIPTS = 10_000
"""Below this, starting processes takes longer than it saves."""
_MAX_WORKERS = 4
_JOB_RECEIPTS = 1000

_decode = msgspec.json.Decoder(Receipt).decode


def check_deeply(connection: Connection, findings: Findings, progress: OnProgress) -> tuple[int, int, int]:
    """For a record that has passed the other steps.

    Counts the decisions made again, the masked ones, and those with a tally that rests on erased receipts.
    """
    size = record_size(connection)
    workers = min(usable_cores(), _MAX_WORKERS) if size >= WORKERS_FROM_RECEIPTS else 1
    document = lru_cache(16)(lambda digest: policy_document(connection, digest))
    budgets, roster = Budgets(findings), Roster()
    tallies, quorums = Tallies(connection, document, roster, findings), Quorums(document, roster, findings)
    jobs: deque[Future[list[tuple[int, str]]]] = deque()
    done = decisions = masked = 0

    def add_up(receipt: Receipt) -> None:
        if receipt.kind == "system" and receipt.policy_digest and not (receipt.facts or receipt.release):
            tallies.adopt(receipt.policy_digest, receipt.seq)
            quorums.adopt(receipt.policy_digest)
        budgets.add(receipt)
        tallies.add(receipt)
        quorums.add(receipt)
        roster.follow(receipt)

    def collect(leaving: int) -> None:
        while len(jobs) > leaving:
            for seq, message in jobs.popleft().result():
                findings.add(Step.DECISIONS, f"receipt {seq} {message}", seq)

    with _executor(workers) as executor:
        for batch in receipt_bodies(connection):
            for start in range(0, len(batch), _JOB_RECEIPTS):
                by_policy: dict[str, list[str]] = {}
                for body in batch[start : start + _JOB_RECEIPTS]:
                    if receipt := _read(done, body, findings):
                        add_up(receipt)
                        if receipt.facts and receipt.policy_digest:
                            by_policy.setdefault(receipt.policy_digest, []).append(body)
                            masked += is_masked_call(receipt)
                        elif not receipt.erased and (receipt.facts or receipt.decision or receipt.release):
                            message = f"receipt {done} lacks the facts or the policy set of its decision"
                            findings.add(Step.DECISIONS, message, done)
                    done += 1
                for digest, bodies in by_policy.items():
                    jobs.append(executor.submit(decide_again, document(digest), bodies))
                    decisions += len(bodies)
                    collect(leaving=2 * workers)
                progress("Deciding again", done, size)
        collect(leaving=0)
    return decisions - masked, masked, tallies.unchecked


def _read(seq: int, body: str, findings: Findings) -> Receipt | None:
    try:
        receipt = _decode(body)
    except msgspec.DecodeError as error:
        findings.add(Step.DECISIONS, f"receipt {seq} cannot be read: {error}", seq)
        return None
    if receipt.version > RECEIPT_VERSION:
        findings.add(Step.DECISIONS, f"receipt {seq} has version {receipt.version}: upgrade broker", seq)
        return None
    return receipt


def _executor(workers: int) -> Executor:
    if workers == 1:
        return ThreadPoolExecutor(1)
    # Ctrl-C reaches the workers too, and is for the parent to handle.
    ignore_interrupts = (signal.SIGINT, signal.SIG_IGN)
    return ProcessPoolExecutor(workers, get_context("spawn"), signal.signal, ignore_interrupts)
