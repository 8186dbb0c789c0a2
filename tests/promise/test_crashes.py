import os
import signal
from functools import partial
from uuid import uuid4

from broker.audit import mover as archiving
from broker.audit.archive import Archiver
from broker.state.journal import Journal
from tests.promise.crashing import crash_trial
from tests.promise.hosts import archived


def test_a_host_killed_at_random_moments_keeps_every_promise(tmp_path):
    report = crash_trial(tmp_path, kills=7, seed=1)
    assert {promise: cases for promise, cases in report.broken.items() if cases} == {}
    for hardship in (
        "replies lost",
        "requests that ended denied",
        "calls denied by a tally",
        "outside effects",
        "kills during start-up",
    ):
        assert report.seen[hardship], hardship


def die_after(owner, name, calls):
    """In the host: SIGKILL when `owner.name` has returned that many times."""
    original, returned = getattr(owner, name), []

    def doomed(*arguments):
        returned.append(original(*arguments))
        if len(returned) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return returned[-1]

    archiving._CLEARED_PER_COMMIT = 2
    setattr(owner, name, doomed)


# The steps inside a move are killed in tests/audit/test_archive.py.
AFTER_A_MOVE = [
    (Archiver, "move", 1),
    (Journal, "clear_before", 1),  # Cleared, and not committed.
    (Journal, "clear_before", 2),  # Part of the outbox is cleared for good.
]


def test_a_kill_around_clearing_the_outbox_loses_and_repeats_nothing(host):
    agent, replies = host.agent(), {}
    for step in AFTER_A_MOVE:
        host.stop()
        host.archive_every_s = 3600
        host.start()
        replies |= {key: agent.call("tasks.discover", request_id=key) for key in (uuid4(), uuid4())}
        host.kill()
        host.archive_every_s = 0
        host.launch(prepare=partial(die_after, *step))
        assert host.process.wait(30) == -signal.SIGKILL
    host.start()
    assert {agent.call("tasks.discover", request_id=key).receipt for key in replies} == {
        reply.receipt for reply in replies.values()
    }
    assert host.stop() == 0
    receipts = archived(host.root)
    assert [receipt["seq"] for receipt in receipts] == list(range(len(receipts)))
    assert all(receipts[reply.receipt.seq]["hash"] == reply.receipt.hash for reply in replies.values())
    host.verify()
