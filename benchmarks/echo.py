"""The baseline: a bare Litestar echo route, served as the host is, with the same TLS."""

import asyncio
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvloop
from litestar import Litestar, post

from broker.domain.bounds import Bounds
from broker.host.connections import Connections
from broker.host.listening import bind, listening, tls_context
from broker.workspace import Workspace


@post("/echo")
async def echo(data: dict[str, Any]) -> dict[str, Any]:
    return data


@contextmanager
def echo_server(workspace: Workspace) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.echo", str(workspace.root)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield f"https://127.0.0.1:{int(server.stdout.readline())}/echo"


async def _serve(workspace: Workspace) -> None:
    listener = bind("127.0.0.1", 0)
    app = Litestar([echo], openapi_config=None, logging_config=None)
    async with listening(
        app, listener, tls_context(workspace.certificate, workspace.tls_key), Connections(Bounds())
    ):
        print(listener.getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(Workspace.locate(sys.argv[1])))
