"""No client can use up the host's memory, its loop or its files."""

import asyncio
import gc
import resource
import time
import tracemalloc
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from uuid import uuid4

import psutil
import pytest
from msgspec import Struct, structs

from broker.api import exchange, shares
from broker.arguments.schemas import Arguments
from broker.cli.server import serving
from broker.domain.errors import Failure, OutcomeUnknown
from broker.gate.tool import Parsed, define
from tests.harness import local_host
from tests.promise.hosts import ForkedHost
from tests.promise.test_bounds import bounds
from tests.wire import Wire, reply

pytestmark = pytest.mark.anyio

MB = 1_000_000
LARGE = 7 * MB
"""More than the kernel takes from a writer whose peer does not read."""


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


class Ask(Struct, forbid_unknown_fields=True):
    text: str = ""
    size: int = 0
    fault: str = ""


class Told(Struct):
    text: str


def act(_, asked):
    if asked.fault == "crash":
        raise ValueError
    if asked.fault:
        try:
            raise KeyError
        except KeyError as cause:
            raise (Failure if asked.fault == "failure" else OutcomeUnknown)("no", "it went wrong") from cause
    return Told("x" * asked.size)


class Scene:
    """A host that serves on the test's own loop, so its clients run in threads."""

    def __init__(self):
        self.go, self.loads, self.wires = asyncio.Event(), [], []
        self.go.set()
        now = define("t.now", "Answer at once.", Ask, Told, discloses=True, begin=act)
        choices = {"text": {"anyOf": [{"type": "integer"}, {"type": "array"}]}}
        schema = Arguments({"type": "object", "properties": choices})
        self.tools = [
            now,
            define("t.later", "Answer later.", Ask, Told, discloses=True, work=self._work),
            define("t.risk", "Wait for a person.", Ask, Told, band="elevated", begin=act),
            define("u.other", "Is not granted.", Ask, Told, begin=act),
            replace(
                now,
                spec=structs.replace(now.spec, id="t.schema"),
                parse=lambda sent: Parsed(schema.parse(sent), {}),
            ),
        ]

    async def _work(self, work, asked):
        await self.go.wait()
        return act(work, asked)

    async def wire(self):
        credential = self.local.new_file()
        client_id = (await self.local.act("enroll", name=uuid4().hex, credential_file=credential))[
            "client_id"
        ]
        agent = await self.local.agent(["t.*"], client_id=client_id, size=10**10)
        self.wires.append(Wire(self.url, self.local.workspace.certificate, credential, agent.grant_id))
        return self.wires[-1]

    async def stored(self, wire, size=LARGE):
        operation_id = uuid4()
        assert (await ask(wire, wire.execute("t.later", {"size": size}, operation_id)))[0] == 200
        return operation_id


@asynccontextmanager
async def scene(folder, **limits):
    it = Scene()
    async with (
        local_host(folder, config=bounds(**limits), tools=it.tools) as it.local,
        serving(it.local.host, 0, http_mcp=True) as it.url,
    ):
        load = it.local.store.operations.result
        it.local.store.operations.result = lambda key: it.loads.append(key) or load(key)
        try:
            yield it
        finally:
            for wire in it.wires:
                wire.__exit__()


async def ask(wire, request):
    return await asyncio.to_thread(lambda: reply(wire.send(request)))


async def send(wire, requests):
    return await asyncio.to_thread(lambda: [wire.send(request) for request in requests])


async def until(probe):
    async with asyncio.timeout(30):
        while not probe():
            await asyncio.sleep(0.01)


async def test_no_kind_of_refusal_leaves_its_request_for_the_collector(tmp_path, caplog):
    caplog.set_level("CRITICAL")  # pytest would keep each logged traceback.
    text = "x" * (MB // 2)
    calls = {
        "unknown argument": ("t.now", {"stray": text}),
        "wrong type": ("t.now", {"size": text}),
        "against a schema": ("t.schema", {"text": text}),
        "unknown tool": ("t.none", {"text": text}),
        "denied": ("u.other", {"text": text}),
        "too large": ("t.now", {"text": text * 3}),
        "not a number": ("t.now", {"text": text, "size": float("nan")}),
        **{f"{fault} at once": ("t.now", {"text": text, "fault": fault}) for fault in ("failure", "crash")},
        **{f"{f} later": ("t.later", {"text": text, "fault": f}) for f in ("failure", "unknown", "crash")},
    }
    async with scene(tmp_path, refusal_burst=10**6) as it:
        wire, kept = await it.wire(), {}
        requests = {}
        for name, (tool, arguments) in calls.items():
            requests[name] = partial(wire.execute, tool, arguments)
            requests[f"{name}, /mcp"] = partial(wire.mcp, tool.replace(".", "_"), arguments)
            requests[f"{name}, SDK"] = partial(wire.mcp, tool.replace(".", "_"), arguments, plain=False)
        for path in ("/v1/execute", "/v1/owner", "/mcp"):
            for body in (f'["{text}",]', f'["{text}"]', f'{{"jsonrpc":"2.0","id":1,"method":"{text}"}}'):
                requests[f"{path} {body[-4:]}"] = partial(wire.post, path, body.encode())
        connection = await asyncio.to_thread(wire.connect)

        def exchange_all(*made):
            for request in made:
                connection.sendall(request())
                reply(connection)

        small = partial(wire.execute, "t.now", {})
        await asyncio.to_thread(exchange_all, requests["denied, SDK"], small)
        await (archiving := it.local.host.mover._moving).acquire()  # Or the batch that it holds would count.
        gc.disable()
        tracemalloc.start()
        try:
            for name, request in requests.items():
                before = tracemalloc.get_traced_memory()[0]
                await asyncio.to_thread(exchange_all, request, request, small)
                it.local.receipts.clear()
                kept[name] = tracemalloc.get_traced_memory()[0] - before
        finally:
            tracemalloc.stop()
            gc.enable()
            archiving.release()
        assert not (left := [name for name, size in kept.items() if size > len(text)]), "; ".join(left)


READS = {
    "inspect": lambda wire, operation_id: wire.inspect(operation_id),
    "replay": lambda wire, operation_id: wire.execute("t.later", {"size": LARGE}, operation_id),
    "mcp": lambda wire, operation_id: wire.mcp("broker_inspect", {"operation_id": str(operation_id)}),
    "sdk": lambda wire, id_: wire.mcp("broker_inspect", {"operation_id": str(id_)}, plain=False),
}


@pytest.mark.parametrize("way", READS)
async def test_a_result_is_not_loaded_without_room_and_the_room_of_others_stays_free(tmp_path, way):
    async with scene(tmp_path, buffered_bytes_per_client=10 * MB, buffered_bytes=30 * MB) as it:
        stalled, honest = await it.wire(), await it.wire()
        unread, wanted = await it.stored(stalled), await it.stored(honest)
        await send(stalled, [READS[way](stalled, unread)] * 8)
        await until(lambda: it.loads)
        replies = await asyncio.gather(*(ask(honest, READS[way](honest, wanted)) for _ in range(3)))
        assert [(status, len(body) > LARGE) for status, body in replies] == [(200, True)] * 3
        assert [key[1] for key in it.loads].count(str(unread)) == 1


async def test_waiters_that_wake_together_take_turns_and_all_clients_share_one_bound(tmp_path):
    async with scene(tmp_path, buffered_bytes=15 * MB, open_requests_per_client=5) as it:
        wires, operation_id = [await it.wire() for _ in range(2)], uuid4()
        it.go.clear()
        waiting = []
        for wire in wires:
            waiting += await send(wire, [wire.execute("t.later", {"size": LARGE}, operation_id)] * 5)
        await until(lambda: len(it.local.gate.running) == 2)
        tracemalloc.start()
        try:
            it.go.set()
            await until(lambda: not it.local.gate.running)
            await asyncio.sleep(0.3)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert 2 * LARGE < held < 4 * LARGE  # Two replies, each in a buffer half as large again.
        for wire in wires:
            assert (await ask(wire, wire.execute("t.now", {})))[0] == 429, "unsent replies are open"
        for wire in wires:
            wire.__exit__()


async def test_pipelined_requests_load_one_result_at_a_time_and_all_are_answered(tmp_path):
    async with scene(tmp_path) as it:
        wire = await it.wire()
        (connection,) = await send(wire, [wire.inspect(await it.stored(wire)) * 3])
        await until(lambda: it.loads)
        await asyncio.sleep(0.2)
        assert len(it.loads) == 1

        def read_all():
            size = 0
            while size < 3 * LARGE:
                size += len(chunk := connection.recv(MB))
                assert chunk

        await asyncio.to_thread(read_all)


async def test_whoever_stalls_or_sends_without_end_is_dropped_and_the_room_returns(tmp_path):
    async with scene(tmp_path, stall_s=1, buffered_bytes_per_client=MB) as it:
        wire, connections = await it.wire(), it.local.host.connections
        inspect, large = wire.inspect(await it.stored(wire)), wire.execute("t.now", {"text": "x" * 500_000})
        wire.__exit__()
        rude = [
            large[:-1],
            wire.mcp("t_now", {})[:-1],
            inspect,
            b"GET /v1/info HTTP/1.1\r\n\r\n" * 300,
            b"GET /v1/info HTTP/1.1\r\nlong: " + b"x" * 70_000,
        ]
        await send(wire, rude)
        await until(lambda: not connections.open)
        assert (await ask(wire, large))[0] == 200
        assert len((await ask(wire, inspect))[1]) > LARGE


async def test_a_body_waits_for_room_and_holds_up_no_other_client(tmp_path):
    async with scene(tmp_path, buffered_bytes_per_client=MB // 2) as it:
        slow, other, arguments = await it.wire(), await it.wire(), {"text": "x" * 100_000}
        first = slow.execute("t.now", arguments)
        (unfinished,) = await send(slow, [first[:-1]])
        second = asyncio.create_task(ask(slow, slow.execute("t.now", arguments)))
        assert (await ask(other, other.execute("t.now", arguments)))[0] == 200
        assert not (await asyncio.wait([second], timeout=0.2))[0]
        unfinished.sendall(first[-1:])
        assert (await second)[0] == 200


@pytest.mark.parametrize("path", ["/v1/execute", "/mcp"])
async def test_parsing_counts_as_refusal_time(tmp_path, monkeypatch, path):
    async with scene(tmp_path, refusal_time_s=1) as it:
        noisy, quiet = await it.wire(), await it.wire()
        monkeypatch.setattr(exchange, "monotonic", partial(next, iter([n * 0.4 for n in range(100)])))
        statuses = [(await ask(noisy, noisy.post(path, b"[1,]")))[0] for _ in range(3)]
        assert statuses == [400, 400, 429]
        assert (await ask(noisy, noisy.execute("t.now", {})))[0] == 429
        assert (await ask(quiet, quiet.execute("t.now", {})))[0] == 200


async def test_free_requests_are_repaid_by_waiting_and_admitted_calls_are_not(tmp_path, monkeypatch):
    async with scene(tmp_path) as it:
        noisy, quiet, now = await it.wire(), await it.wire(), [time.monotonic()]
        monkeypatch.setattr(shares, "monotonic", lambda: now[0])
        monkeypatch.setattr(exchange, "thread_time", partial(next, iter([n * 0.004 for n in range(10**4)])))
        for wire in (noisy, quiet) * 10:
            assert (await ask(wire, wire.execute("t.now", {})))[0] == 200

        async def read_freely():
            for _ in range(10):
                assert (await ask(noisy, noisy.post("/v1/ledger", {})))[0] == 200

        reading = asyncio.create_task(read_freely())
        assert not (await asyncio.wait([reading], timeout=0.5))[0]
        assert (await ask(quiet, quiet.execute("t.now", {})))[0] == 200
        monkeypatch.undo()
        await reading


def test_the_soft_limit_on_files_is_raised(tmp_path):
    host = ForkedHost(tmp_path)
    host.start(prepare=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 900)))
    try:
        agent = host.agent(["world.*"])
        with Wire.of(host, agent) as wire:
            for _ in range(300):
                wire.connect(tls=False)
            host.owner.close()
            host.act("status")
            assert psutil.Process(host.process.pid).num_fds() > 300
    finally:
        host.__exit__()


def test_under_a_hard_limit_the_owner_other_clients_and_the_archive_still_get_in(tmp_path):
    host = ForkedHost(tmp_path)
    host.start(prepare=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128)))
    try:
        noisy, quiet = host.agent(["world.*"]), host.agent()
        held = noisy.call("world.risk", {"key": "a"})
        with Wire.of(host, noisy) as wire:
            for _ in range(150):
                last = wire.send(wire.inspect(held.operation_id, 60))
            assert b"already has 32 requests open" in reply(last)[1]
            for _ in range(150):
                wire.connect(tls=False)
            host.owner.close()
            assert quiet.call("tasks.discover").status == "succeeded"
            assert host.act("status")["archive"]["problem"] is None
    finally:
        host.__exit__()
    assert "open files" not in host.log.read_text()
    host.verify()
