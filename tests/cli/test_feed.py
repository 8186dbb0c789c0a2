"""`broker audit mirror` and `follow` against a real host, as an auditor with no workspace runs them."""

import json
import os
import pty
import signal
from pathlib import Path

import pytest

from broker.client import Refusal
from tests import harness
from tests.harness import HostProcess, eventually, run_cli

HOSTILE = "\x1b[2J\x9b\u202e\u2028é"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("feed")) as host:
        host.caller = host.agent()
        host.caller.call("experiments.save", harness.GOAL | {"name": HOSTILE})
        yield host


def audit(host, *arguments):
    place = ["--url", host.url, "--ca", host.workspace.certificate]
    credential = ["--credential", host.workspace.owner_credential]
    return run_cli("audit", *arguments, *place, *credential, root=host.folder / "nowhere", cwd=host.folder)


def started(host, *arguments, stdout):
    with Path(os.devnull).open("r+b") as nothing:
        command = ["audit", *arguments, "--root", host.root]
        return harness.start_broker(
            command, stdin=nothing, stdout=stdout, stderr=nothing, env=dict(os.environ)
        )


def size(host):
    return host.owner.record(2**62).size


def test_a_mirror_has_the_latest_receipt_and_is_whole_after_a_kill(host):
    copy = host.folder / "copy.duckdb"
    with Path(os.devnull).open("wb") as nothing:
        process = started(host, "mirror", copy, stdout=nothing)
    eventually(copy.exists)
    process.kill()
    process.wait(10)
    host.caller.call("tasks.discover")
    done = audit(host, "mirror", copy, "--json")
    assert (done.returncode, json.loads(done.stdout)["size"]) == (0, size(host)), done.stderr
    checked = run_cli("audit", "verify", "--file", copy, "--key", host.workspace.verifier_key)
    assert f"verified {size(host)} receipts" in checked.stdout
    assert not (host.folder / "nowhere").exists()


def test_each_receipt_is_printed_once_across_restarts_of_both_sides(host):
    printed = host.folder / "feed.jsonl"

    def lines():
        return printed.read_text("utf-8").split("\n")[:-1]

    with printed.open("ab") as output:
        follower = started(host, "follow", stdout=output)
    try:
        eventually(lambda: len(lines()) == size(host))
        host.enroll("before the kill")
        host.kill()
        host.start().enroll("after it")
        eventually(lambda: len(lines()) == size(host))
    finally:
        follower.kill()
    host.enroll("while nobody follows")
    rest = audit(host, "follow", "--after", str(len(lines()) - 1), "--no-follow").stdout.split("\n")[:-1]
    assert rest
    assert lines() + rest == [row["body"] for row in host.sql("SELECT body FROM receipts ORDER BY seq")]

    # The summaries of the owner's route, most of which this host does not remember.
    seqs, position = [], 0
    while (page := host.owner.receipts(position)).receipts:
        seqs, position = seqs + [line.seq for line in page.receipts], page.position
    assert seqs == list(range(1, size(host)))
    latest = host.owner.receipts(-1)
    assert latest.skipped == latest.receipts[0].seq > 0


@pytest.mark.parametrize("style", ["json", "ocsf"])
def test_an_agents_text_stays_text_on_a_terminal(host, style):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as output:  # noqa: PTH123
        follower, text = started(host, "follow", "--format", style, stdout=output), b""
        while "é".encode() not in text or not text.endswith(b"\n"):
            text += shown.read(65536)
        follower.send_signal(signal.SIGKILL)
    lines = text.decode().split("\r\n")[:-1]
    assert all(line.isprintable() and json.loads(line) for line in lines)
    assert "\\u202e" in "".join(lines)


def test_a_wrong_place_or_credential_is_refused(host):
    beyond = audit(host, "follow", "--after", "9999", "--no-follow")
    assert (beyond.returncode, "no receipt 9999" in beyond.stderr) == (1, True)
    with pytest.raises(Refusal) as refused:
        host.caller.connection.post("/v1/owner/record", {}, dict)
    assert refused.value.code == "unauthenticated"
    with pytest.raises(Refusal, match="no kind `secrets`"):
        host.owner.attachments("secrets", 0, before=5)
