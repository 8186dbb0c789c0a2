"""A state that was rolled back, or has lost something, is not gone on from."""

import shutil
import sqlite3
from contextlib import closing
from functools import partial

import anyio
import pytest

from broker.admin.maintenance import renew_certificate
from broker.audit.database import open_archive
from broker.config.state import read_state
from broker.domain.errors import SetupError
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.state import sqlite
from broker.state.high_water import HighWater
from broker.state.store import Store
from broker.workspace import Workspace
from tests.harness import copy_empty_archive, eventually, local_host
from tests.promise.hosts import ForkedHost, command
from tests.promise.world import World

pytestmark = pytest.mark.anyio


async def start(folder):
    async with local_host(folder) as local:
        return local.workspace


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return anyio.run(start, tmp_path_factory.mktemp("made"))


@pytest.fixture
def workspace(made, tmp_path):
    return Workspace(shutil.copytree(made.root, tmp_path / "workspace"))


def put_back(copy, workspace):
    for path in workspace.root.glob("state.sqlite*"):
        path.unlink()
    shutil.copy(copy, workspace.state)


async def test_an_older_state_is_refused_while_an_auditor_holds_the_archive(workspace, tmp_path):
    world = World(tmp_path)
    with open_archive(workspace.archive):
        async with local_host(tmp_path, tools=world.tools) as local:
            agent = await local.agent(["world.*"])
            sqlite.copy(workspace.state, tmp_path / "copy")
            await agent.result("world.send", {"key": "once"})
        put_back(tmp_path / "copy", workspace)
        for opening in (partial(start, tmp_path), partial(renew_certificate, workspace)):
            with pytest.raises(SetupError) as refused:
                await opening()
            assert refused.value.code == "state_older_than_archive"
    assert "older than the record" in command("doctor", "--root", workspace.root).output


def test_an_older_state_is_refused_after_a_kill_amid_an_effect_that_was_not_archived(tmp_path):
    copy_empty_archive(tmp_path / "workspace")
    with ForkedHost(tmp_path, archive_every_s=600) as host:
        agent = host.agent(["world.*"])
        operation = agent.call("world.risk", {"key": "once", "held": True})
        sqlite.copy(host.workspace.state, tmp_path / "copy")
        host.act(
            "resolve", client_id=agent.client_id, operation_id=operation.operation_id, decision="approve"
        )
        eventually(lambda: host.world.effects)
        host.kill()
        put_back(tmp_path / "copy", host.workspace)
        assert not host.starts()
        assert "older than the record" in host.log.read_text()
        # Nor does a workspace begin anew, though its archive is still empty.
        host.workspace.state.unlink()
        assert not host.starts()
        assert not host.workspace.state.exists()


async def test_a_change_with_no_host_raises_the_mark_and_goes_by_the_archive_without_one(workspace, tmp_path):
    sqlite.copy(workspace.state, tmp_path / "copy")
    await renew_certificate(workspace)
    sqlite.copy(workspace.state, tmp_path / "latest")
    put_back(tmp_path / "copy", workspace)
    with pytest.raises(SetupError, match="older than the record"):
        await renew_certificate(workspace)
    put_back(tmp_path / "latest", workspace)
    await start(tmp_path)
    put_back(tmp_path / "latest", workspace)
    workspace.high_water.unlink()
    with pytest.raises(SetupError, match="older than the record"):
        await renew_certificate(workspace)


async def test_the_mark_is_written_before_anything_follows_from_a_commit_and_never_ahead(workspace):
    mark, seen = HighWater(workspace.high_water), []
    with closing(Store(workspace.state)) as store:
        recorder, before = Recorder(store, Clock()), mark.read()
        with store.database:
            store.database.after_commit(lambda: seen.append(mark.read()))
            recorder.append("system")
        await store.database.durable()
        with store.database:
            recorder.append("system")
        store.database.execute("PRAGMA query_only = ON")
        assert not store.database.commit()
    assert seen == [before + 1] == [mark.read()]


@pytest.mark.parametrize("mark", [b"", b"\0" * 42, b"0299 0199\n", b"9999 99", b"\xff" * 99])
async def test_a_torn_mark_locks_nobody_out_and_is_mended(workspace, tmp_path, mark):
    workspace.high_water.write_bytes(mark)
    await start(tmp_path)
    with read_state(workspace) as store:
        assert HighWater(workspace.high_water).read() == store.journal.tree()[0] > 0


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ("DELETE FROM settings WHERE name = 'digest_key'", "`digest_key` is missing"),
        *[
            (f"UPDATE settings SET value = {value} WHERE name = 'digest_key'", "`digest_key` is not a key")
            for value in ("''", "'00'", "'z' || substr(value, 2)", "x'00'")
        ],
        ("DELETE FROM settings WHERE name = 'certificate_sha256'", "lost the setting `certificate_sha256`"),
        ("UPDATE settings SET value = '' WHERE name = 'certificate_sha256'", "has changed"),
        ("DELETE FROM tree", "`tree`"),
        ("INSERT INTO tree SELECT * FROM tree", "`tree`"),
        ("UPDATE tree SET frontier = x''", "`tree`"),
        ("DROP TABLE settings", "no such table: settings"),
    ],
)
async def test_a_state_that_lost_a_row_is_refused_by_name(workspace, tmp_path, loss, said):
    with closing(sqlite3.connect(workspace.state)) as state, state:
        state.execute(loss)
    with pytest.raises(SetupError) as refused:
        await start(tmp_path)
    assert said in refused.value.message
    report = command("doctor", "--root", workspace.root)
    assert (report.exit_code, said in " ".join(report.output.split())) == (1, True), report.output
