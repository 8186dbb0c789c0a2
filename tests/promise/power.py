"""Records the crash trial, and starts a host on what a power cut would have left at some of its moments.

The disk's promise grows only at a sync, and what clients know grows in between. So the worst moment for a cut
is the one before a sync, and each of those is recorded.
"""

import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

from broker.cli.main import main
from broker.client import BrokerError, Client, result_of
from broker.host.connections import raise_file_limit
from broker.state import sqlite
from tests.promise.crashing import CONFIG, RULE, Report, Request, Trial, define_tallies
from tests.promise.disk import Disk, Image
from tests.promise.hosts import ForkedHost, _equip, archived, command
from tests.promise.support import use_small_chunks

RUNS = 24
_REPLIES_ARRIVE_S = 0.003

KEPT = {
    "nothing": lambda name, is_folder, toss: False,
    "names": lambda name, is_folder, toss: is_folder,
    "the state": lambda name, is_folder, toss: name.startswith("state."),
    "all but the state": lambda name, is_folder, toss: not name.startswith("state."),
    "some files": lambda name, is_folder, toss: toss,
    "some pages": lambda name, is_folder, toss: toss if is_folder else None,
}
"""What reached the disk besides that which was synced."""


def serve():
    """In the watched host. SQLite empties its log early, so that cuts fall there too."""
    _equip(Path(sys.argv[1]), 0.05, use_small_chunks)
    sqlite._WRITER_PRAGMAS += ("wal_autocheckpoint = 200",)
    main(sys.argv[2:], prog_name="broker")


class WatchedHost(ForkedHost):
    """A new interpreter, since a library cannot be preloaded into a fork."""

    def __init__(self, folder):
        super().__init__(folder, config=CONFIG, rules=RULE)
        self.acts = []
        (folder / "agents").mkdir()

    def _spawn(self, arguments, **options):
        program = [sys.executable, "-c", f"from {__name__} import serve; serve()", self.folder]
        return subprocess.Popen([*program, *arguments], cwd=Path(__file__).parents[2], **options)

    def enroll(self, name):
        """Beside the workspace, a credential's sync would keep the workspace's name too."""
        credential = self.folder / "agents" / f"{name}.json"
        return self.act("enroll", name=name, credential_file=str(credential))["client_id"], credential

    def act(self, action, **arguments):
        self.acts.append(operation := self.owner.act(action, arguments))
        return result_of(operation)


def _copied(trial, clients):
    """With the replies that it has had so far. `clients` maps some of its clients to others."""

    def again(request):
        return Request(clients.get(request.client, request.client), request.body, list(request.replies))

    twin = copy(trial)
    twin.sent = {key: again(request) for key, request in trial.sent.copy().items()}
    twin.simulations = list(map(again, trial.simulations))
    twin.parents = trial.parents.copy()
    twin.holders = {
        grant_id: clients.get(holder, holder) for grant_id, holder in trial.holders.copy().items()
    }
    twin.clients = [clients.get(client, client) for client in trial.clients]
    twin.report, twin.random = Report(), random.Random("probes")
    return twin


@dataclass(frozen=True)
class Cut:
    before: str
    """The kind of file whose sync was next."""
    image: Image
    trial: Trial | None
    """None until the clients have their grants."""
    acts: list
    effects: bytes


class Recording:
    def __init__(self, folder):
        self.host, self.trial, self.cuts = WatchedHost(folder), None, []
        define_tallies(self.host, 0)

    def _note(self, path, image):
        time.sleep(_REPLIES_ARRIVE_S)
        kind = re.sub(r"[0-9a-f-]{32,}|(?<=\.writing-)\w+|tmp\w+", "*", str(path))
        trial, effects = self.trial and _copied(self.trial, {}), (self.host.folder / "effects").read_bytes()
        self.cuts.append(Cut(kind, image, trial, list(self.host.acts), effects))

    @contextmanager
    def running(self, seed):
        """From the workspace's very first start."""
        raise_file_limit()
        disk = Disk(self.host.folder, new="workspace", ignored={"effects", "answers", "host.log"})
        with disk.watching(self._note) as self.host.env:
            with self.host:
                self.trial = Trial(self.host, seed, RUNS)
                yield self.trial
            self._note("nothing", disk.image())

    def spread(self, count, seed):
        """Pairs of a cut and what it keeps. Half take each kind of file in turn, and half fall under load."""
        dice, kinds = random.Random(seed), defaultdict(list)
        cuts = dice.sample(self.cuts, len(self.cuts))
        for cut in cuts:
            kinds[cut.before, bool(cut.trial)].append(cut)
        in_turn = filter(None, chain(*zip_longest(*kinds.values())))
        mixed = chain(*zip(in_turn, (cut for cut in cuts if cut.trial), strict=False))
        return [(cut, dice.choice(list(KEPT))) for cut in {id(cut): cut for cut in mixed}.values()][:count]

    def judge(self, cut, kept, seed=0):
        tosses = random.Random(seed)

        def keeps(path, is_folder):
            return KEPT[kept](path.name, is_folder, tosses.random() < 0.5)

        with TemporaryDirectory() as scratch:
            cut.image.build(folder := Path(scratch, "machine"), keeps, tosses)
            (folder / "effects").write_bytes(cut.effects)
            host = ForkedHost(folder, archive_every_s=3600)
            try:
                report = self._restart(host, cut)
            except BrokerError as error:
                report = Report(broken={"clients or grants lost": [str(error)]})
            finally:
                host.__exit__()
        report.seen["power cuts"] = 1
        report.broken = {
            promise: [(f"before a sync of {cut.before}, keeping {kept}", case) for case in cases]
            for promise, cases in (
                {"failed starts": [], "clients or grants lost": []} | report.broken
            ).items()
        }
        return report

    def _restart(self, host, cut):
        if not host.starts():
            return Report(broken={"failed starts": [host.log.read_text()]})
        if cut.trial:
            clients = {
                old: host._kept(
                    Client(host.folder / "agents" / old.credential.name, old.grant_id, root=host.root)
                )
                for old in cut.trial.clients
            }
            trial = _copied(cut.trial, clients)
            trial.host = host
            trial.finish_simulation()
            report = trial.judge()
            report.broken["files of evidence lost or changed"] = self._lost_evidence(host, trial)
        else:
            host.act("status")
            assert host.stop() == 0
            verified = command("audit", "verify", "--deep", "--root", host.root)
            report = Report(broken={"failed verifications": [verified.output] if verified.exit_code else []})
        recorded = {(receipt["seq"], receipt["hash"]) for receipt in archived(host.root)}
        lost = [act for act in cut.acts if (act.receipt.seq, act.receipt.hash) not in recorded]
        report.add(Report({"acknowledged replies": len(cut.acts)}, {"acknowledged receipts lost": lost}))
        return report

    def _lost_evidence(self, host, trial):
        """Against the run that was never cut. evidence.json alone tells how long a job took."""
        folders = {"models", *(request.body["request_id"] for request in trial.simulations)}
        return [
            name
            for file in (self.host.workspace.evidence.rglob("*") if trial.simulations else ())
            if file.is_file() and file.parent.name in folders
            if not (left := host.root / (name := file.relative_to(self.host.root))).exists()
            or (left.read_bytes() != file.read_bytes() and file.name != "evidence.json")
        ]
