"""Keeps connections below the limit on open files, and drops those that stall or send without end."""

import asyncio
import resource
import socket
import ssl
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from broker.domain.bounds import Bounds

_FILES_WANTED = (65_536, 10_240)
"""Children inherit the limit, and some close every number below it. macOS may refuse the first."""
_HEAD_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 14
_UNREAD_BYTES = 1 << 16
"""A connection whose body waits for room holds a few reads, so each is kept small."""
_PIPELINED = 256
_GRACE_S = 0.25
"""A new connection has this long to show a credential, before it may have to make way."""
_RETRY_S = 0.02


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _FILES_WANTED if soft != resource.RLIM_INFINITY else ():
        with suppress(ValueError, OSError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return


class _Flow(FlowControl):
    """uvicorn reads on after each reply, however many requests are queued."""

    def __init__(self, transport: asyncio.Transport, queued: deque[Any]) -> None:
        super().__init__(transport)
        self._queued = queued

    def resume_reading(self) -> None:
        if self.read_paused and not self._queued:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """A request finds it in `scope["state"]["connection"]`."""

    def __init__(self, connections: "Connections", config: Any, state: Any) -> None:
        super().__init__(config, state, {"connection": self})
        self.holder = ""
        """Whose credential it showed last."""
        self.opened_at = monotonic()
        self.opening: asyncio.Task[None] | None = None
        self.is_gone = False
        self._all = connections
        self._head_bytes: int | None = 0
        self._answering: Any = None
        self._stalled: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def has_whole_request(self) -> bool:
        return self._answering is not None and not self._answering.more_body

    async def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        with suppress(OSError):
            await self.loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)

    def reply_at_once(self, send: object, headers: bytes, body: bytes) -> bool:
        """A 200 in one write, where `send` makes two. False, with nothing sent, in any unusual case."""
        cycle = self._answering
        if self.is_gone or self.flow.write_paused or cycle.response_started or not cycle.keep_alive:
            return False
        if send != cycle.send or cycle.scope["method"] != "POST":  # Tracing wraps `send`, to see the status.
            return False
        ((_, date),) = cycle.default_headers
        parts = STATUS_LINE[200], date, headers, len(body), body
        self.transport.write(b"%sdate: %s\r\n%scontent-length: %d\r\n\r\n%s" % parts)
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        cycle.on_response()
        return True

    def drop(self) -> None:
        """Closing TLS politely would wait for the peer."""
        if self.transport:
            self.transport.abort()
        elif self.opening:
            self.opening.cancel()
        self.forget()

    def forget(self) -> None:
        self.is_gone = True
        self._all.open.pop(self, None)
        self.app_state.clear()
        self.pipeline.clear()
        if self._answering:  # uvicorn tells only the last of several pipelined requests.
            self._answering.disconnected = True
            self._answering.message_event.set()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        transport.set_write_buffer_limits(_BUFFER_BYTES)
        if self.scheme == "https":
            transport.set_read_buffer_limits(_BUFFER_BYTES)  # type: ignore[attr-defined]
        if self.is_gone:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.forget()
        # What is left is in a cycle with its scope.
        self.scope = self.cycle = self._answering = None  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _HEAD_BYTES:
            self.drop()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if len(self.pipeline) >= _PIPELINED:
            self.drop()
        if not self.is_gone:
            super().on_headers_complete()

    def on_chunk_header(self) -> None:
        """The last chunk may be followed by more headers."""
        self._head_bytes = 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = None
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled = self.loop.call_later(self._all.stall_s, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stalled:
            self._stalled.cancel()


class Connections:
    """Those of all the host's listeners. Half of its files are kept for the state, the archive and tools."""

    def __init__(self, bounds: Bounds) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        unlimited = files == resource.RLIM_INFINITY
        self._bound = bounds.open_connections if unlimited else min(bounds.open_connections, files // 2)
        self.requests_per_client = min(bounds.open_requests_per_client, max(1, self._bound // 2))
        self.stall_s = bounds.stall_s
        self.open: dict[Connection, None] = {}
        """Oldest first."""

    async def accept(
        self, listener: socket.socket, tls: ssl.SSLContext | None, new: Callable[[], Connection]
    ) -> None:
        """The loop's own server would accept without bound, and hide a connection until its handshake."""
        listener.setblocking(False)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _UNREAD_BYTES)
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_RETRY_S)
                continue
            try:
                while len(self.open) >= self._bound and not self._make_way():
                    await asyncio.sleep(_RETRY_S)
            except asyncio.CancelledError:
                accepted.close()
                raise
            self._start(new(), accepted, tls)

    def _start(self, connection: Connection, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        def opened(_: object) -> None:
            connection.opening = None
            if not connection.transport:
                connection.forget()

        self.open[connection] = None
        connection.opening = asyncio.create_task(connection.open(accepted, tls))
        connection.opening.add_done_callback(opened)

    def _make_way(self) -> bool:
        """Whoever has the most loses one, idle if there is one. All with no credential count as one party."""
        ((holder, _),) = Counter(connection.holder for connection in self.open).most_common(1)
        theirs = [connection for connection in self.open if connection.holder == holder]
        oldest = next((connection for connection in theirs if holder and connection.is_idle), theirs[0])
        if not holder and monotonic() < oldest.opened_at + _GRACE_S:
            return False
        oldest.drop()
        return True
