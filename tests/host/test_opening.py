import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from click.testing import CliRunner

from broker.admin import identity
from broker.admin.maintenance import renew_certificate
from broker.cli.main import main
from broker.connection import read_token
from broker.domain.errors import Refusal, SetupError
from broker.workspace import Workspace
from tests.harness import local_host

pytestmark = pytest.mark.anyio


async def start(folder, **files):
    async with local_host(folder, **files) as local:
        return local.workspace


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return anyio.run(start, tmp_path_factory.mktemp("made"))


@pytest.fixture
def workspace(made, tmp_path):
    return Workspace(shutil.copytree(made.root, tmp_path / "workspace"))


async def refusal(workspace, **files):
    with pytest.raises(SetupError) as caught:
        await start(workspace.root.parent, **files)
    return caught.value


def identity_files(workspace):
    return {path.name: path.read_bytes() for path in workspace.certificate.parent.glob("*")}


async def test_a_restart_keeps_the_certificate_and_the_owners_token(made, workspace):
    await start(workspace.root.parent)
    assert identity_files(workspace) == identity_files(made)
    assert read_token(workspace.owner_credential) == read_token(made.owner_credential)


def add_a_certificate(workspace):
    own, key = workspace.certificate.read_bytes(), workspace.tls_key.read_bytes()
    identity.create(workspace)
    workspace.certificate.write_bytes(own + workspace.certificate.read_bytes())
    workspace.tls_key.write_bytes(key)


def change_the_key(workspace):
    own = workspace.certificate.read_bytes()
    identity.create(workspace)
    workspace.certificate.write_bytes(own)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda w: w.tls_key.unlink(), "server.key is missing"),
        (lambda w: w.certificate.unlink(), "server.pem is missing"),
        (lambda w: shutil.rmtree(w.certificate.parent), "is missing"),
        (lambda w: w.certificate.write_text("nonsense"), "is damaged"),
        (lambda w: identity.create(w, datetime.now(UTC) - timedelta(days=900)), "expired on"),
        (identity.create, "has changed"),
        (add_a_certificate, "has changed"),
        (change_the_key, "does not match"),
    ],
)
async def test_a_faulty_identity_stops_the_host_and_is_left_as_it_is(workspace, damage, said):
    damage(workspace)
    before = identity_files(workspace)
    error = await refusal(workspace)
    assert said in error.message
    assert "broker certificate renew" in error.hint
    assert identity_files(workspace) == before


async def test_renewing_mends_the_identity_and_keeps_the_grants(workspace):
    async with local_host(workspace.root.parent) as local:
        grant_id = (await local.agent()).grant_id
        assert (await refusal(workspace)).code == "host_running"
        with pytest.raises(SetupError, match="already running"):
            await renew_certificate(workspace)
    shutil.rmtree(workspace.certificate.parent)
    await renew_certificate(workspace)
    async with local_host(workspace.root.parent) as local:
        assert [(g["grant_id"], g["state"]) for g in (await local.act("list"))["grants"]] == [
            (grant_id, "live")
        ]


def test_the_certificate_commands_show_a_fault_and_mend_it(workspace):
    def run(command):
        return CliRunner().invoke(main, ["certificate", command, "--root", str(workspace.root)])

    before = run("show")
    workspace.tls_key.unlink()
    broken, renewed, after = run("show"), run("renew"), run("show")
    assert [done.exit_code for done in (before, broken, renewed, after)] == [0, 1, 0, 0]
    assert "server.key is missing" in broken.stderr
    assert before.stdout != renewed.stdout == after.stdout


async def test_deleting_the_owners_credential_replaces_its_token(workspace):
    old = read_token(workspace.owner_credential)
    workspace.owner_credential.unlink()
    async with local_host(workspace.root.parent) as local:
        assert local.gate.authenticate(read_token(workspace.owner_credential), "owner")
        with pytest.raises(Refusal):
            local.gate.authenticate(old, "owner")


async def test_a_newer_state_is_refused_by_name(workspace):
    with closing(sqlite3.connect(workspace.state)) as state:
        state.execute("PRAGMA user_version = 99")
    assert "state.sqlite has format version 99" in (await refusal(workspace)).message


async def test_a_rule_with_a_typo_stops_the_host(workspace):
    rule = """@id("x") forbid (principal, action == Action::"simulation.start", resource)
    when { context.input.rns > 1 };"""
    assert "local.cedar" in str(await refusal(workspace, rules=rule))


async def test_a_shared_folder_is_not_made_private(workspace):
    workspace.root.chmod(0o1777)
    assert (await refusal(workspace)).code == "shared_folder"
    assert workspace.root.stat().st_mode & 0o7777 == 0o1777
