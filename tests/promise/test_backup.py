import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import uuid4

import pytest

from broker.client import Client, Owner, Person, result_of
from broker.ops.backup import back_up
from tests import postgres
from tests.harness import GOAL, eventually, prepared, terms
from tests.migrating import die_at_rename, is_killed
from tests.promise.hosts import ForkedHost, archived, command
from tests.promise.support import ONE_WORKER, refused


def own_schema(root):
    return ["--schema", postgres.schema_of(root)] if postgres.EVERYWHERE else []


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A backup taken amid calls and unfinished operations, and a host that went on afterwards."""
    folder = tmp_path_factory.mktemp("backup")
    with ForkedHost(folder, config=ONE_WORKER) as host, ThreadPoolExecutor(2) as pool:
        ada = host.person("ada")
        agent = host.agent(["world.*", "people.*", "experiments.*", "simulation.*"], on_behalf_of="ada")
        busy, handles = host.agent(), prepared(agent)
        (host.root / ".webhook-secret").write_text("kept")
        simulation = {"preparation": handles["preparation"], "runs": 10_000, "seed": 1}
        unfinished = [
            agent.call("world.risk", {"key": "risk"}).operation_id,
            agent.call("people.ask_question", {"prompt": "Go on?", "allow_freeform": True}).operation_id,
            agent.call("simulation.start", simulation).operation_id,
            str(uuid4()),
        ]
        pool.submit(agent.call, "world.send", {"key": "held", "held": True}, request_id=unfinished[-1])
        eventually(lambda: host.world.effects)
        acknowledged, enough = [busy.call("tasks.discover")], threading.Event()

        def keep_calling():
            while len(acknowledged) < 500 and not enough.wait(0.005):
                acknowledged.append(busy.call("tasks.discover"))

        calling = pool.submit(keep_calling)
        eventually(lambda: len(acknowledged) > 10)
        before = list(acknowledged)
        done = command("backup", folder / "backup", "--root", host.root)
        enough.set()
        calling.result()
        assert done.exit_code == 0, done.output

        host.world.answer("held")
        host.act("resolve", client_id=agent.client_id, operation_id=unfinished[0], decision="approve")
        assert agent.inspect(unfinished[0], 10).status == "succeeded"
        host.act("remove_person", name="ada")
        host.act("revoke", client_id=busy.client_id, expected_revision=1)
    return SimpleNamespace(
        old=host,
        backup=folder / "backup",
        agent=agent,
        busy=busy,
        ada=ada,
        handles=handles,
        unfinished=unfinished,
        acknowledged=before,
    )


@pytest.fixture(scope="module")
def restored(story, tmp_path_factory):
    host = ForkedHost(tmp_path_factory.mktemp("restored"))
    shutil.rmtree(host.root)
    done = command("restore", story.backup, "--root", host.root, *own_schema(host.root))
    assert done.exit_code == 0, done.output
    host.receipts = archived(host.root)
    with host:
        yield host


def test_a_restore_has_every_receipt_from_before_the_backup_and_one_of_its_own(story, restored):
    assert all(restored.receipts[r.receipt.seq]["hash"] == r.receipt.hash for r in story.acknowledged)
    (row,) = restored.sql("SELECT body FROM receipts WHERE body->>'$.detail.event' = 'restored'")
    assert all(client.grant_id in row["body"] for client in (story.agent, story.busy))
    assert (restored.root / ".webhook-secret").read_text() == "kept"
    restored.verify()


def test_no_grant_survives_also_of_a_client_that_was_revoked_since(story, restored):
    assert {grant["state"] for grant in restored.act("list")["grants"] if grant["on_behalf_of"]} == {
        "revoked"
    }
    with Client(story.busy.credential, story.busy.grant_id, root=restored.root) as client:
        assert client.call("experiments.save", GOAL).error.rules == ("revoked",)
        assert client.inspect(story.acknowledged[0].operation_id).result is None
    assert restored.owner.act("renew", {"grant_id": story.busy.grant_id}).error.code == "revoked"


def test_what_was_unfinished_is_unknown_and_never_runs(story, restored):
    with Client(story.agent.credential, story.agent.grant_id, root=restored.root) as client:
        assert [client.inspect(key).status for key in story.unfinished] == ["unknown"] * 4
    assert (restored.owner.inbox().items, restored.world.effects) == ([], {})


def test_no_credential_that_could_approve_comes_back(story, restored):
    owner = Owner(story.old.workspace.owner_credential, root=restored.root)
    for party in (owner, Person(story.ada.credential, root=restored.root)):
        with party, refused("unauthenticated"):
            party.inbox()


def test_a_person_goes_on_with_a_reissued_credential(restored, tmp_path):
    assert "no credential: ada" in command("people", "list", "--root", restored.root).output
    restored.act("reissue_credential", name="ada", credential_file=str(tmp_path / "ada.json"))
    assert "no credential" not in command("people", "list", "--root", restored.root).output
    with Person(tmp_path / "ada.json", root=restored.root) as ada:
        assert ada.inbox().items == []


def test_a_new_grant_reaches_the_old_records_by_their_old_handles(story, restored):
    policy = terms(resources=[f"grant:{story.agent.grant_id}"])
    grant_id = restored.act("delegate", client_id=story.agent.client_id, policy=policy)["grant_id"]
    with Client(story.agent.credential, grant_id, root=restored.root) as client:
        read = result_of(client.call("experiments.read", {"revision": story.handles["revision"]}))
    assert read["goal"] == GOAL["goal"]


def test_a_backup_cannot_be_served_as_it_is(story, tmp_path):
    host = ForkedHost(tmp_path)
    shutil.copytree(story.backup, host.root, dirs_exist_ok=True)
    assert not host.starts()
    assert "broker restore" in host.log.read_text()


def test_backup_and_restore_write_over_nothing(story, tmp_path):
    for arguments, reason in [
        (("backup", story.backup, "--root", story.old.root), "not empty"),
        (("backup", story.old.root / "copy", "--root", story.old.root), "inside the workspace"),
        (("restore", story.backup, "--root", story.old.root), "not empty"),
        (("restore", story.backup, "--root", story.backup / "new"), "inside its backup"),
        (("restore", story.old.root, "--root", tmp_path / "new"), "not a backup"),
    ]:
        done = command(*arguments)
        assert (done.exit_code, reason in done.output) == (1, True), done.output


def test_a_backup_goes_through_a_link_to_an_empty_folder(story, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    done = command("backup", tmp_path / "link", "--root", story.old.root)
    assert (tmp_path / "disk" / "state.backup").is_file(), done.output


@pytest.mark.parametrize("name", ["state.backup", "audit.duckdb"])
def test_a_damaged_backup_restores_nothing(story, tmp_path, name):
    file = shutil.copytree(story.backup, tmp_path / "backup") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    done = command("restore", tmp_path / "backup", "--root", tmp_path / "new")
    assert (done.exit_code, name in done.output) == (1, True), done.output
    assert [path.name for path in tmp_path.iterdir()] == ["backup"]


@pytest.mark.parametrize("there", [[], ["lost+found"]])
def test_backup_and_restore_fill_a_folder_that_cannot_be_replaced(story, tmp_path, there):
    """As a mount point: it stays the same folder, and nothing is made beside it."""
    disks = backup, root = tmp_path / "backup", tmp_path / "root"
    for disk in disks:
        disk.mkdir()
        for name in there:
            (disk / name / disk.name).mkdir(parents=True)
    before = [disk.stat().st_ino for disk in disks], tmp_path.stat().st_mtime_ns
    assert command("backup", backup, "--root", story.old.root).exit_code == 0
    assert command("restore", backup, "--root", root, *own_schema(root)).exit_code == 0
    assert ([disk.stat().st_ino for disk in disks], tmp_path.stat().st_mtime_ns) == before
    assert not (root / "lost+found" / "backup").exists()
    assert command("audit", "verify", "--root", root).exit_code == 0


def back_up_until(workspace, target, renames):
    die_at_rename(renames)
    back_up(workspace, target)


def test_a_backup_that_was_cut_short_is_not_one(story, tmp_path):
    # The archive's export renames once, and then each entry is moved.
    for renames in (0, 2, len(list(story.backup.iterdir()))):
        target = tmp_path / str(renames)
        assert is_killed(back_up_until, story.old.workspace, target, renames)
        assert "not a backup" in command("restore", target, "--root", tmp_path / "new").output
        assert "cut short" in command("backup", target, "--root", story.old.root).output
