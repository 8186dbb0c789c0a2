import asyncio
import resource
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from broker.client import Refusal
from broker.simulation import scheduling

ONE_WORKER = "[simulation]\nworkers = 1\n"
BRIEF = {"duration_s": 0.5}
"""An experiment whose runs take little time."""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit or /proc")

_AUDITOR = """
import sys, duckdb
while True:
    try:
        connection = duckdb.connect(sys.argv[1])
        break
    except duckdb.IOException:
        pass
print("holding", flush=True)
sys.stdin.read()
"""


def use_small_chunks(set_attribute=setattr):
    """So that a simulation soon has runs on disk."""
    set_attribute(scheduling, "CHUNK_STEPS", 4000)


@contextmanager
def auditor(archive):
    """Another process that has the archive open as a DuckDB client does by default: for writing."""
    command = [sys.executable, "-c", _AUDITOR, archive]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "holding\n"
            yield
        finally:
            process.kill()


@contextmanager
def full_disk(host):
    """The kernel refuses the host every write past a file's first kilobyte."""
    process = host.process
    _, hard = before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1024, hard))
    try:
        yield
    finally:
        if host.runs:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)


def set_writable(store, writable):
    if store.writer:
        store.database.commit()
        store.writer.connection.configure({"default_transaction_read_only": not writable})
    else:
        store.database.execute(f"PRAGMA query_only = {not writable}")


@contextmanager
def refused(code):
    with pytest.raises(Refusal) as caught:
        yield
    assert caught.value.code == code, caught.value


async def soon(probe, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.005)
    return value


async def under_way(local, agent, runs, **fields):
    """A simulation of which some runs are on disk."""
    preparation = (await agent.prepared(**BRIEF))["preparation"]
    arguments = {"preparation": preparation, "runs": runs, "seed": 7}
    operation = await agent.call("simulation.start", arguments, **fields)
    key = (agent.client_id, operation.operation_id)
    await soon(lambda: key in local.store.operations.progress and local.store.operations.progress[key].done)
    return operation


def used(local, agent):
    return local.store.grants.used(agent.grant_id)


def evidence_of(local, operation):
    """The evidence that the operation's outcome put on record."""
    (note,) = [
        receipt.detail.evidence
        for receipt in local.receipts
        if (receipt.operation_id, receipt.kind) == (operation.operation_id, "outcome")
    ]
    return note
