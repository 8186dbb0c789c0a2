"""A server that says too much takes neither the loop nor the memory."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from broker.domain.actors import Actor
from broker.domain.requests import ExecuteRequest
from broker.mcp import results
from broker.mcp.local import LocalBackend
from broker.upstream.address import Scrubber
from broker.upstream.pacing import Pace
from broker.upstream.stdio import Lines
from tests.upstream.support import JsonHandler, Scripted, governed

pytestmark = pytest.mark.anyio

SECRET = 'hun/ter2-é"9f8e7d'
NOTICE = '{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":1}}'
PING = '{"jsonrpc":"2.0","id":7,"method":"ping"}'
CHANGED = '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'


class Handler(JsonHandler):
    def call(self, request):
        arguments = request["params"]["arguments"]
        rows = ",".join(['{"n":1}'] * arguments.get("rows", 0) + [json.dumps(SECRET)])
        result = f'{{"content":[],"structuredContent":{{"rows":[{rows}]}}}}'
        answer = f'{{"jsonrpc":"2.0","id":{request["id"]},"result":{result}}}'
        if self.path == "/json":
            self.reply(200, "application/json", answer)
        else:
            self.reply(200, "text/event-stream", f"data: {NOTICE}\n\n" * arguments.get("events", 0))
            self.wfile.write(f"data: {answer}\r\n\r\n".encode())


@contextmanager
def serving(transport, folder, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    if transport == "stdio":
        yield Scripted(folder / "s").table(more='band = "standard"\nenv = { TOKEN = { env = "TOKEN" } }')
        return
    monkeypatch.setattr(Handler, "do_GET", lambda self: self.reply(405), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr("broker.upstream.address.Scrubber", lambda _: Scrubber([SECRET]))
        try:
            url = f"http://127.0.0.1:{server.server_port}/{transport}"
            yield f'[upstreams.s]\nurl = "{url}"\nband = "standard"'
        finally:
            server.shutdown()


async def most_in_one_turn(seen, call):
    """How far `seen` grows at most before another task gets to run."""
    most, task = 0, asyncio.create_task(call)
    while not task.done():
        before = len(seen)
        await asyncio.sleep(0)
        most = max(most, len(seen) - before)
    assert task.result().status == "succeeded"
    return most


async def test_others_run_between_the_lines_of_a_flood(tmp_path, monkeypatch):
    seen, receive = [], Lines.data_received
    monkeypatch.setattr(Lines, "data_received", lambda *given: (seen.append(1), receive(*given)))
    async with governed(tmp_path, Scripted(tmp_path / "s").table()) as (_, agent):
        for on, line in [("stderr", ""), *(("stdout", line) for line in ("", "junk", NOTICE, PING, CHANGED))]:
            flood = {"do": "chatter", "on": on, "line": line, "lines": 3000}
            assert await most_in_one_turn(seen, agent.call("s.act", flood)) < 2000
    assert len(seen) > 15_000


async def test_every_event_of_a_stream_is_paid_for(tmp_path, monkeypatch):
    spent = []

    async def spend(_, cost_s):
        spent.append(cost_s)

    monkeypatch.setattr(Pace, "spend", spend)
    with serving("events", tmp_path, monkeypatch) as config:
        async with governed(tmp_path, config) as (_, agent):
            await agent.result("s.act", {"events": 500})
    assert 500 * 100e-6 < sum(spent) < 500 * 300e-6


@pytest.mark.parametrize("transport", ["stdio", "json", "events"])
async def test_many_rows_reach_an_mcp_client_masked_and_never_as_objects(tmp_path, monkeypatch, transport):
    monkeypatch.setattr("broker.upstream.pacing._SHARE", 100)
    with serving(transport, tmp_path, monkeypatch) as config:
        async with governed(tmp_path, config) as (host, agent):
            await agent.result("s.act")
            body = {"request_id": "1" * 32, "grant_id": agent.grant_id, "tool": "s.act"}
            request = msgspec.convert(body | {"arguments": {"do": "rows", "rows": 100_000}}, ExecuteRequest)
            tracemalloc.start()
            operation = await LocalBackend(host.gate, Actor("client", agent.client_id)).execute(request)
            sent = msgspec.json.encode(results.outcome(operation, "2025-11-25"))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert json.loads(sent)["structuredContent"] == {"rows": [{"n": 1}] * 100_000 + ["[secret]"]}
    assert peak < 15_000_000  # One tree of these rows takes 19 MB.


async def test_large_content_is_checked_and_may_report_an_error(tmp_path):
    blocks = [{"type": "text", "text": "no stock"}] * 10 + [{"type": "text", "text": "x" * 300_000}]
    async with governed(tmp_path, Scripted(tmp_path / "s").table()) as (_, agent):
        error = {"content": blocks, "isError": True}
        failed = await agent.call("s.act", {"do": "return", "result": error})
        assert (failed.status, failed.result, failed.error.message[:8]) == ("failed", error, "no stock")
        for content in ([*blocks, 1], "x" * 300_000):
            assert (
                await agent.call("s.act", {"do": "return", "result": {"content": content}})
            ).status == "unknown"


TEXTS = st.lists(
    st.sampled_from([SECRET, "471147", "a/b/c", "\\", '"', ",", "\n", "u", "😀"]), max_size=4
).map("".join)
VALUES = st.recursive(
    TEXTS | st.sampled_from([471147, -471147, 4711470, 0.471147, 471147.5, 1e-7, None]),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=8,
)


@given(VALUES, st.booleans(), st.booleans(), st.integers(0, 300))
@example("a/b/c", False, True, 0)
@example({SECRET: 471147}, True, False, 249)
def test_text_is_masked_as_its_value_would_be(value, in_ascii, escape_slashes, padding):
    scrubber, value = Scrubber([SECRET, "471147", "a/b/c"]), [*[1] * padding, value]
    text = json.dumps(value, ensure_ascii=in_ascii).replace("/", "\\/" if escape_slashes else "/")
    assert json.loads(asyncio.run(scrubber.encoded(text.encode(), Pace()))) == scrubber.value(value)
