"""Real OAuth clients against the host: TypeScript's SDK, the conformance suite, and `broker login`."""

import json
import os
import socket
import stat
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from broker.client import Client
from broker.connection import read_token
from tests import harness
from tests.harness import run_cli
from tests.mcp.support import soon
from tests.mcp.test_conformance import NODE, SUITE, needs_node
from tests.people.team import OFFERS, REDIRECT, answer_of, team_host

pytestmark = pytest.mark.anyio

CODING = '[coding_agent]\n[offers.coding]\ngroups = ["engineers"]\nallow = ["coding_agent.*", "tasks.*"]\n'


@pytest.fixture(scope="module")
async def team(provider, tmp_path_factory):
    provider.reset()
    async with team_host(tmp_path_factory.mktemp("team"), provider.config() + OFFERS + CODING) as team:
        yield team


async def node(team, *arguments):
    environment = {"NODE_EXTRA_CA_CERTS": str(team.local.workspace.certificate)}
    process = await anyio.open_process([NODE, *map(str, arguments)], env=environment, stderr=None)
    return process, partial(BufferedByteReceiveStream(process.stdout).receive_until, b"\n", 1 << 16)


async def consent(team, provider, address, offer="engineering", **options):
    browser = team.browser()
    return await browser.allow(
        await browser.sign_in(address, provider.someone("engineers")), offer, **options
    )


@needs_node
async def test_the_typescript_sdk_signs_in_calls_and_refreshes(team, provider):
    script = Path(__file__).with_name("typescript_oauth.mjs")
    process, line = await node(
        team, script, SUITE.parents[2] / "sdk", f"{team.url}/mcp?domain=tasks", REDIRECT
    )
    with anyio.fail_after(120):
        async with process:
            code = answer_of(await consent(team, provider, (await line()).decode()))["code"]
            await process.stdin.send(code.encode())
            await process.stdin.aclose()
            assert json.loads(await line()) == {"errors": [False, False], "rotated": True}


@needs_node
async def test_the_conformance_suites_authorization_server_scenarios(team, provider, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client_id = (await team.application()).fields["client_id"]
    options = ["--url", team.url, "--client-id", client_id, "--port", port, "--resource", f"{team.url}/mcp"]
    process, line = await node(team, SUITE, "authorization", *options, "--output-dir", tmp_path)
    with anyio.fail_after(120):
        async with process:
            while not (address := (await line()).decode()).startswith(team.workbench):
                pass
            await consent(team, provider, address, until="nowhere")
            assert await process.wait() == 0
    checks = [check for file in tmp_path.rglob("checks.json") for check in json.loads(file.read_text())]
    assert sorted((check["id"], check["status"]) for check in checks) == [
        ("authorization-code-grant", "SUCCESS"),
        ("authorization-server-metadata", "SUCCESS"),
        ("authorization-server-metadata-cimd", "WARNING"),  # Until the owner sets `oauth.client_hosts`.
    ]


class Laptop:
    """A machine with no workspace."""

    def __init__(self, team, provider, home):
        self.team, self.provider, self.home = team, provider, home

    async def run(self, *arguments, **options):
        environment = {"XDG_CONFIG_HOME": str(self.home)}
        command = partial(
            run_cli, *arguments, root=self.home / "none", cwd=self.home, env=environment, **options
        )
        return await anyio.to_thread.run_sync(command)

    async def login(self, offer, *flags):
        """The address is printed, as where no browser can be opened."""
        out, ca = self.home / "out", self.team.local.workspace.certificate
        arguments = ["login", f"{self.team.url}/mcp", "--ca", ca, "--root", self.home / "none", *flags]
        with Path(os.devnull).open("rb") as nothing, out.open("wb") as sink:
            environment = os.environ | {"XDG_CONFIG_HOME": str(self.home)}
            process = harness.start_broker(
                arguments, stdin=nothing, stdout=sink, stderr=sink, cwd=self.home, env=environment
            )
        try:
            (address,) = await soon(
                lambda: [word for word in out.read_text().split() if "/authorize?" in word]
            )
            await consent(self.team, self.provider, address, offer, until="nowhere")
            await soon(lambda: process.poll() is not None)
            return process.poll(), out.read_text()
        finally:
            process.kill()


async def test_a_login_serves_the_command_line_the_python_client_and_the_hook(team, provider, tmp_path):
    laptop = Laptop(team, provider, tmp_path)
    status, said = await laptop.login("coding", "--hooks", "claude-code", "--merge", "settings.json")
    file = tmp_path / f"broker/logins/127.0.0.1_{urlsplit(team.url).port}-agent.json"
    assert (status, stat.S_IMODE(file.stat().st_mode), read_token(file) in said) == (0, 0o600, False), said
    assert f"hook --credential {file}" in (tmp_path / "settings.json").read_text()
    assert "tasks.discover" in (await laptop.run("discover", "--credential", file)).stdout

    def call():
        with Client(file, root=tmp_path) as client:
            return client.call("tasks.discover").status

    assert await anyio.to_thread.run_sync(call) == "succeeded"
    event = {"hook_event_name": "PreToolUse", "session_id": "s", "cwd": str(tmp_path), "tool_use_id": "1"}
    event = json.dumps(event | {"tool_name": "Bash", "tool_input": {"command": "true"}})
    assert (await laptop.run("hook", "--credential", file, input=event)).returncode == 0
    team.local.time.advance(3600)
    blocked = await laptop.run("hook", "--credential", file, input=event)
    assert (blocked.returncode, "broker login" in blocked.stderr) == (2, True), blocked.stderr


async def test_a_persons_own_login_opens_their_inbox_until_they_log_out(team, provider, tmp_path):
    laptop, file = Laptop(team, provider, tmp_path), tmp_path / "me.json"
    file.write_text("something else")
    assert "is not from `broker login`" in (await laptop.run("login", team.url, "-o", file)).stderr
    file.unlink()
    with socket.socket() as unused:  # A further host, which is down.
        unused.bind(("127.0.0.1", 0))
        other = f"127.0.0.1:{unused.getsockname()[1]}"
        assert (await laptop.login(None, other, "--person", "-o", "me.json"))[0] == 0
    assert json.loads(file.read_text())["url"] == f"{team.url},https://{other}"
    assert (await laptop.run("inbox", "--credential", file)).returncode == 0
    await team.local.act("set_roles", name=json.loads(file.read_text())["id"], roles=["operator"])
    assert (await laptop.run("grants", "--credential", file)).returncode == 0
    tokens = {"access_token": read_token(file)}
    assert (await laptop.run("logout", "--credential", file)).returncode == 0
    assert (file.exists(), (await team.post(tokens, "/v1/person/inbox")).status_code) == (False, 401)
