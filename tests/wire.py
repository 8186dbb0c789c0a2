"""A client that writes its own HTTP, so that it can leave a request unfinished or a reply unread."""

import json
import socket
import ssl
from http.client import HTTPResponse
from urllib.parse import urlsplit
from uuid import uuid4

from broker.connection import read_token


class Wire:
    """One agent's connections to a host on 127.0.0.1. Leaving it closes them all."""

    def __init__(self, url, certificate, credential, grant_id):
        self.port, self.certificate, self.grant_id = urlsplit(url).port, certificate, grant_id
        self.token, self.sockets, self._tls = read_token(credential), [], None

    @classmethod
    def of(cls, host, agent):
        return cls(host.url, host.workspace.certificate, agent.credential, agent.grant_id)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self.sockets:
            connection.close()

    def connect(self, *, tls=True):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self._tls = self._tls or ssl.create_default_context(cafile=self.certificate)
            connection = self._tls.wrap_socket(connection, server_hostname="127.0.0.1")
        self.sockets.append(connection)
        return connection

    def send(self, request):
        connection = self.connect()
        connection.sendall(request)
        return connection

    def post(self, path, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = (
            f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1:{self.port}\r\nauthorization: Bearer {self.token}\r\n"
            "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
            f"content-length: {len(content)}\r\n\r\n"
        )
        return head.encode() + content

    def execute(self, tool, arguments, request_id=None):
        ids = {"request_id": str(request_id or uuid4()), "grant_id": self.grant_id}
        return self.post("/v1/execute", ids | {"tool": tool, "arguments": arguments})

    def inspect(self, operation_id, wait_s=0):
        ids = {"operation_id": str(operation_id), "grant_id": self.grant_id}
        return self.post("/v1/inspect", ids | {"wait_seconds": wait_s})

    def mcp(self, name, arguments, *, plain=True):
        """A call that is not `plain` has a header twice, and so goes through the SDK."""
        params = {"name": name, "arguments": arguments}
        request = self.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        return request if plain else request.replace(b"\r\n", b"\r\nx: 1\r\nx: 2\r\n", 1)


def reply(connection):
    """The status and the body."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()
