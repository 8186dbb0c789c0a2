"""Requests that make no operation are recorded in summary."""

import asyncio
from http.client import HTTPConnection
from urllib.parse import urlsplit

import msgspec
import pytest

from broker.domain.actors import Actor
from broker.domain.errors import Refusal
from broker.host.refusals import MAX_GROUPS
from tests.harness import HostProcess, local_host
from tests.wire import Wire, reply


def test_every_way_in_counts_each_refusal_once_and_keeps_none_of_the_callers_text(tmp_path):
    with HostProcess(tmp_path, "--http-mcp") as host:
        agent = host.agent()
        with Wire.of(host, agent) as wire:
            token, rpc = wire.token, {"jsonrpc": "2.0", "id": 1}
            requests = [
                wire.execute("hush" * 20, {}),
                wire.execute("tasks.discover", {"hush": 1}),
                wire.post("/v1/execute", b"hush"),
                wire.post("/hush", {}),
                *(wire.mcp(name, {}, plain=plain) for name in ("no_such", token) for plain in (True, False)),
                wire.mcp("experiments_save", {"hush": 1}),
                wire.post("/mcp", rpc | {"method": "tools/call", "params": {"hush": 1}}),
                wire.post("/mcp", rpc | {"method": "hush"}),
                wire.post("/mcp", rpc | {"method": "ping"}).replace(b"type: application/json", b"type: hush"),
                wire.post("/mcp", rpc | {"method": "ping"}),
                wire.mcp("broker_readiness", {}),
            ]
            wire.token = "hush"
            for request in [*requests, wire.execute("tasks.discover", {}), wire.mcp("tasks_discover", {})]:
                reply(wire.send(request))
        pages = HTTPConnection(urlsplit(host.act("open_workbench", link_sha256="0" * 64)["url"]).netloc)
        for path, status in ("/sign-in/hush", 401), ("/inbox", 401), ("/sign-in", 401), ("/favicon.ico", 200):
            pages.request("GET", path)
            response = pages.getresponse()
            assert (response.status, bool(response.read())) == (status, True)
        pages.request("POST", "/sign-in", headers={"origin": "http://hush.test"})
        assert pages.getresponse().status == 403
        pages.close()
    rows = host.sql("SELECT via, code, client, requests, tools, addresses FROM refusals ORDER BY ALL")
    assert [row.pop("addresses") for row in rows] == [["127.0.0.1"]] * len(rows)
    assert [tuple(row.values()) for row in rows] == [
        ("api", "invalid_request", "agent", 2, []),
        ("api", "not_found", None, 1, []),
        ("api", "unauthenticated", None, 1, []),
        ("api", "unknown_tool", "agent", 1, []),
        ("mcp", "invalid_request", "agent", 4, []),
        ("mcp", "unauthenticated", None, 1, []),
        ("mcp", "unknown_tool", "agent", 4, ["no_such"]),
        ("workbench", "unauthenticated", None, 2, []),
        ("workbench", "wrong_origin", None, 1, []),
    ]
    assert host.sql("SELECT body FROM receipts WHERE regexp_matches(body, 'hush|brk_')") == []


@pytest.mark.anyio
async def test_a_flood_makes_one_small_receipt_in_an_interval_and_quiet_makes_none(tmp_path):
    async with local_host(tmp_path, config="[bounds]\nrefusal_summary_s = 1") as host:
        for n in range(5000):
            scope = {"state": {}, "path": "/v1/execute", "client": (f"127.0.{n // 250}.{n % 250}", 1)}
            refusal = Refusal("unknown_tool", f"there is no tool `{n:048}`")
            host.host.refusals.count(scope, refusal, Actor("client", f"{n % 100:036}"))
        host.host.refusals.count(scope, Refusal("unauthenticated", ""))
        assert host.receipts == []
        await asyncio.sleep(1.1)
        (summary,) = host.receipts
        *clients, others, strangers = summary.detail.refused
        assert (len(clients), others.caller, strangers.caller) == (MAX_GROUPS, "others", None)
        assert sum(group.count for group in summary.detail.refused) == 5001
        assert len(msgspec.json.encode(summary)) < 20_000
    assert [receipt.detail.event for receipt in host.receipts] == ["refused", "stopped"]
