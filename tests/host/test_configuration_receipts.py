"""The record holds the configuration in force, whenever it differs, and none of its secrets."""

import json
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.audit.scribe import query
from tests.harness import local_host

pytestmark = pytest.mark.anyio

LATER = "SELECT actor, setting, before, after FROM configuration_changes WHERE seq > 1"
SHOWN = [
    "npx",
    "-y",
    "@acme/server@1.2",
    "/srv/data",
    "run",
    "main.py",
    "--region",
    "eu",
    "--port=80",
    "http://127.0.0.1:9/mcp",
]
SECRET = [
    ["hush"],
    ["--token", "hush"],
    ["--password", "-hush"],
    ["--password", "/hush"],
    ["--odd", "hush"],
    ["--odd=hush"],
    ["-phush"],
    ["-e", "KEY=hush"],
    ["hush=="],
    ["--header", "X-Odd: hush"],
    ["-c", "/bin/server --token hush"],
    ["postgres://me:hush@127.0.0.1/db"],
    ["postgres://hush:1/2@127.0.0.1/db"],
    ["-y", "http://127.0.0.1:9/s/hush-1/mcp"],
]


async def test_only_what_came_into_force_is_recorded_and_only_when_it_differs(tmp_path):
    config = '[upstreams.old]\nurl = "http://127.0.0.1:9/mcp"\n'
    for text in (config, f"# a comment\n{config}[bounds]\nwait_s = 60"):
        async with local_host(tmp_path, config=text) as host:
            await host.act("reload_tools")
    assert query(host.workspace, "SELECT count(*) FROM receipts WHERE event = 'configured'") == [(1,)]
    async with local_host(tmp_path) as host:
        waits = '[bounds]\nwait_s = 5\n[external.a.b]\nband = "critical"\n'
        host.workspace.config.write_text(f"{config}include_tools = []\n{waits}")
        await host.act("reload_tools")
        await host.act("remove_upstream", name="old")
    async with local_host(tmp_path):
        pass
    assert query(host.workspace, f"{LATER} AND NOT regexp_matches(setting, 'timeout_s|oauth')") == [
        ("owner", 'external."a.b".band', None, "critical"),
        ("owner", "upstreams.old.url", "http://127.0.0.1:9/mcp", None),
        ("host", "bounds.wait_s", "60", "5"),
    ]


async def test_a_change_of_a_secret_shows_and_the_secret_does_not(tmp_path, monkeypatch):
    key = Ed25519PrivateKey.generate().public_key()
    monkeypatch.setenv("PUBLIC", key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode())
    monkeypatch.setenv("HOOK", "whsec_" + "hush" * 8)
    config = "".join(
        f"[upstreams.u{n}]\ncommand = {json.dumps(['server', *words])}\n" for n, words in enumerate(SECRET)
    )
    config += f"""
        [upstreams.plain]
        command = {json.dumps(SHOWN)}
        env = {{ ODD = "hush", LOG_LEVEL = "debug", KEY = {{ file = "key.txt" }} }}
        [upstreams.remote]
        url = "http://127.0.0.1:9/mcp?k=hush"
        headers = {{ X-Odd = "hush", Authorization = {{ env = "KEY", prefix = "Bearer " }} }}
        [front_ends.public]
        key = {{ env = "PUBLIC" }}
        [front_ends.shared]
        algorithm = "HS256"
        key = {{ env = "SHARED" }}
        [[webhooks]]
        url = "http://127.0.0.1:9/services/T0/hush"
        secret = {{ env = "HOOK" }}
    """
    for secret in ("hush", "hush2"):
        monkeypatch.setenv("SHARED", secret * 8)
        async with local_host(tmp_path, config=config.replace("hush", secret)) as host:
            pass
    assert query(host.workspace, "SELECT body FROM receipts WHERE contains(body, 'hush')") == []
    assert {setting for _, setting, *_ in query(host.workspace, LATER)} == {
        *(f"upstreams.u{n}.command" for n in range(len(SECRET))),
        *("upstreams.plain.env.ODD", "upstreams.remote.url", "upstreams.remote.headers.X-Odd"),
        *("front_ends.shared.key_fingerprint", "webhooks.0.url"),
    }
    settings = dict(query(host.workspace, "SELECT setting, after FROM configuration_changes"))
    assert json.loads(settings["upstreams.plain.command"]) == SHOWN
    assert settings["webhooks.0.url"].startswith("http://127.0.0.1:9/<hidden ")
    der = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    expected = {
        "upstreams.plain.env.LOG_LEVEL": "debug",
        "upstreams.plain.env.KEY": "<file key.txt>",
        "upstreams.remote.headers.Authorization": "Bearer <env KEY>",
        "webhooks.0.secret": "<env HOOK>",
        "front_ends.public.key_fingerprint": sha256(der).hexdigest(),
    }
    assert {name: settings[name] for name in expected} == expected
