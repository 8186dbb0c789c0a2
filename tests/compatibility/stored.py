"""The workspaces that releases made, and how a test takes one over without the secrets that it had."""

import json
import re
import sqlite3
import tarfile
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import duckdb

from broker.admin import identity
from broker.audit.checkpoints import SigningKey
from broker.client import Client, Person
from broker.domain.merkle import Frontier
from broker.domain.tokens import TOKEN, new_token
from broker.gate.clock import Clock
from broker.workspace import Workspace, write_private

RELEASES = Path(__file__).parent / "releases"
WORKSPACE = "workspace.tar.xz"
STORY = "story.json"
MIRROR = "mirror.duckdb"
DIGEST_KEY = "00" * 32
"""Tallies find their sums by digests under this key, so a fixture is made with one that is no secret."""

_UNPUBLISHABLE = re.compile(rf"{TOKEN.pattern}|PRIVATE.KEY|whsec_|digest_key|/(tmp|home|Users|root|var)/")


def releases(since="0"):
    found = {_number(folder.name): folder for folder in RELEASES.iterdir() if folder.is_dir()}
    return [found[number] for number in sorted(found) if number >= _number(since)]


def _number(version):
    return tuple(map(int, version.split(".")))


def leaks(packed, others=()):
    """Each secret and each path of a machine in a packed workspace, as `file: text`."""
    pattern = re.compile("|".join([_UNPUBLISHABLE.pattern, *map(re.escape, others)]))
    with tarfile.open(packed) as archive:
        files = [member for member in archive if member.isfile()]
        texts = {member.name: archive.extractfile(member).read().decode("latin-1") for member in files}
    for name in [name for name in texts if name.endswith(".duckdb")]:
        texts[f"the archive's rows in {name}"] = _rows_as_text(texts[name].encode("latin-1"))
    return [f"{name}: {match[0]}" for name, text in texts.items() if (match := pattern.search(text))]


def _rows_as_text(database):
    """DuckDB compresses text, so a search of the file's bytes would miss it."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "copy.duckdb")
        path.write_bytes(database)
        with duckdb.connect(path, read_only=True) as connection:
            tables = connection.execute("SELECT table_name FROM duckdb_tables()").fetchall()
            return str([connection.execute(f"FROM {table}").fetchall() for (table,) in tables])


class Stored:
    """A release's workspace, unpacked. The SQL here is that of format 1, which these files have for good."""

    def __init__(self, release, folder):
        with tarfile.open(release / WORKSPACE) as archive:
            archive.extractall(folder, filter="data")
        self.folder, self.workspace = folder, Workspace.locate(folder / "workspace")
        self.story = json.loads((release / STORY).read_text())

    def clock(self, later_s=0):
        """Goes on from the moment at which the workspace was packed, so that its grants are still live."""
        offset_s = self.story["clock_ms"] / 1000 + later_s - time.monotonic()
        return Clock(lambda: time.monotonic() + offset_s)

    def credential(self, name):
        return self.folder / f"{name}.json"

    def client(self, name):
        return Client(self.credential(name), self.story["grants"][name], root=self.workspace.root)

    def person(self, name):
        return Person(self.credential(name), root=self.workspace.root)

    def take_over(self):
        """Gives it new keys and tokens. No receipt changes. The host issues the owner's token itself."""
        pin = identity.fingerprint(identity.create(self.workspace))
        self.key = SigningKey.generate()
        self.sign_anew(self.workspace.archive)
        write_private(self.workspace.signing_key, self.key.serialize().encode())
        write_private(self.workspace.verifier_key, f"{self.key.verifier}\n".encode())
        holders = [(name, "client", client_id) for name, client_id in self.story["clients"].items()]
        holders += [(person["name"], "person", person["name"]) for person in self.story["listed"]["people"]]
        with closing(sqlite3.connect(self.workspace.state)) as state, state:
            state.execute("INSERT INTO settings VALUES ('digest_key', ?)", (DIGEST_KEY,))
            state.execute("INSERT INTO settings VALUES (?, ?)", (identity.PIN, pin))
            for name, role, subject in holders:
                token = new_token()
                write_private(self.credential(name), json.dumps({"token": token}).encode())
                row = sha256(token.encode()).digest(), role, subject
                state.execute("INSERT INTO credentials VALUES (?, ?, ?)", row)
        return self

    def sign_anew(self, path):
        """Only one key can continue a record, so the same trees are signed with the test's."""
        with duckdb.connect(path) as archive:
            for size, frontier in archive.execute("SELECT size, frontier FROM checkpoints").fetchall():
                note = self.key.sign(Frontier(size, frontier))
                archive.execute("UPDATE checkpoints SET note = ? WHERE size = ?", (note, size))
            archive.execute("UPDATE archive_info SET verifier_key = ?", (str(self.key.verifier),))

    def kept_checkpoint(self):
        """A file for `--against`: the size and root that the release ended with, under the test's key."""
        record, path = self.story["record"], self.folder / "kept.txt"
        ended = SimpleNamespace(size=record["size"], root=lambda: bytes.fromhex(record["root"]))
        path.write_text(self.key.sign(ended), "utf-8")
        return path
