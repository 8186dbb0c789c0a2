import asyncio
import logging
import os
import re
import socket
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest
from mcp.shared.auth import OAuthClientInformationFull

from broker.config.models import validate
from broker.config.upstreams import Upstream
from broker.domain.errors import BrokerError
from broker.ops.backup import back_up
from broker.ops.outside_checks import check_upstream
from broker.upstream.accounts import Account
from broker.upstream.address import own_trust
from tests import harness
from tests.harness import eventually, local_host
from tests.upstream.authorization import authorization_server
from tests.upstream.support import accept, upstream_cli
from tests.upstream.test_https import Authority

pytestmark = pytest.mark.anyio

MACHINE = {"grant": "client_credentials", "id": "a", "secret": {"env": "S"}, "issuer": "https://a.example"}


@pytest.fixture(scope="module")
def shared_server():
    with authorization_server() as provider:
        yield provider


@pytest.fixture
def server(shared_server):
    shared_server.calls, shared_server.metadata = [], {}
    return shared_server


def table(server, client=""):
    client = client and f"[upstreams.s.oauth_client]\n{client}\n"
    return f'[upstreams.s]\nurl = "{server.url}"\noauth = "shared"\nband = "standard"\n{client}'


async def log_in(host, server, trust=True):
    url = (await host.act("start_upstream_login", name="s"))["url"]
    ended_at = await asyncio.to_thread(server.visit, url, trust)
    return await host.act("finish_upstream_login", name="s", callback_url=ended_at), ended_at


async def ready(host, server):
    await log_in(host, server)
    assert (await accept(host, "s")).status == "succeeded"
    return await host.agent(["s.*"])


async def state_becomes(host, state):
    async with asyncio.timeout(20):
        while (health := host.host.health()["upstreams"]["s"])["state"] != state:
            await asyncio.sleep(0.01)
    return health


async def test_a_login_is_renewed_outlives_the_host_and_is_nowhere_to_be_read(tmp_path, server, caplog):
    caplog.set_level(logging.DEBUG, "broker")
    async with local_host(tmp_path, config=table(server)) as host:
        refused = (await host.perform("review_upstream", {"name": "s"})).error
        assert refused.message.endswith("nobody has logged in; run `broker upstream login s`")
        granted, ended_at = await log_in(host, server)
        assert granted == {"scopes": ["read"]}
        await accept(host, "s")
        agent = await host.agent(["s.*"])
        assert (await agent.result("s.tell"))["content"][0]["text"] == "you sent [secret], and hold [secret]"

        issued = len(server.issued)
        server.access.clear()
        told = await asyncio.gather(*(agent.result("s.tell") for _ in range(5)))
        assert {each["content"][0]["text"] for each in told} == {"you sent [secret], and hold [secret]"}
        assert (len(server.issued) - issued, len(server.calls)) == (2, 6)
    async with local_host(tmp_path) as host:
        assert (await (await host.agent(["s.*"])).call("s.tell")).status == "succeeded"

    back_up(host.workspace, tmp_path / "backup")
    assert not (tmp_path / "backup/tokens.key").exists()
    assert host.workspace.token_key.stat().st_mode & 0o777 == 0o600
    kept = (
        b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()) + caplog.text.encode()
    )
    code = parse_qs(urlsplit(ended_at).query)["code"][0]
    assert [secret for secret in [*server.issued, code] if secret.encode() in kept] == []


async def test_a_lapsed_login_names_its_fix_to_everyone(tmp_path, server):
    async with local_host(tmp_path, config=table(server)) as host:
        agent = await ready(host, server)
        assert (await agent.call("s.tell")).status == "succeeded"
        await server.revoke_token(None)
        lapsed = await agent.call("s.tell")
        assert (lapsed.status, lapsed.error.code) == ("failed", "login_needed")
        assert "`broker upstream login s`" in lapsed.error.hint
        health = await state_becomes(host, "needs login")
        assert health["problem"] == "the login has lapsed; run `broker upstream login s`"
        found = check_upstream(host.workspace, "s", host.host.config.upstreams["s"], {"s": health})
        assert (found.message, found.fix) == ("s: the login has lapsed", "run `broker upstream login s`")

        await log_in(host, server)
        assert (await agent.call("s.tell")).status == "succeeded"
        assert (await state_becomes(host, "up"))["problem"] is None

        await host.act("logout_upstream", name="s")
        assert (
            host.store.database.execute("SELECT * FROM upstream_tokens WHERE ends_s IS NULL").fetchall() == []
        )
        assert (await agent.call("s.tell")).error.code == "login_needed"
        assert server.calls == ["tell", "tell"]


async def test_a_registered_client_steps_up_at_its_next_login(tmp_path, server, monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", "registered-secret")
    server.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret="registered-secret",
        redirect_uris=["https://console.example/back"],
        token_endpoint_auth_method="client_secret_post",
        scope="read write",
    )
    client = f"""id = "ours"
secret = {{ env = "CLIENT_SECRET" }}
issuer = "{server.origin}"
redirect_uri = "https://console.example/back"
"""
    async with local_host(tmp_path, config=table(server, client)) as host:
        agent = await ready(host, server)
        assert (await agent.call("s.erase")).error.code == "login_needed"
        assert (await agent.call("s.tell")).status == "succeeded"
        assert "wants more scopes" in (await state_becomes(host, "up"))["problem"]
        assert (await log_in(host, server))[0] == {"scopes": ["read", "write"]}
        assert (await agent.call("s.erase")).status == "succeeded"
        assert server.calls == ["tell", "erase"]
        assert await host.act("logout_upstream", name="s") == {"revoked": True}
        assert server.access == {}

        await log_in(host, server)
        await host.act("remove_upstream", name="s")
        assert host.store.database.execute("SELECT * FROM upstream_tokens").fetchall() == []


async def test_a_login_that_cannot_work_says_why(tmp_path, server):
    async with local_host(tmp_path, config=table(server)) as host:
        stray = {"name": "s", "callback_url": "http://127.0.0.1/callback?code=1&state=2"}
        assert "unknown or expired" in (await host.perform("finish_upstream_login", stray)).error.message

        endpoints = {f"{name}_endpoint": f"{server.origin}/{name}" for name in ("token", "authorization")}
        server.metadata = endpoints | {"issuer": server.origin, "code_challenge_methods_supported": ["S256"]}
        error = (await host.perform("start_upstream_login", {"name": "s"})).error
        assert error.message.endswith("does not allow Dynamic Client Registration")
        assert f"the `issuer` `{server.origin}` in `[upstreams.s.oauth_client]`" in error.hint

        server.metadata["token_endpoint"] = server.origin.replace("//", "//user:password@") + "/token"
        error = (await host.perform("start_upstream_login", {"name": "s"})).error
        assert error.message.endswith("Refusing an OAuth URL that contains credentials")


async def test_discovered_addresses_are_held_to_the_upstreams_own_ca(tmp_path, server):
    ours, other = Authority(tmp_path, "ours"), Authority(tmp_path, "other")
    ours.issue()
    with authorization_server(ssl_certfile=tmp_path / "server.pem", ssl_keyfile=tmp_path / "key") as private:
        async with local_host(tmp_path, config=f'{table(private)}ca = "{other.file}"') as host:
            error = (await host.perform("start_upstream_login", {"name": "s"})).error
            assert "its certificate is not trusted" in error.message

            host.workspace.config.write_text(f'{table(private)}ca = "{ours.file}"')
            assert (await log_in(host, private, own_trust(ours.file)))[0] == {"scopes": ["read"]}

            await host.act("logout_upstream", name="s")
            registered = len(server.clients)
            endpoints = {f"{name}_endpoint": f"{server.origin}/{name}" for name in ("token", "authorization")}
            private.metadata = endpoints | {
                "issuer": private.origin,
                "registration_endpoint": f"{server.origin}/register",
            }
            error = (await host.perform("start_upstream_login", {"name": "s"})).error
            assert ("`ca` needs an https://" in error.message, len(server.clients)) == (True, registered)


async def test_a_value_opens_only_where_it_was_written(tmp_path):
    async with local_host(tmp_path) as host:

        def account(upstream="s", url="https://a.example/mcp", person=""):
            return Account(host.store.upstream_tokens, host.workspace, upstream, url, person)

        await account().write("token", "ours")
        await account().write("brief", "gone", 0)
        assert (account().read("token"), account().read("brief")) == ("ours", None)
        assert account(url="https://b.example/mcp").read("token") is None
        for column, other in ("person", "ann"), ("upstream", "t"):
            await account().write("token", "ours")
            host.store.database.execute(f"UPDATE upstream_tokens SET {column} = ?", (other,))
            assert account(**{column: other}).read("token") is None
        await account().write("token", "ours")
        host.workspace.token_key.unlink()
        assert account().read("token") is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"headers": {"authorization": "x"}}, "no `Authorization` header"),
        ({"oauth": None, "oauth_client": {}}, "`oauth_client` needs"),
        ({"signed_users": True}, "`signed_users` needs"),
        ({"oauth": "per-user", "oauth_client": MACHINE}, "are one account"),
        ({"oauth_client": {"id": "a"}}, "needs the `issuer`"),
        ({"oauth_client": {"grant": "client_credentials"}}, "`client_credentials` needs"),
        ({"oauth_client": {"redirect_uri": "http://localhost:1/back"}}, "`redirect_uri` needs"),
    ],
)
def test_half_a_setting_is_refused(keys, message):
    with pytest.raises(BrokerError, match=message):
        validate(Upstream, {"url": "https://a.example/mcp", "oauth": "shared"} | keys)


@contextmanager
def at_a_terminal(folder, server, *arguments, who="owner"):
    """Yields the address at which the browser ends, the keyboard, and the file of what the command said."""
    said, (reading, writing) = folder / "said", os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w", buffering=1) as keyboard, said.open("w") as out:
        arguments = ["upstream", *arguments, "--root", folder / "workspace"]
        command = harness.start_broker(arguments, stdin=stdin, stdout=out, stderr=out)
        try:
            eventually(lambda: "paste" in said.read_text() or command.poll() is not None, 60)
            yield (
                server.visit(re.search("^http.*", said.read_text(), re.MULTILINE)[0], who=who),
                keyboard,
                said,
            )
            assert command.wait(60) == 0, said.read_text()
        finally:
            command.kill()


def test_the_owner_logs_in_and_out_with_no_host(tmp_path, server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        back = f"http://127.0.0.1:{free.getsockname()[1]}/{{issuer_hash}}/back"
    harness.write_workspace(root := tmp_path / "workspace", table(server, f'redirect_uri = "{back}"'))
    with at_a_terminal(tmp_path, server, "login", "s") as (ended_at, _, said):
        assert "close this page" in httpx2.get(ended_at, trust_env=False).text
    assert "logged in to `s`, with the scopes read\nNext: broker upstream accept s" in said.read_text()
    assert upstream_cli(root, "logout", "s").exit_code == 0
    assert "broker upstream login s" in upstream_cli(root, "diff").stderr


async def test_a_server_is_added_with_the_browser_on_another_machine(tmp_path, server):
    adding = ["add", "s", "--url", server.url, "--oauth", "--band", "standard"]
    with at_a_terminal(tmp_path, server, *adding) as (ended_at, keyboard, said):
        keyboard.write(f"a slip\n {ended_at}\r\ny\n")
    assert "not where this login ended" in said.read_text()
    async with local_host(tmp_path) as host:
        assert (await (await host.agent(["s.*"])).call("s.tell")).status == "succeeded"


def test_a_server_that_offers_oauth_says_so(tmp_path, server):
    assert "`add --oauth`" in upstream_cli(tmp_path, "add", "s", "--url", server.url, "--yes").stderr
