"""A closed-loop HTTP/1.1 load generator, lean enough that the server is what it measures."""

import asyncio
import ssl
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import httptools
import uvloop


@dataclass
class Load:
    seconds: float
    latencies_s: list[float]

    @property
    def rate(self) -> float:
        return len(self.latencies_s) / self.seconds

    @property
    def median_ms(self) -> float:
        return statistics.median(self.latencies_s) * 1000


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._body = b""

    def connection_made(self, transport) -> None:
        self.transport = transport

    def ask(self, request: bytes) -> asyncio.Future:
        self._reply, self._body = asyncio.get_running_loop().create_future(), b""
        self.transport.write(request)
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._reply.set_result(self._body)


def post_load(
    url: str,
    body: Callable[[], bytes],
    expect: bytes,
    *,
    connections: int,
    seconds: float,
    headers: dict[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
) -> Load:
    """Each connection posts `body()` again as soon as it is answered. Every reply must hold `expect`."""
    target = urlsplit(url)
    if target.hostname != "127.0.0.1":
        raise ValueError("benchmarks load only servers on 127.0.0.1")
    fields = {"host": target.netloc, "content-type": "application/json", **(headers or {})}
    path = target.path + (f"?{target.query}" if target.query else "")
    head = (f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in fields.items())).encode()
    latencies: list[float] = []

    async def drive(connection: _Connection, until: float) -> None:
        while (sent := time.perf_counter()) < until:
            content = body()
            reply = await connection.ask(b"%scontent-length: %d\r\n\r\n%s" % (head, len(content), content))
            if expect not in reply:
                raise RuntimeError(f"unexpected reply: {reply[:500]!r}")
            latencies.append(time.perf_counter() - sent)
        connection.transport.close()

    async def run() -> float:
        loop = asyncio.get_running_loop()
        opened = [
            (await loop.create_connection(_Connection, target.hostname, target.port, ssl=tls))[1]
            for _ in range(connections)
        ]
        start = time.perf_counter()
        async with asyncio.timeout(seconds + 60):
            await asyncio.gather(*(drive(connection, start + seconds) for connection in opened))
        return time.perf_counter() - start

    return Load(uvloop.run(run()), latencies)
