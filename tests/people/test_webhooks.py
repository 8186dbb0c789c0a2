import asyncio
import json
import threading
import time
from base64 import b64encode
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import standardwebhooks

from broker.domain.errors import SetupError
from broker.people import webhooks
from tests.people.support import APPEND, CLAIM, QUESTION, TOOLS, Stage, answer

pytestmark = pytest.mark.anyio

SECRET = "whsec_" + b64encode(b"thirty-two bytes of test secret!").decode()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        message = standardwebhooks.Webhook(SECRET).verify(body, dict(self.headers))
        status, self.server.last = self.server.status, (body, dict(self.headers))
        self.server.received.append({**message, "id": self.headers["webhook-id"], "path": self.path})
        if status is None:
            self.server.done.wait(30)
            return
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.send_header("retry-after", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.status, server.done = [], 204, threading.Event()
        server.retry_after = ""
        server.config = hook(f"http://127.0.0.1:{server.server_port}/private-path")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def stage(tmp_path):
    (tmp_path / "hook.key").write_text(SECRET + "\r\n", "utf-8-sig")
    return Stage(tmp_path)


def hook(url):
    return f'[[webhooks]]\nurl = "{url}"\nsecret = {{ file = "../hook.key" }}\n'


async def until(probe):
    async with asyncio.timeout(20):
        while not probe():
            await asyncio.sleep(0.005)


def health(host):
    return host.host.health()["webhooks"]


def backlog(host, name):
    return health(host)["endpoints"][0][name]


def skip_ahead(host, seconds):
    host.time.advance(seconds)
    host.store.signals.send(webhooks.QUEUED)


async def test_a_signed_message_tells_when_something_waits_and_when_it_is_handled(stage, receiver):
    public = '[workbench]\npublic_url = "https://broker.example/"\n'
    async with stage.open(receiver.config + public) as host:
        await stage.add_people(host)
        agent = await host.agent(TOOLS, on_behalf_of="ada")
        call = await agent.call("shop.refund", {"amount": 987654321987})
        await host.resolve(agent, call, "deny", person="bo", reason="typed by a person")
        asked = await agent.call(
            "people.ask_question", {"prompt": "typed by an agent", "allow_freeform": True}
        )
        await answer(host, agent, asked, "ada", text="typed by a person")
        await until(lambda: backlog(host, "queued") == 0)
        assert health(host)["problem"] is None
    types = ["approval.waiting", "approval.denied", "question.waiting", "question.answered"]
    assert [message["type"] for message in receiver.received] == types
    waiting, denied = (message["data"] for message in receiver.received[:2])
    assert waiting["url"] == f"https://broker.example/inbox/{agent.client_id}/{call.operation_id}"
    assert (waiting["for_people"], denied["by"]) == (["ada", "bo", "cy"], "person:bo")
    assert not any(text in json.dumps(receiver.received) for text in ("typed by", "987654321987"))


async def test_a_message_is_retried_with_back_off_across_a_restart_and_the_owner_is_shown(stage, receiver):
    receiver.status = 307
    async with stage.open(receiver.config) as host:
        agent, at = await host.agent(TOOLS), {"session_id": "kept"}
        await agent.call("people.ask_question", QUESTION)
        await agent.result("agent_conversation.claim", at | CLAIM)
        await until(lambda: backlog(host, "retrying"))
        problem = (await host.act("status"))["webhooks"]["problem"]
        assert "1 being retried; last error: HTTP 307" in problem
        assert "private-path" not in json.dumps(health(host))
    async with stage.open(receiver.config) as host:
        agent.gate = host.gate
        assert (await agent.result("agent_conversation.append", at | APPEND))["seq"] == 2
        queue = host.host.webhooks.receivers[0].queue
        for attempts, pause_s in enumerate(webhooks.RETRY_AFTER_S, 1):
            assert len(receiver.received) == attempts
            assert host.clock.after(0.79 * pause_s) < queue.first().due_at <= host.clock.after(pause_s)
            skip_ahead(host, pause_s)
            await until(lambda n=attempts: not queue.first() or queue.first().attempts > n)
        assert "1 given up on" in health(host)["problem"]
        receiver.status = 200
        assert await host.act("retry_webhooks") == {"messages": 1}
        await until(lambda: backlog(host, "queued") == 0)
        assert health(host)["problem"] is None
    waiting = [(m["id"], m["path"]) for m in receiver.received if m["type"] == "question.waiting"]
    assert waiting == [(receiver.received[0]["id"], "/private-path")] * (len(webhooks.RETRY_AFTER_S) + 2)


async def test_a_receiver_that_hangs_holds_up_no_call_and_its_queue_is_bounded(stage, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "QUEUE_LIMIT", 3)
    monkeypatch.setattr(webhooks, "TIMEOUT_S", 0.05)
    receiver.status = None
    async with stage.open(receiver.config) as host:
        agent = await host.agent(TOOLS)
        for amount in range(5):
            assert (await agent.call("shop.close", {"amount": amount})).status == "pending_approval"
        await until(lambda: backlog(host, "retrying") == 3)
        assert "2 dropped from a full queue; last error: no reply" in health(host)["problem"]
        assert await host.act("retry_webhooks", discard=True) == {"messages": 3}
        assert (backlog(host, "queued"), health(host)["problem"]) == (0, None)


@pytest.mark.parametrize("secret", ["whsec_c2hvcnQ=", "whsec_" + "not base64! " * 8, "whsec_" + "é" * 40])
async def test_a_weak_or_malformed_secret_stops_the_host(stage, receiver, secret):
    (stage.folder / "hook.key").write_text(secret, "utf-8")
    with pytest.raises(SetupError, match=r"webhook 1 .* the secret is not"):
        async with stage.open(receiver.config):
            pass


async def test_a_receiver_that_is_gone_is_sent_nothing_more_until_the_owner_says_so(stage, receiver):
    receiver.status = 410
    async with stage.open(receiver.config) as host:
        await (await host.agent(TOOLS)).call("shop.close", {"amount": 1})
        await until(lambda: "it answered HTTP 410" in (health(host)["problem"] or ""))
    receiver.status = 204
    async with stage.open(receiver.config) as host:
        await (await host.agent(TOOLS)).call("shop.close", {"amount": 2})
        skip_ahead(host, 60)
        await asyncio.sleep(0.1)
        assert len(receiver.received) == 1
        await host.act("retry_webhooks")
        await until(lambda: backlog(host, "queued") == 0)
        assert health(host)["problem"] is None


@pytest.mark.parametrize(
    ("header", "pause_s"), [("120", 120), (None, 120), ("9" * 30, 86_400), ("soon", 1), ("-5", 1)]
)
async def test_retry_after_is_honoured(stage, receiver, header, pause_s):
    receiver.status = 429
    async with stage.open(receiver.config) as host:
        agent = await host.agent(TOOLS)
        receiver.retry_after = header or formatdate(time.time() + pause_s, usegmt=True)
        await agent.call("shop.close", {"amount": 1})
        await until(lambda: backlog(host, "retrying"))
        due_at = host.host.webhooks.receivers[0].queue.first().due_at
        assert host.clock.after(0.79 * pause_s) < due_at <= host.clock.after(pause_s)
        if pause_s == 120:  # It holds back other messages too.
            receiver.status = 204
            await agent.call("shop.close", {"amount": 2})
            await asyncio.sleep(0.1)
            assert len(receiver.received) == 1
            skip_ahead(host, pause_s)
            await until(lambda: backlog(host, "queued") == 0)


async def test_while_a_secret_is_replaced_a_message_verifies_with_either(stage, receiver):
    new = "whsec_" + b64encode(b"another thirty-two bytes, secret").decode()
    (stage.folder / "new.key").write_text(new)
    config = receiver.config.replace("secret =", 'secret = { file = "../new.key" }\nprevious_secret =')
    async with stage.open(config) as host:
        await (await host.agent(TOOLS)).call("shop.close", {"amount": 1})
        await until(lambda: receiver.received)
    for secret in (new, SECRET):
        assert standardwebhooks.Webhook(secret).verify(*receiver.last)["type"] == "approval.waiting"
