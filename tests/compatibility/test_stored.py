"""What a release stored opens whole."""

import os
import tarfile
from hashlib import sha256

import duckdb
import pytest
from click.testing import CliRunner
from msgspec import to_builtins

from broker.audit.reading import open_record
from broker.audit.verify import verify
from broker.cli.main import main
from broker.client import Client, Owner, Refusal, result_of
from broker.domain.tokens import new_token
from tests.compatibility.stored import WORKSPACE, Stored, leaks, releases
from tests.harness import GOAL, eventually, terms
from tests.ops.support import served

each_release = pytest.mark.parametrize("release", releases(), ids=lambda folder: folder.name)


def as_told(now, then):
    """`now`, less the fields that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: as_told(value, then[name]) for name, value in now.items() if name in then}
    if isinstance(now, list | tuple) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_told, now, then))
    return now


@each_release
def test_no_secret_and_no_path_of_a_machine_was_published(release):
    assert leaks(release / WORKSPACE) == []


@pytest.mark.parametrize("secret", [new_token(), "PRIVATE+KEY+broker/1", "/home/ada/agent.json"], ids="tkp")
def test_a_secret_in_the_archives_rows_would_be_found(tmp_path, secret):
    with duckdb.connect(tmp_path / "audit.duckdb") as archive:
        archive.execute("CREATE TABLE receipts AS SELECT ? || range AS body FROM range(2000)", [secret])
    with tarfile.open(tmp_path / "packed.tar", "w") as packed:
        packed.add(tmp_path / "audit.duckdb", "workspace/audit.duckdb")
    assert any(found.startswith("the archive's rows") for found in leaks(tmp_path / "packed.tar"))


@each_release
def test_the_record_verifies_untouched_under_its_own_key(release, tmp_path):
    stored = Stored(release, tmp_path)
    report = verify(stored.workspace, deep=True)
    found = {"size": report.size, "signed_size": report.signed_size, "root": report.root.hex()}
    assert found == stored.story["record"]
    assert report.decisions > 10
    assert report.simulation_runs == 2


@each_release
def test_its_receipts_can_be_erased(release, tmp_path):
    workspace = Stored(release, tmp_path).take_over().workspace
    command = ["audit", "erase", "--reason", "asked", "--yes", "--root", str(workspace.root)]
    for search in (["--match", "simulation.start"], ["--before", "2999-01-01"]):
        before = verify(workspace).erased
        done = CliRunner().invoke(main, [*command, *search])
        assert verify(workspace, deep=True).erased > before, done.output


@each_release
def test_its_rules_and_their_tests_still_pass(release, tmp_path):
    root = Stored(release, tmp_path).workspace.root
    done = CliRunner().invoke(main, ["policy", "test", "--verbose", "--root", str(root)])
    assert done.exit_code == 0, done.output
    assert "three runs wait" in done.output


@each_release
def test_its_evidence_replays_to_its_digest(release, tmp_path):
    workspace = Stored(release, tmp_path).workspace
    with open_record(workspace) as connection:
        ((operation,),) = connection.execute("SELECT DISTINCT operation_id FROM simulation_runs").fetchall()
    done = CliRunner().invoke(main, ["simulation", "replay", operation, "--root", str(workspace.root)])
    if "it was recorded with" in done.output and os.environ.get("CI") != "true":
        pytest.skip(done.output)
    assert done.output.startswith("match: replayed all 2 runs")


@each_release
def test_it_opens_whole_and_work_goes_on(release, tmp_path):
    stored = Stored(release, tmp_path).take_over()
    root = stored.workspace.root
    with (
        served(stored.workspace, clock=stored.clock()),
        Owner(root=root) as owner,
        stored.client("planner") as planner,
    ):
        listed = stored.story["listed"]
        assert as_told(result_of(owner.act("list")), listed) == listed
        everything_reads_as_it_did(stored, planner)
        used_uuids_do_not_run_again(stored, planner)
        what_waited_can_be_settled(stored, planner)
        the_grants_hold_as_they_did(stored, planner, owner)
    report = verify(stored.workspace, against=[stored.kept_checkpoint()], deep=True)
    assert report.size == report.signed_size > stored.story["record"]["size"]
    assert report.simulation_runs == 2 + 3


def everything_reads_as_it_did(stored, planner):
    for read in stored.story["reads"]:
        result = result_of(planner.call(read["tool"], read["arguments"], wait=True))
        assert as_told(result, read["result"]) == read["result"]
    for artifact, digest in stored.story["artifacts"].items():
        assert sha256(b"".join(planner.pages(artifact))).hexdigest() == digest


def used_uuids_do_not_run_again(stored, planner):
    before = planner.readiness().grants[0].remaining
    for call in stored.story["calls"].values():
        told = {name: call["operation"][name] for name in ("operation_id", "status", "result", "error")}
        assert as_told(to_builtins(planner.call(**call["request"])), told) == told
        with pytest.raises(Refusal) as conflict:
            planner.call("tasks.discover", request_id=call["request"]["request_id"])
        assert conflict.value.code == "request_conflict"
    assert planner.readiness().grants[0].remaining == before


def what_waited_can_be_settled(stored, planner):
    def settled(label, name, action, **arguments):
        operation_id = stored.story["calls"][label]["request"]["request_id"]
        target = {"client_id": stored.story["clients"]["planner"], "operation_id": operation_id}
        with stored.person(name) as person:
            assert [item.operation_id for item in person.inbox().items] == [operation_id]
            result_of(person.act(action, target | arguments))
        return result_of(planner.wait(planner.inspect(operation_id)))

    started = settled("waiting", "grace", "resolve", decision="approve")
    assert result_of(planner.call("evidence.read", started))["runs"] == 3
    assert settled("asked", "ada", "answer", option_id="yes")["option_id"] == "yes"
    with stored.person("ada") as ada:
        result_of(ada.act("say", {"session_id": "planning", "text": "And now?"}))
    events = result_of(planner.call("agent_conversation.session_get", {"session_id": "planning"}))["events"]
    assert (events[-1]["seq"], events[-1]["text"]) == (len(events), "And now?")


def the_grants_hold_as_they_did(stored, planner, owner):
    handles = stored.story["handles"]
    update = GOAL | {"experiment": handles["experiment"]}
    result_of(planner.call("experiments.save", update, expected_revision=handles["revision"]))
    assert planner.call(
        "experiments.save", stored.story["calls"]["denied"]["request"]["arguments"]
    ).error.rules == ("height",)
    with stored.client("former") as former:
        assert "revoked" in former.call("tasks.discover").error.rules
    with stored.client("runner") as runner:
        read = {"experiment": stored.story["runners_handle"]}
        statuses = [runner.call("experiments.read", read).status for _ in range(3)]
        assert statuses == ["succeeded", "succeeded", "denied"]
        result_of(owner.act("revoke", {"grant_id": planner.grant_id}))
        assert "revoked" in runner.call("experiments.read", read).error.rules


@each_release
def test_years_later_its_grants_are_over_and_its_records_can_be_granted_anew(release, tmp_path):
    stored = Stored(release, tmp_path).take_over()
    story, root = stored.story, stored.workspace.root
    with served(stored.workspace, clock=stored.clock(later_s=3 * 365 * 86400)), Owner(root=root) as owner:
        eventually(lambda: not owner.inbox().items)
        with stored.client("planner") as planner:
            assert "expired" in planner.call("experiments.list").error.rules
            replayed = planner.call(**story["calls"]["saved"]["request"])
            assert (replayed.status, replayed.result) == ("succeeded", None)
        policy = terms(resources=[f"grant:{story['grants']['planner']}"])
        result_of(owner.act("delegate", {"client_id": story["clients"]["planner"], "policy": policy}))
        with Client(stored.credential("planner"), root=root) as planner:
            read = next(read for read in story["reads"] if read["tool"] == "evidence.read")
            result = result_of(planner.call(read["tool"], read["arguments"]))
            assert as_told(result, read["result"]) == read["result"]
    assert verify(stored.workspace, against=[stored.kept_checkpoint()]).kept_checkpoints == 1
