"""Chunks on a Dask cluster.

The Dask client lives in a worker process, the relay, so that its import, threads and traffic stay out of
the host. When the host dies the relay dies, the scheduler drops its chunks, and they stop.
"""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from broker.simulation.chunks import run_chunk
from broker.simulation.environment import environment
from broker.simulation.experiment import Job, SimulationError
from broker.simulation.results import Environment
from broker.simulation.robot import Network, Robot

CONNECT_S = 10
NO_WORKERS_S = 60
_POLL_S = 0.02

_lock = threading.Lock()
_clients: dict[str, Any] = {}
_sent: dict[tuple[str, str], Any] = {}


def count_slots(checkpoint: Callable[[], None], address: str) -> int:
    """The cluster's threads. An empty cluster is given a while to gain a worker."""
    with _connected(address) as client:
        deadline = time.monotonic() + NO_WORKERS_S
        while not (threads := sum(client.nthreads().values())):
            checkpoint()
            if time.monotonic() > deadline:
                raise _failed(f"the cluster has had no worker for {NO_WORKERS_S} s", "start a Dask worker")
            time.sleep(_POLL_S)
        return int(threads)


def relay_chunk(
    checkpoint: Callable[[], None], address: str, robot: Robot, network: Network | None, job: Job, span: range
) -> bytes:
    """Dask itself runs the chunk again elsewhere if its worker is lost."""
    with _connected(address) as client:
        key = f"broker-chunk-{uuid.uuid4().hex}"
        # As one opaque argument: Dask would otherwise look inside for tasks and keys.
        work = _Work(job, span, environment(job))
        future = client.submit(
            _on_cluster, _shared(client, robot), network and _shared(client, network), work, key=key
        )
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        try:
            check_at = time.monotonic() + 1
            while not done.wait(_POLL_S):
                checkpoint()
                if time.monotonic() > check_at:
                    count_slots(checkpoint, address)
                    check_at = time.monotonic() + 1
            chunk: bytes = future.result()
            return chunk
        finally:
            if not done.is_set():
                _withdraw(client, future)


class _Work:
    def __init__(self, job: Job, span: range, expected: Environment) -> None:
        self.job, self.span, self.expected = job, span, expected


def _on_cluster(robot: Robot, network: Network | None, work: _Work) -> bytes | None:
    from distributed import get_worker

    for name, there, here in environment(work.job).differences(work.expected):
        raise _failed(
            f"a cluster worker has {name} {there}, and the host {here}",
            "install the same versions on the same platform: evidence must replay",
        )
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    # Dask cannot interrupt a running task, but it marks one that nobody wants any more.
    def checkpoint() -> None:
        if task.state == "cancelled":
            raise InterruptedError

    with suppress(InterruptedError):
        return run_chunk(checkpoint, robot, network, work.job, work.span)
    return None


def _withdraw(client: Any, future: Any) -> None:
    """Cancels a chunk, and waits until it has left its worker's thread."""
    with suppress(OSError):
        workers = [worker for worker, keys in client.processing().items() if future.key in keys]
        future.cancel()
        if workers:
            client.run(_until_gone, future.key, workers=workers, on_error="ignore")


async def _until_gone(key: str, dask_worker: Any) -> None:
    while any(task.key == key for task in dask_worker.state.executing):
        await asyncio.sleep(_POLL_S / 4)


def _shared(client: Any, large: Robot | Network) -> Any:
    """As a task's result: sent once and, unlike scattered data, remade if its worker is lost."""
    with _lock:
        if (client.id, large.digest) not in _sent:
            _sent[client.id, large.digest] = client.submit(_same, large, key=f"broker-file-{large.digest}")
        return _sent[client.id, large.digest]


def _same(large: object) -> object:
    return large


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    """The client. Its faults become SimulationErrors, since an OSError would be taken for the host's disk."""
    try:
        import distributed
        from distributed.client import FutureCancelledError
    except ImportError:
        raise _failed("a scheduler is set, but Dask is not installed", "install `broker[cluster]`") from None
    connect: Callable[..., Any] = distributed.Client
    try:
        with _lock:
            if address not in _clients or _clients[address].status != "running":
                _clients[address] = connect(address, timeout=CONNECT_S, set_as_default=False)
        yield _clients[address]
    except (OSError, ValueError, FutureCancelledError) as error:
        raise _failed(
            f"the cluster's scheduler cannot be reached ({type(error).__name__})",
            "the owner can check `scheduler` in broker.toml, and that it is running",
        ) from None
    except distributed.KilledWorker:
        raise _failed(
            "several cluster workers died on the same chunk", "their logs have the details"
        ) from None
    except ImportError:
        raise _failed(
            "a cluster worker cannot import the simulator", "install `broker[cluster]` there"
        ) from None


def _failed(message: str, hint: str) -> SimulationError:
    return SimulationError("simulation_failed", message, hint)
