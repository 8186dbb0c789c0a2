"""The crash trial on two hosts: each harm is to the active one, or to the database under it."""

import signal
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import cycle

from tests import postgres
from tests.harness import eventually
from tests.promise.cluster import at, first_host, readiness, standby_of
from tests.promise.crashing import CONFIG, RULE, Trial, define_tallies
from tests.promise.hosts import archived, command

HARMS = ("a kill", "a freeze", "a crash of PostgreSQL", "a silent cut", "a closed connection")


class Pair:
    """To the trial it is one host: whichever is active."""

    def __init__(self, server, hosts, relays):
        self.server, self.hosts, self.relays = server, hosts, dict(zip(hosts, relays, strict=True))
        self.active, self._harms = hosts[0], cycle(HARMS)
        self.waits_s = defaultdict(list)
        self._connections = {}

    def __getattr__(self, name):
        return getattr(self.active, name)

    def agent(self, **options):
        client = self.active.agent(**options)
        self._connections[client] = {host: at(host, client).connection for host in self.hosts}
        return client

    def kill(self):
        harmed, harm, began = self.active, next(self._harms), time.monotonic()
        relay, candidates = self.relays[harmed], [host for host in self.hosts if host is not harmed]
        match harm:
            case "a kill":
                harmed.kill()
            case "a freeze":
                harmed.process.send_signal(signal.SIGSTOP)
            case "a silent cut":
                relay.passing.clear()
            case "a closed connection":
                relay.refusing = True
            case "a crash of PostgreSQL":
                self.server.stop(signal.SIGQUIT)
                self.server.start()
                began, candidates = time.monotonic(), self.hosts
        try:
            self.active = eventually(lambda: next((h for h in candidates if readiness(h) == 200), None), 120)
            self.waits_s[harm].append(time.monotonic() - began)
        finally:
            harmed.process.send_signal(signal.SIGCONT)
            relay.refusing = False
            relay.passing.set()
        for client, connections in self._connections.items():
            client.connection = connections[self.active]

    def mend(self):
        """Until the other host stands by again."""
        (other,) = (host for host in self.hosts if host is not self.active)
        if not other.runs:
            assert other.process.poll() == -signal.SIGKILL, other.log.read_text()
            other.start()

        def is_seen():
            with self.server.connect() as connection:
                query = f"SELECT seen_at FROM {postgres.schema_of(self.hosts[0].root)}.hosts WHERE NOT active"
                return connection.execute(query).fetchone()

        earlier = is_seen()
        eventually(lambda: time.sleep(0.2) or is_seen() != earlier, 120)

    def stop(self):
        """The active host first, which leaves the other to take over once more."""
        (other,) = (host for host in self.hosts if host is not self.active)
        status, self.active = self.active.stop(), other
        eventually(lambda: readiness(other) == 200, 120)
        return status or other.stop()


def takeover_trial(folder, *, takeovers, seed, simulate_every=0, **keys):
    """The report, and for each harm how long it took until a host was ready."""
    with ExitStack() as stack:
        server = stack.enter_context(closing(postgres.Postgres()))
        relays = [stack.enter_context(closing(postgres.Relay(server))) for _ in range(2)]
        define_tallies(
            first := first_host(folder / "a", config=CONFIG, rules=RULE, url=relays[0].url, **keys), 0
        )
        stack.enter_context(first)
        second = stack.enter_context(standby_of(first, folder / "b", url=relays[1].url))
        trial = Trial(pair := Pair(server, [first, second], relays), seed)
        for turn in range(takeovers + 1):
            if simulate_every and turn % simulate_every == 0:
                trial.begin_simulation()
            if turn:  # The first simulation is left in peace.
                trial.kill_under_load()
                pair.mend()
            trial.finish_simulation()
        report = trial.judge()
        report.seen["failures under load"] = report.seen.pop("kills under load")
        shorter, longer = sorted((archived(host.root) for host in pair.hosts), key=len)
        verified = [command("audit", "verify", "--deep", "--root", host.root) for host in pair.hosts]
        report.broken["failed verifications"] += [done.output for done in verified if done.exit_code]
        report.broken["receipts in which the archives differ"] = [
            one for one, other in zip(shorter, longer, strict=False) if one != other
        ]
        return report, pair.waits_s
