"""A team at the command line and in the Workbench, none of whom has the workspace."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from broker.client import Client, Forbidden, Person, result_of
from tests.harness import HostProcess, run_cli, terms
from tests.web.scene import Visitor, link


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("team")) as host:
        host.team = {"nobody": host.person("nobody")}
        for role in ("operator", "reviewer", "auditor"):
            host.team[role] = host.person(role, roles=[role])
        yield host


def afar(host, who, *arguments, **options):
    place = ["--url", host.url, "--ca", host.workspace.certificate, "--credential", host.team[who].credential]
    return run_cli(*arguments, *place, root=host.folder / f"{who}-laptop", cwd=host.folder, **options)


@pytest.mark.parametrize(
    ("command", "allowed", "refused"),
    [
        (["status"], "auditor", "nobody"),
        (["tail", "--no-follow"], "operator", "nobody"),
        (["upstream", "list"], "operator", "nobody"),
        (["policy", "reload"], "reviewer", "operator"),
        (["audit", "follow", "--after", "-1", "--no-follow"], "auditor", "reviewer"),
    ],
)
def test_a_command_exits_with_3_where_no_role_reaches(host, command, allowed, refused):
    assert (done := afar(host, allowed, *command)).returncode == 0, done.stderr
    assert (done := afar(host, refused, *command)).returncode == 3
    assert "no role" in done.stderr


def test_the_owner_gives_a_role_and_an_auditor_verifies_its_refusals(host):
    assert host.cli("people", "add", "al", "--role", "auditor", "-o", "al.json").returncode == 0
    assert re.search(r"al +auditor", host.cli("people", "list").stdout)
    assert afar(host, "reviewer", "people", "roles", "reviewer", "operator").returncode == 3
    assert afar(host, "auditor", "audit", "erase", "--user", "al", "--reason", "x", "--yes").returncode == 3
    assert afar(host, "auditor", "audit", "mirror", "copy.duckdb").returncode == 0
    assert host.cli("audit", "verify", "--deep", "--file", "copy.duckdb").returncode == 0
    query = "SELECT actor, rules FROM receipts WHERE tool = 'set_roles' AND status = 'denied'"
    found = host.cli("audit", "sql", query, "--json", "--file", "copy.duckdb")
    assert json.loads(found.stdout) == [{"actor": "person:reviewer", "rules": ["owner-only"]}]


def test_an_operator_receives_the_credential_of_a_new_client(host, tmp_path):
    file, request_id = tmp_path / "agent.json", "0b0e4c0e-8f5b-4b0e-9d55-3f1f0a6f1d11"
    body = json.dumps({"action": "enroll", "arguments": {"name": "a", "credential_file": str(file)}})
    command = ["owner", "--request", "-", "--request-id", request_id]
    assert afar(host, "auditor", *command, input=body).returncode == 3
    assert not file.exists()
    first, again = (json.loads(afar(host, "operator", *command, input=body).stdout) for _ in range(2))
    assert first == again
    grant = {"client_id": json.loads(file.read_text())["id"], "policy": terms(["tasks.discover"])}
    result_of(host.team["operator"].act("delegate", grant))
    with Client(file, root=host.root) as agent:
        result_of(agent.call("tasks.discover"))


def test_an_operator_connects_an_agent_on_their_own_machine(host):
    done = afar(
        host, "operator", "connect", "coder", "--allow", "tasks", "--on-behalf-of", "operator", "--yes"
    )
    assert done.returncode == 0, done.stderr
    place = json.loads(done.stdout)["mcpServers"]["coder"]["args"][4:]
    assert place[-1] == str(host.folder / "operator-laptop" / "credentials" / "coder.json")
    assert run_cli("call", "tasks.discover", *place, root=host.folder / "nowhere").returncode == 0


def test_a_long_poll_ends_with_the_role(host):
    auditor = host.person("leaving", roles=["auditor"])
    position = auditor.receipts().position
    with ThreadPoolExecutor(1) as pool, Person(auditor.credential, root=host.root) as other:
        waiting = pool.submit(auditor.record, position, 20)
        other.inbox()
        host.act("set_roles", name="leaving", roles=[])
        with pytest.raises(Forbidden):
            waiting.result(15)


PAGES = {
    "nobody": set(),
    "operator": {"/", "/connect", "/experiments"},
    "reviewer": {"/", "/experiments", "/policies"},
    "auditor": {"/", "/experiments", "/policies", "/activity"},
}


@pytest.mark.parametrize("who", PAGES)
def test_the_workbench_shows_each_their_pages_and_buttons(host, who):
    agent, visitor = host.agent(), Visitor(link(host.team[who]))
    with closing(visitor.http):
        home = visitor.get("/").text
        menu = set(re.findall(r'<li><a href="/w/\w+(/\w*)"', home)) - {"/inbox", "/conversation", "/help"}
        assert menu == PAGES[who]
        for path in ("/connect", "/experiments", "/policies", "/activity"):
            assert visitor.get(path).status_code == (200 if path in menu else 403)
            assert (f'{path}"' in home or f"{path}?" in home) == (path in menu)
        assert ("Yes, revoke" in home) == (who == "operator")
        assert visitor.post(f"/grants/{agent.grant_id}/revoke").status_code == (
            200 if who == "operator" else 403
        )


def test_an_open_page_ends_with_the_role(host):
    visitor = Visitor(link(host.person("moving", roles=["operator"])))
    with closing(visitor.http), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(visitor.get, "/", live=host.owner.receipts().position + 1)
        host.act("set_roles", name="moving", roles=[])
        assert waiting.result(15).status_code == 403
        assert visitor.get("/").url.path.endswith("/inbox")


def test_an_upstreams_login_goes_to_the_host_for_an_operator_alone(host):
    for command in ("login", "logout"):
        assert afar(host, "reviewer", "upstream", command, "shop").returncode == 3
        done = afar(host, "operator", "upstream", command, "shop")
        assert (done.returncode, "`shop`" in done.stderr) == (1, True)
    assert not (host.folder / "operator-laptop" / "broker.toml").exists()
