"""The worker process: `python -m broker.simulation.worker NICENESS MODULE`.

Its standard input is a socket to the host, carrying frames of a call's number, a length and a pickle.
The host sends a function's name and its arguments, or an empty frame to stop that call; the worker answers
each call once. The socket closes when the host dies, however it dies, and the worker then exits at once.
"""

import importlib
import io
import os
import pickle
import pkgutil
import queue
import signal
import socket
import struct
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from broker.simulation.experiment import SimulationError
from broker.simulation.robot import Network, Robot

HEADER = struct.Struct("!QQ")


class Stopped(Exception):
    """Raised by a call's checkpoint once the host has asked it to stop."""


def pack_call(call: object, sent: set[str]) -> bytes:
    """A robot or a network can be many megabytes, so each crosses to a worker once."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[str, bytes | None] | None:
            if not isinstance(value, Robot | Network):
                return None
            known = value.digest in sent
            sent.add(value.digest)
            return value.digest, None if known else pickle.dumps(value)

    packed = io.BytesIO()
    Pickler(packed).dump(call)
    return packed.getvalue()


def _unpack_call(packed: bytes, received: dict[str, object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[str, bytes | None]) -> object:
            digest, pickled = reference
            if pickled:
                received[digest] = pickle.loads(pickled)
            return received[digest]

    return Unpickler(io.BytesIO(packed)).load()


class _Service:
    def __init__(self) -> None:
        self._host = socket.socket(fileno=sys.stdin.fileno())
        self._sending = threading.Lock()
        self._calls: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._stops: dict[int, threading.Event] = {}

    def listen(self) -> None:
        with suppress(OSError, struct.error), self._host.makefile("rb") as frames:
            while True:
                number, size = HEADER.unpack(frames.read(HEADER.size))
                if size:
                    self._stops[number] = threading.Event()
                    self._calls.put((number, frames.read(size)))
                elif stop := self._stops.get(number):
                    stop.set()
        os._exit(0)

    def serve(self) -> None:
        received: dict[str, object] = {}
        while True:
            number, packed = self._calls.get()
            threading.Thread(
                target=self._answer, args=(number, *_unpack_call(packed, received)), daemon=True
            ).start()

    def _answer(self, number: int, function: str, arguments: tuple[object, ...]) -> None:
        stop = self._stops[number]

        def checkpoint() -> None:
            if stop.is_set():
                raise Stopped

        result: object = None
        error: Exception | None = None
        try:
            result = pkgutil.resolve_name(function)(checkpoint, *arguments)
        except Stopped:
            pass
        except (OSError, SimulationError) as expected:
            error = expected
        except Exception as unexpected:
            # The details may name paths, so they go to the owner's log and not to the agent.
            traceback.print_exc()
            message = f"the simulator failed with {type(unexpected).__name__}"
            error = SimulationError("simulation_failed", message, "the host's log has the details")
        del self._stops[number]
        answer = pickle.dumps((result, error))
        with self._sending, suppress(OSError):
            self._host.sendall(HEADER.pack(number, len(answer)) + answer)


def main(niceness: int, module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(niceness)
    service = _Service()
    threading.Thread(target=service.listen, daemon=True).start()
    importlib.import_module(module)
    service.serve()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
