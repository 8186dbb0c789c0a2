import os
import shutil
import sys
from dataclasses import replace

import pytest

from tests import postgres
from tests.harness import eventually
from tests.promise.power import Recording

pytestmark = [
    pytest.mark.skipif(
        not (sys.platform == "linux" and shutil.which("cc")) and os.environ.get("CI") != "true",
        reason="needs Linux and a C compiler",
    ),
    pytest.mark.skipif(postgres.EVERYWHERE, reason="PostgreSQL's disk is not watched"),
]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    recording = Recording(tmp_path_factory.mktemp("machine"))
    with recording.running(seed=1) as trial:
        trial.send(trial.request(*trial.new_tree()[0], "world.send"))
        seen = len(recording.cuts)
        eventually(lambda: any(cut.before.endswith(".duckdb") for cut in recording.cuts[seen:]))
        trial.kill_under_load(after=(40, 40))
    return recording


def broken(report):
    return {promise: cases for promise, cases in report.broken.items() if cases}


def last(recording, name):
    return [cut for cut in recording.cuts if cut.before.endswith(name)][-1]


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        ("nothing", "nothing"),
        ("state.sqlite-wal", "all but the state"),
        ("audit.duckdb", "the state"),
    ],
)
def test_a_power_cut_under_load_breaks_no_promise(recording, before, kept):
    report = recording.judge(last(recording, before), kept)
    assert broken(report) == {}
    assert report.seen["requests"]


def test_a_torn_checkpoint_of_the_archive_is_undone(recording):
    """A checkpoint's first sync follows its writes to blocks that are in use."""
    first = next(cut for cut in recording.cuts if cut.before == "workspace/audit.duckdb")
    assert broken(recording.judge(first, "some pages")) == {}


def test_a_disk_that_forgets_its_last_commits_is_caught(recording):
    late = recording.cuts[-1]
    early = next(cut for cut in recording.cuts if cut.trial and len(cut.effects.split()) > 1)
    report = recording.judge(replace(late, image=early.image), "nothing")
    assert {"acknowledged receipts lost", "effects that happened twice"} <= broken(report).keys()
