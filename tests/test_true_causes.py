"""A fault of the machine is named as such, and is not taken for a lost file or a stopped host."""

import os
import resource
import socket
import threading
from contextlib import contextmanager

import pytest

from broker.audit.checkpoints import read_signing_key, read_verifier_key
from broker.audit.database import open_archive
from broker.connection import Connection, Endpoint, read_token
from broker.domain.errors import BrokerError
from broker.state import sqlite
from broker.state.outbox import read_outbox
from tests.harness import HostProcess


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("causes")) as host:
        return host.workspace


@contextmanager
def no_more_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    "use",
    [
        lambda workspace: read_signing_key(workspace.root / "audit.key"),
        lambda workspace: read_verifier_key(workspace.root / "audit.vkey"),
        lambda workspace: open_archive(workspace.archive).__enter__(),
        lambda workspace: sqlite.connect(workspace.state, read_only=True),
        lambda workspace: read_outbox(workspace.state).__enter__(),
        lambda workspace: read_token(workspace.owner_credential),
        lambda workspace: Endpoint(workspace).address(),
    ],
    ids=["key", "verifier", "archive", "state", "outbox", "credential", "address"],
)
def test_running_out_of_files_is_named_and_no_backup_is_advised(workspace, use):
    with pytest.raises(BrokerError) as caught, no_more_files():
        use(workspace)
    assert "limit on open files" in caught.value.hint
    assert not any(words in str(caught.value) for words in ("backup", "restore", "no host"))


def test_a_key_that_is_gone_is_to_be_put_back(tmp_path):
    with pytest.raises(BrokerError, match="from a backup"):
        read_signing_key(tmp_path / "audit.key")


def test_no_host_is_running_only_if_nothing_listens(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = Connection(
            Endpoint(workspace, port=listener.getsockname()[1]), workspace.owner_credential
        )
        closing = threading.Thread(target=lambda: listener.accept()[0].close())
        closing.start()
        with pytest.raises(BrokerError, match="cannot connect to the host") as caught:
            connection.post("/v1/owner", {}, dict)
        closing.join()
        assert caught.value.code == "unavailable"
        with pytest.raises(BrokerError, match="Too many open files"), no_more_files():
            connection.post("/v1/owner", {}, dict)
    with pytest.raises(BrokerError, match="no host is running"):
        connection.post("/v1/owner", {}, dict)
    connection.close()
