import json
import pickle
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from uuid import uuid4

import numpy as np
import pytest

from broker.admin import identity
from broker.client import Client, OperationError, OutcomeUnknown, Owner, Refusal, SetupError, result_of
from broker.connection import Endpoint
from broker.domain.tokens import new_token
from broker.workspace import Workspace
from tests.harness import GOAL, HostProcess, eventually, terms

RULE = """@id("hold") @approval("owner")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name == "hold" } unless { context.approvals.contains("hold") };"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(
        tmp_path_factory.mktemp("client"), config="bounds.page_items = 2", rules=RULE
    ) as started:
        yield started


def test_a_client_finds_its_one_grant_and_all_pages_of_its_tools(host):
    client_id, credential = host.enroll()
    with Client(credential, root=host.root) as client:
        with pytest.raises(Refusal, match="no live grants"):
            client.discover()
        host.act("delegate", client_id=client_id, policy=terms(["tasks.*", "experiments.*"]))
        assert len(client.discover()) == 5
    host.act("delegate", client_id=client_id, policy=terms())
    with Client(credential, root=host.root) as client, pytest.raises(Refusal, match="2 live grants"):
        client.call("tasks.discover")


def test_a_client_keeps_presence_and_ends_only_its_own(host):
    watcher = host.agent()
    first, second = (Client(watcher.credential, root=host.root) for _ in range(2))
    assert [client.call("experiments.save", GOAL).status for client in (first, second)] == ["succeeded"] * 2
    first.close()
    assert watcher.readiness().present
    second.close()
    assert not watcher.readiness().present


def test_the_heartbeat_goes_on_between_calls(host, monkeypatch):
    monkeypatch.setattr("broker.client.HEARTBEAT_S", 0.05)
    with host.agent() as agent:
        agent.call("tasks.discover")
        agent.presence(False)
        assert eventually(lambda: agent.readiness().present)


def test_a_denial_is_an_operation_until_its_result_is_asked_for(host):
    denied = host.agent(["tasks.*"]).call("experiments.list")
    with pytest.raises(OperationError, match=r"does not include `experiments\.list`") as caught:
        result_of(denied)
    assert (caught.value.code, caught.value.operation) == ("denied", denied)
    assert pickle.loads(pickle.dumps(caught.value)).operation == denied


def test_an_operation_is_found_again_after_its_grant_is_renewed_or_has_ended(host):
    agent = host.agent()
    saved = agent.call("experiments.save", GOAL)
    renewed = host.act("renew", grant_id=agent.grant_id)["grant_id"]

    def repeat(arguments, grant_id=None):
        with Client(agent.credential, grant_id, root=host.root) as client:
            again = client.call("experiments.save", arguments, request_id=saved.operation_id.upper())
        return again.status, again.error.code

    assert repeat(GOAL) == ("succeeded", "withheld")
    with pytest.raises(Refusal, match="a different request"):
        repeat(GOAL | {"name": "other"})
    with pytest.raises(Refusal, match="under another grant"):
        repeat(GOAL, renewed)
    host.act("revoke", grant_id=renewed)
    assert repeat(GOAL) == ("succeeded", "withheld")
    with Client(agent.credential, root=host.root) as client:
        assert {ask(saved.operation_id).status for ask in (client.inspect, client.cancel)} == {"succeeded"}
        with pytest.raises(Refusal, match="no live grants"):
            client.call("experiments.save", GOAL, request_id=uuid4())


def test_numpy_values_are_sent_and_what_json_lacks_is_refused_by_name(host):
    agent = host.agent()
    goal = dict(zip("xyz", np.array([0.25, 0.0, 0.125]), strict=True))
    saved = result_of(agent.call("experiments.save", GOAL | {"goal": goal}))
    assert result_of(agent.call("experiments.read", {"revision": saved["revision"]}))["goal"] == goal
    for name, said in ((np.nan, r"\$\.arguments\.name"), (object(), "`object`"), ("\udcff", "not UTF-8")):
        with pytest.raises(Refusal, match=said):
            agent.call("experiments.save", GOAL | {"name": name})
    with pytest.raises(Refusal, match="text, not a mapping"):
        agent.call("experiments.save", json.dumps(GOAL))


def test_waiting_outlives_a_restart(host, monkeypatch):
    monkeypatch.setattr("broker.client._RESTART_PATIENCE_S", 120)
    agent, ended = host.agent(), []
    held = agent.call("experiments.save", GOAL | {"name": "hold"})
    waiter = threading.Thread(target=lambda: ended.append(agent.wait(held)), daemon=True)
    waiter.start()
    assert host.stop() == 0
    with pytest.raises(Refusal, match="no host is running"):
        host.act("list")
    host.start()
    host.act("resolve", client_id=agent.client_id, operation_id=held.operation_id, decision="approve")
    waiter.join(60)
    assert [operation.status for operation in ended] == ["succeeded"]


def test_a_url_and_a_certificate_stand_in_for_the_workspace(host, tmp_path):
    away = {"root": tmp_path / "none", "url": host.url + "/", "ca": host.workspace.certificate}
    with Client(host.agent().credential, **away) as client:
        assert client.call("tasks.discover").status == "succeeded"
    assert not away["root"].exists()


@pytest.mark.parametrize(
    "rest", ["", ":1", "a..b", "[::1", "127.0.0.1:70000", "127.0.0.1:x", "127.0.0.1:1/?a"]
)
def test_a_malformed_url_is_refused_before_any_connection(tmp_path, rest):
    with pytest.raises(Refusal, match="not a host's URL"):
        Endpoint(Workspace(tmp_path), f"https://{rest}").address()


def bare_workspace(root):
    root.mkdir()
    workspace = Workspace(root)
    identity.create(workspace)
    workspace.owner_credential.write_text(json.dumps({"token": new_token()}))
    return workspace


@contextmanager
def silent_server(workspace):
    """Has the workspace's certificate, notes each request's credential, and hangs up."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(self.headers["authorization"])

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(workspace.certificate, workspace.tls_key)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, heard
        finally:
            server.shutdown()


def test_no_token_goes_to_a_server_with_another_certificate(tmp_path, monkeypatch):
    ours, theirs = bare_workspace(tmp_path / "ours"), bare_workspace(tmp_path / "theirs")
    monkeypatch.setenv("SSL_CERT_FILE", str(theirs.certificate))
    with silent_server(theirs) as (port, heard):
        url = f"https://127.0.0.1:{port}"
        ours.host_file.write_text(json.dumps({"url": url}))
        for place in ({}, {"port": port}, {"url": url}, {"url": url, "ca": ours.certificate}):
            with Owner(root=ours.root, **place) as owner, pytest.raises(Refusal) as caught:
                owner.act("list")
            assert caught.value.code == "untrusted_host"
        with (
            Owner(root=ours.root, url=f"http://127.0.0.1:{port}") as owner,
            pytest.raises(SetupError, match="HTTPS"),
        ):
            owner.act("list")
    assert heard == []


def test_a_lost_reply_names_its_uuid_and_is_not_sent_again(tmp_path):
    workspace, request_id = bare_workspace(tmp_path / "ours"), uuid4()
    with silent_server(workspace) as (port, heard):
        place = {"root": workspace.root, "port": port}
        with Owner(**place) as owner, pytest.raises(OutcomeUnknown, match=str(request_id)):
            owner.act("list", request_id=request_id)
        assert len(heard) == 1
        with (
            Client(workspace.owner_credential, uuid4(), **place) as client,
            pytest.raises(Refusal, match="not sent"),
        ):
            client.call("tasks.discover")
