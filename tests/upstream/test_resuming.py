"""A server whose event streams can be resumed. What befalls the resumption says nothing of the call."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest

from tests.upstream.support import JsonHandler, governed

pytestmark = pytest.mark.anyio


class Handler(JsonHandler):
    def call(self, request):
        self.server.calls += 1
        if self.server.resumption == "unreachable":
            self.server.shutdown()
            self.server.socket.close()
        self.reply(200, "text/event-stream", "id: 1\nretry: 10\ndata:\n\n")

    def do_GET(self):
        self.reply(self.server.resumption)


@contextmanager
def resumable(resumption):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.resumption = 0, resumption
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.mark.parametrize("resumption", ["unreachable", 401, 404])
async def test_a_call_whose_answer_cannot_be_resumed_is_unknown(tmp_path, resumption):
    with resumable(resumption) as server:
        config = f'[upstreams.s]\nurl = "http://127.0.0.1:{server.server_port}/mcp"\nband = "standard"'
        async with governed(tmp_path, config) as (_, agent):
            assert (await agent.call("s.act")).status == "unknown"
    assert server.calls == 1
