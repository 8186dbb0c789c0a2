"""Real hosts for tests and benchmarks: `HostProcess` over TLS, and `LocalHost` inside the test's loop."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from uuid import uuid4

import msgspec

from broker.client import Client, Owner, Person, result_of
from broker.domain import requests as bodies
from broker.domain.actors import OWNER, Actor
from broker.domain.decoding import convert
from broker.domain.operations import Operation
from broker.workspace import Workspace
from tests import forking, postgres

GOAL = {"task": "so101-reach", "goal": {"x": 0.28, "y": 0.05, "z": 0.15}}
EXPERIMENT_TOOLS = ["tasks.*", "experiments.*", "simulation.*", "evidence.*", "artifacts.*"]

start_broker = forking.fresh
"""Benchmarks measure a process as a user starts it. For tests, conftest.py makes this `Forked`."""


def terms(capabilities=EXPERIMENT_TOOLS, *, calls=1000, size=10**7, runs=10**4, **others):
    """A generous grant's `policy`."""
    limits = {"tool_calls": calls, "transmission_bytes": size, "simulation_runs": runs}
    defaults = {"tasks": ["so101-reach"], "duration_seconds": 3600, "transmission": True, "limits": limits}
    return {"capabilities": list(capabilities), **defaults, **others}


def write_workspace(root, config="", rules=""):
    (root / "policies").mkdir(parents=True, exist_ok=True)
    is_rewritten = config or not (root / "broker.toml").exists()
    if (
        postgres.EVERYWHERE
        and is_rewritten
        and "[state]" not in config
        and not Workspace(root).state.exists()
    ):
        config += postgres.state_table(root, takeover_s=600, drain_s=0)
    if config:
        (root / "broker.toml").write_text(config)
    if rules:
        (root / "policies" / "local.cedar").write_text(rules)


def eventually(probe, timeout_s=30):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def run_cli(*arguments, root=None, input=None, cwd=None, env=None):
    environment = os.environ | ({"BROKER_ROOT": str(root)} if root else {}) | (env or {})
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        stdin.write(input or "")
        stdin.seek(0)
        process = start_broker(arguments, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, env=environment)
        try:
            status = process.wait(120)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class HostProcess:
    """`broker serve` in `folder/workspace`. Starting one takes a second or more, so share it if you can."""

    def __init__(self, folder, *flags, config="", rules="", env=None):
        self.folder = Path(folder)
        self.root = self.folder / "workspace"
        self.workspace = Workspace.locate(self.root)
        self.log = self.folder / "host.log"
        self.flags, self.env, self.process, self._parties = flags, env or {}, None, []
        write_workspace(self.root, config, rules)
        self.owner = self._kept(Owner(root=self.root))

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        for party in self._parties:
            party.close()
        self.stop()

    def launch(self, **options):
        self.workspace.host_file.unlink(missing_ok=True)
        arguments = ["serve", "--root", self.root, "--port", "0", *self.flags]
        with Path(os.devnull).open("rb") as nothing, self.log.open("ab") as log:
            streams = {"stdin": nothing, "stdout": log, "stderr": log}
            self.process = self._spawn(arguments, env=os.environ | self.env, **streams, **options)

    def _spawn(self, arguments, **options):
        return start_broker(arguments, **options)

    @property
    def runs(self):
        return self.process.poll() is None

    def starts(self, **options):
        self.launch(**options)
        eventually(lambda: self.workspace.host_file.exists() or not self.runs, 90)
        return self.runs

    def start(self, **options):
        assert self.starts(**options), self.log.read_text()
        self.url = json.loads(self.workspace.host_file.read_text())["url"]
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is None:
            return None
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def kill(self):
        return self.stop(signal.SIGKILL)

    def act(self, action, **arguments):
        """The result of an owner's action that must succeed."""
        return result_of(self.owner.act(action, arguments))

    def enroll(self, name="agent", **arguments):
        credential = self.folder / f"{uuid4().hex}.json"
        return self.act("enroll", name=name, credential_file=str(credential), **arguments)[
            "client_id"
        ], credential

    def agent(self, capabilities=EXPERIMENT_TOOLS, *, name="agent", **policy):
        """A `Client` with a grant, and with the attributes `client_id` and `credential` besides."""
        client_id, credential = self.enroll(name)
        grant_id = self.act("delegate", client_id=client_id, policy=terms(capabilities, **policy))["grant_id"]
        client = self._kept(Client(credential, grant_id, root=self.root))
        client.client_id, client.credential = client_id, credential
        return client

    def person(self, name, **arguments):
        credential = self.folder / f"{uuid4().hex}.json"
        self.act("add_person", name=name, credential_file=str(credential), **arguments)
        person = self._kept(Person(credential, root=self.root))
        person.credential = credential
        return person

    def cli(self, *arguments, **options):
        return run_cli(*arguments, root=self.root, cwd=self.folder, **options)

    def sql(self, query):
        done = self.cli("audit", "sql", query, "--format", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def _kept(self, party):
        self._parties.append(party)
        return party


def prepared(client, **experiment):
    """Saves and prepares an experiment through a `Client`. Returns the three handles."""
    saved = result_of(client.call("experiments.save", GOAL | experiment))
    return saved | result_of(client.call("experiments.prepare", {"revision": saved["revision"]}))


def as_sent(operation):
    """An operation of the gate, as a client would decode it."""
    return msgspec.json.decode(msgspec.json.encode(operation), type=Operation)


class Time:
    """A wall clock and a monotonic one that move only when told."""

    def __init__(self):
        self.wall, self.elapsed = time.time(), 0.0

    def advance(self, seconds):
        self.wall += seconds
        self.elapsed += seconds

    def clock(self):
        from broker.gate.clock import Clock

        return Clock(lambda: self.wall, lambda: self.elapsed)


class LocalAgent:
    def __init__(self, host, client_id, grant_id):
        self.gate, self.client_id, self.grant_id = host.gate, client_id, grant_id

    def under(self, grant_id):
        return LocalAgent(self, self.client_id, grant_id)

    async def call(self, tool, arguments=None, *, request_id=None, wait_s=None, **fields):
        body = {"request_id": str(request_id or uuid4()), "grant_id": self.grant_id, "tool": tool}
        request = convert(body | {"arguments": arguments or {}} | fields, bodies.ExecuteRequest)
        return as_sent(await self.gate.execute(self.client_id, request, wait_s))

    async def result(self, tool, arguments=None, **fields):
        return result_of(await self.call(tool, arguments, **fields))

    async def prepared(self, **experiment):
        saved = await self.result("experiments.save", GOAL | experiment)
        return saved | await self.result("experiments.prepare", {"revision": saved["revision"]})

    async def inspect(self, operation, wait_seconds=0):
        body = {
            "grant_id": self.grant_id,
            "operation_id": operation.operation_id,
            "wait_seconds": wait_seconds,
        }
        return as_sent(await self.gate.inspect(self.client_id, convert(body, bodies.InspectRequest)))

    async def cancel(self, operation):
        body = {"grant_id": self.grant_id, "operation_id": operation.operation_id}
        return as_sent(await self.gate.cancel(self.client_id, convert(body, bodies.CancelRequest)))

    async def report(self, operation, outcome="succeeded", **fields):
        body = {"grant_id": self.grant_id, "operation_id": operation.operation_id, "outcome": outcome}
        return as_sent(await self.gate.report(self.client_id, convert(body | fields, bodies.ReportRequest)))

    async def presence(self, active=True, connection=None):
        return await self.gate.presence(
            self.client_id, bodies.PresenceRequest(active=active, connection=connection)
        )

    async def discover(self, **fields):
        request = convert({"grant_id": self.grant_id, **fields}, bodies.DiscoverRequest)
        return await self.gate.discover(self.client_id, request)


class LocalHost:
    """The real gate, Cedar and stores, with no transport."""

    def __init__(self, host, folder, clock_time):
        self.host, self.folder, self.time = host, folder, clock_time
        self.gate, self.store, self.workspace = host.gate, host.store, host.workspace
        self.clock, self.bounds, self.registry, self.recorder = (
            host.clock,
            host.bounds,
            host.registry,
            host.recorder,
        )
        self.receipts = []
        host.recorder.listeners.append(self.receipts.append)

    async def perform(self, action, arguments=None, *, person=None, request_id=None):
        principal = Actor("person", person) if person else OWNER
        request = bodies.OwnerRequest(
            request_id=request_id or uuid4(), action=action, arguments=arguments or {}
        )
        return as_sent(await self.host.actions.perform(principal, request))

    async def act(self, action, **arguments):
        return result_of(await self.perform(action, arguments))

    def new_file(self):
        return str(self.folder / f"{uuid4().hex}.json")

    async def enroll(self, name="agent", **arguments):
        return (await self.act("enroll", name=name, credential_file=self.new_file(), **arguments))[
            "client_id"
        ]

    async def add_person(self, name, **arguments):
        return await self.act("add_person", name=name, credential_file=self.new_file(), **arguments)

    async def agent(self, capabilities=EXPERIMENT_TOOLS, *, client_id=None, present=True, **policy):
        client_id = client_id or await self.enroll()
        grant = await self.act("delegate", client_id=client_id, policy=terms(capabilities, **policy))
        agent = LocalAgent(self.host, client_id, grant["grant_id"])
        if present:
            await agent.presence()
        return agent

    async def resolve(self, agent, operation, decision="approve", *, person=None, **arguments):
        target = {"client_id": agent.client_id, "operation_id": operation.operation_id}
        return await self.perform("resolve", {**target, "decision": decision, **arguments}, person=person)

    async def pass_time(self, seconds):
        self.time.advance(seconds)
        await self.host.housekeeping.sweep()


@cache
def _empty_archive():
    from broker.audit import archive

    folder = TemporaryDirectory()  # Removed when the process ends.
    archive.create(Workspace(Path(folder.name)))
    return folder


def copy_empty_archive(root):
    """Making an archive is half of a first start. Workspaces that begin so share their audit key."""
    if not any(root.glob("audit.*")) and not Workspace(root).has_state:
        shutil.copytree(_empty_archive().name, root, dirs_exist_ok=True)


@asynccontextmanager
async def local_host(folder, *, config="", rules="", tools=(), clock_time=None):
    """Entering it again with the same folder is a restart."""
    from broker.host.host import open_host

    workspace = Workspace.locate(folder / "workspace")
    write_workspace(workspace.root, config, rules)
    copy_empty_archive(workspace.root)
    clock_time = clock_time or Time()
    async with open_host(workspace, clock=clock_time.clock(), extra_tools=tools) as host:
        yield LocalHost(host, folder, clock_time)
