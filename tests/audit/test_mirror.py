"""The mirror and the feed, against the host's real `Feed` with no transport, so that it can lie."""

import asyncio
import json
import os
import shutil
from contextlib import closing
from pathlib import Path
from typing import get_args

import jsonschema
import msgspec
import pytest

from broker.audit import appending, database, erasures, feed, following, ocsf
from broker.audit.checkpoints import SigningKey, read_checkpoints
from broker.audit.database import KeptEngine
from broker.audit.mirror import mirror
from broker.audit.verify import VerificationFailed, verify
from broker.domain.errors import BrokerError, Refusal
from broker.domain.receipts import AttachmentKind
from broker.feed import AttachmentsPage, AttachmentsRequest, RecordPage, RecordRequest
from broker.state.outbox import read_outbox
from broker.workspace import Workspace
from tests.audit.scribe import Scribe, alter, query, tell_story
from tests.audit.test_erasures import erase

SECRET = "Zq7Xw@customer.example"
EVERYTHING = [f"FROM {table} ORDER BY ALL" for table in ("receipts", "policy_sets", "simulation_runs")]


class Served:
    """What a `Person` gets from a host whose archiver is behind. `lie` changes each reply's JSON."""

    backlog = 0

    def __init__(self, workspace, lie=lambda reply: reply):
        with read_outbox(workspace.state) as outbox:
            self.committed = outbox.size
        self._feed, self._lie, self.replies = feed.Feed(workspace, self, self), lie, []
        self.engine = KeptEngine()

    async def in_thread(self, function):
        return function()

    def _reply(self, answer, kind):
        self.replies.append(self._lie(msgspec.json.encode(asyncio.run(answer))))
        return msgspec.json.decode(self.replies[-1], type=kind)

    def record(self, after, **fields):
        return self._reply(self._feed.page(RecordRequest(after=after, **fields)), RecordPage)

    def attachments(self, kind, seq, piece, before):
        request = AttachmentsRequest(kind=kind, seq=seq, piece=piece, before=before)
        return self._reply(self._feed.attachments(request), AttachmentsPage)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """One record at three moments, `early`, `later` and `erased`, and a `fork` of it under the same key."""
    folder = tmp_path_factory.mktemp("hosts")

    def kept(name):
        return Workspace(shutil.copytree(scribe.workspace.root, folder / name))

    with closing(Scribe(folder / "erased")) as scribe:
        (folder / "fork").mkdir()
        shutil.copy(scribe.workspace.signing_key, folder / "fork")
        grant, _ = tell_story(scribe)
        scribe.early, scribe.copy = kept("early"), folder / "copy.duckdb"
        scribe.read(grant, arguments={"text": f"{SECRET} \x9b\u202e"})  # 26, 27
        scribe.simulate(grant, runs=12)  # 28, 29
        scribe.archive()
        scribe.later = kept("later")
        erase(scribe, ((26, 28),))
        scribe.archive()
        scribe.erased = scribe.workspace
    with closing(Scribe(folder / "fork")) as fork:
        for number in range(40):
            fork.enroll(f"other {number}")
        fork.archive()
        scribe.fork = fork.workspace
    mirror(scribe.copy, Served(scribe.early))
    return scribe


@pytest.fixture
def file(hosts, tmp_path):
    """A mirror of `early`."""
    return Path(shutil.copy(hosts.copy, tmp_path / "the auditor's.duckdb"))


def size_of(file):
    return verify(file=file).size


def test_a_later_run_fetches_only_what_is_new_in_small_pages_and_gives_the_same_rows(
    hosts, file, monkeypatch
):
    monkeypatch.setattr(feed, "PAGE_BYTES", 3000)
    host = Served(hosts.later)
    assert mirror(file, host).added == 4
    assert sum(b"run_index" in reply for reply in host.replies) > 2
    assert max(map(len, host.replies)) < 6000
    assert not any(b'"seq":25,' in reply for reply in host.replies)
    assert [query(file, rows) for rows in EVERYTHING] == [query(hosts.later, rows) for rows in EVERYTHING]
    assert (mirror(file, host).added, size_of(file)) == (0, 30)
    (early, first_seen), (later, then_seen) = query(file, "SELECT size, seen_at FROM checkpoints ORDER BY 1")
    assert (early, later, first_seen < then_seen) == (26, 30, True)


def test_every_kind_of_attachment_can_be_mirrored():
    assert set(appending.ATTACHED) == set(get_args(AttachmentKind))


def test_an_erasure_leaves_the_file_even_if_a_run_ends_before_applying_it(hosts, file, monkeypatch):
    mirror(file, Served(hosts.later))
    assert SECRET in str(query(file, "SELECT body FROM receipts"))
    with monkeypatch.context() as cut_short:
        cut_short.setattr(erasures, "apply", lambda *_, **__: None)
        mirror(file, Served(hosts.erased))
    assert size_of(file) == 31
    # Bodies are compressed, so only a new file shows that no free block keeps them.
    with file.open("rb") as before:
        mirror(file, Served(hosts.erased))
        assert not os.path.samestat(os.fstat(before.fileno()), file.stat())
    assert not any(SECRET.encode() in path.read_bytes() for path in file.parent.iterdir())
    assert query(file, EVERYTHING[0]) == query(hosts.erased, EVERYTHING[0])
    assert query(file, "SELECT count(seen_at) FROM checkpoints") == [(3,)]


def test_receipts_may_arrive_erased_and_what_a_killed_run_left_of_them_goes(hosts, file):
    with file.open("ab") as left:
        left.write(SECRET.encode() * 100_000)
        left.flush()
        mirror(file, Served(hosts.erased))
        assert not os.path.samestat(os.fstat(left.fileno()), file.stat())
    assert verify(file=file).erased == 2


@pytest.mark.parametrize(("other", "why", "size"), [("fork", "rewritten", 41), ("early", "cut short", 26)])
def test_another_history_stops_the_mirror_and_both_checkpoints_are_kept(hosts, file, other, why, size):
    key = mirror(file, Served(hosts.later)).key
    with pytest.raises(BrokerError, match=why) as stopped:
        mirror(file, Served(getattr(hosts, other)))
    (evidence,) = file.parent.glob("*.conflict-*")
    assert evidence.name in stopped.value.hint
    assert [checkpoint.size for checkpoint in read_checkpoints(evidence, key)] == [30, size]
    assert size_of(file) == 30
    with pytest.raises(VerificationFailed):
        verify(getattr(hosts, other), against=[evidence])


def test_the_key_is_that_of_the_first_run_or_the_one_given(hosts, file, story):
    with pytest.raises(BrokerError, match="its key has the fingerprint"):
        mirror(file, Served(story.workspace))
    with pytest.raises(BrokerError, match="its key has the fingerprint"):
        mirror(file.with_name("new"), Served(hosts.early), SigningKey.generate().verifier)
    assert not file.with_name("new").exists()


@pytest.mark.parametrize(
    ("true", "false", "why"),
    [
        (b'"tool":"simulation.start"', b'"tool":"simulation.other"', "not what it signed"),
        (b'],"size"', b',{"seq":3,"kind":"call"}],"size"', "not what it signed"),
        (b'],"size"', b',{"kind":"call"}],"size"', "not what it signed"),
        (b'"transmitted_bytes":300', b'"transmitted_bytes":301', "step 13"),
        (b"\\n31\\n", b"\\n32\\n", "no valid signature"),
        (b'{"seq":29,"text"', b'{"seq":12,"text"', "out of turn"),
        (b'"format_version":', b'"format_version":99', "this broker knows format"),
    ],
)
def test_nothing_is_kept_that_the_checkpoint_does_not_cover(hosts, file, true, false, why):
    with pytest.raises(BrokerError, match=why):
        mirror(file, Served(hosts.erased, lambda reply: reply.replace(true, false)))
    assert query(file, "SELECT count(*) FROM receipts") == [(26,)]


def test_a_receipt_that_was_blanked_in_silence_or_a_changed_rule_is_refused(hosts, copy, tmp_path):
    with pytest.raises(BrokerError, match="step 7"):
        mirror(tmp_path / "new", Served(copy, lambda reply: reply.replace(b"forbid", b"permit")))
    blank = """body = NULL, remnant = '{"erased":"' || leaf_hash || '","seq":5}'"""
    alter(copy.archive, f"UPDATE receipts SET {blank} WHERE seq = 5")
    with pytest.raises(BrokerError, match="receipt 5 is blank"):
        mirror(tmp_path / "new", Served(copy))


def test_a_run_that_needs_more_memory_than_usual_takes_it(hosts, file, monkeypatch):
    limits = []
    monkeypatch.setattr(
        database, "limit_memory", lambda copy, _: limits.append(copy.execute("SET memory_limit = '1MB'"))
    )
    assert (mirror(file, Served(hosts.later)).added, len(limits)) == (4, 1)


def test_changed_runs_are_left_out_and_named(hosts, file):
    copied = mirror(file, Served(hosts.later, lambda reply: reply.replace(b"missed", b"passed")))
    assert (copied.size, copied.without_runs) == (30, [29])


def test_a_file_that_is_no_copy_is_left_alone(hosts, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path, why in [(notes, "damaged"), (hosts.early.archive, "own archive"), (notes / "a", "no folder")]:
        with pytest.raises(BrokerError, match=why):
            mirror(path, Served(hosts.later))
    assert notes.read_text() == "mine"


def test_a_gap_in_the_hosts_archive_is_never_passed_over(copy):
    alter(copy.archive, "DELETE FROM receipts WHERE seq = 4")
    with pytest.raises(Refusal, match="lacks receipts"):
        Served(copy).record(-1)


def test_a_follower_stops_if_the_host_comes_back_with_another_history(hosts, monkeypatch):
    class Restarting:
        def __init__(self, *moments):
            self.moments = list(moments)

        def record(self, after, wait_seconds):
            if (workspace := self.moments.pop(0)) is None:
                raise Refusal("unavailable", "no host is running")
            return Served(workspace).record(after)

    monkeypatch.setattr(following, "_RETRY_S", 0)
    for other, why in [(hosts.fork, "no longer the one"), (hosts.early, "has 26 receipts")]:
        host, outages, seen = Restarting(hosts.early, None, None, hosts.later, None, other), [], []
        pages = following.follow(host, -1, forever=True, on_outage=outages.append)
        with pytest.raises(BrokerError, match=why):
            seen.extend(line.decode() for _, lines in pages for line in lines)
        assert (seen, len(outages)) == (hosts.bodies[:30], 2)


def test_every_kind_of_receipt_is_a_valid_ocsf_event(hosts):
    schema = jsonschema.Draft202012Validator(
        json.loads(Path(__file__).with_name("ocsf-api-activity.json").read_text())
    )
    events = [ocsf.event(bytes(line), "broker/1") for line in Served(hosts.erased).record(-1).receipts]
    for event in events:
        schema.validate(event)
    assert not schema.is_valid(events[0] | {"actor": {}})
    assert [event["metadata"]["uid"] for event in events] == [
        leaf for (leaf,) in query(hosts.erased, "SELECT leaf_hash FROM receipts ORDER BY seq")
    ]
    told = {seq: events[seq].get("disposition") for seq in (5, 10, 13, 14, 19, 21)}
    assert told == {5: "Allowed", 10: "Blocked", 13: "Delayed", 14: "Approved", 19: "Rejected", 21: "Blocked"}
    assert (events[5]["actor"]["app_name"], events[14]["actor"]["user"]) == ("planner", {"name": "alice"})
    assert events[26]["metadata"]["labels"] == ["erased"]
    assert SECRET not in json.dumps(events)
