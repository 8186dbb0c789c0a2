"""A receipt's body. Its JSON, one line as first written, is a leaf of the Merkle tree.

An erased receipt has a remnant instead: the same JSON with all that may be personal left out, and with the
body's leaf hash first. A receipt's line is whichever of the two it has. Both decode as a `Receipt`.
"""

import re
from typing import Any, Literal

from msgspec import Struct

from broker.domain.facts import Decision, Facts
from broker.domain.grants import Client, Grant, Person, Usage
from broker.domain.merkle import leaf_hash
from broker.domain.operations import Problem, Status
from broker.domain.tallies import KeyReset

RECEIPT_VERSION = 1
ERASED = "erased"
_REMNANT = re.compile(rb'\{"erased":"([0-9a-f]{64})')

Kind = Literal["call", "outcome", "approval", "owner", "system"]
AttachmentKind = Literal["policy_set", "simulation_runs", "simulation_models"]
Spans = tuple[tuple[int, int], ...]
"""Ascending ranges of numbers, each from its first up to, and not including, its second."""


def leaf_of(line: bytes) -> bytes:
    """A remnant's is only its own word, until a later `erased` receipt vouches for it."""
    return bytes.fromhex(found[1].decode()) if (found := _REMNANT.match(line)) else leaf_hash(line)


class Erasure(Struct, frozen=True):
    """In a `system` receipt whose event is `erased`."""

    seqs: Spans
    digest: str
    """SHA-256 over their remnants, each followed by a newline, in order."""


class EvidenceNote(Struct, frozen=True, kw_only=True):
    """Binds an operation's rows in `simulation_runs` to the record."""

    record_id: str
    experiment_id: str
    revision_id: str
    digest: str
    """SHA-256 over the runs' JSON lines, each followed by a newline, in order of `run_index`."""
    runs: int
    job: dict[str, Any]
    """All that is needed to run it again: experiment, runs, seed, sweep and model digest."""
    summary: dict[str, Any]
    """The evidence as the runner gave it, with library versions and platform."""


class Refused(Struct):
    """Requests of one caller that were refused for one reason, and made no operation."""

    via: str
    """`api`, `mcp` or `workbench`."""
    code: str
    caller: str | None
    """A client's id, `owner` or `person:NAME`; `others` for several; None without a valid credential."""
    first_at: str
    last_at: str
    count: int = 0
    addresses: list[str] = []
    tools: list[str] = []
    """The first few that they came from, and the first few unknown tools that they named."""


class Detail(Struct, kw_only=True, omit_defaults=True):
    """What only some receipts have to say."""

    event: str | None = None
    """For `system`: what happened, such as `started`, `resumed`, `restored` or `reason_withheld`.
    For `approval`: `approved`, `denied`, `lapsed`, `answered` or `handled`."""
    by: str | None = None
    """Who acted: `owner`, `person:NAME`, or `client` for an agent's own cancel."""
    reason: str | None = None
    extended: bool = False
    """The approval holds for this tool for the rest of the grant."""
    arguments: dict[str, Any] | None = None
    """The arguments of an owner's or a person's action."""
    redacted: dict[str, str] | None = None
    """Keyed digests of the arguments that Cedar did not see."""
    records: tuple[str, ...] = ()
    """The records that a result names."""
    result_sha256: str | None = None
    result_salted: bool = False
    """That digest is of the operation's secret salt, followed by the result."""
    result: Any = None
    """As it was released, for a tool with `record_results`."""
    configuration: dict[str, Any] | None = None
    """Every setting in force, by its dotted name."""
    refused: tuple[Refused, ...] = ()
    client: Client | None = None
    """A client as it is after being enrolled or revoked."""
    person: Person | None = None
    grant: Grant | None = None
    """A grant that this receipt creates."""
    revoked_grants: tuple[str, ...] = ()
    evidence: EvidenceNote | None = None
    models: tuple[str, ...] = ()
    """The digests, in `simulation_models`, of the model and any learned controller that the evidence used."""
    masked: tuple[str, ...] = ()
    """The kinds of text that were replaced: in a result, or in the facts of a denied or waiting call."""
    masked_by: tuple[str, ...] = ()
    """The `@masks` rules that asked for it."""
    still_needed: dict[str, int] = {}
    """For an approval: how many more people each `@quorum` rule among `rules` waits for."""
    key_reset: KeyReset | None = None
    erasure: Erasure | None = None


class Receipt(Struct, kw_only=True, omit_defaults=True):
    """An admitted call has a `call` receipt and an `outcome` receipt; a denied one, only the first.

    A call that waits for approval has a `call` receipt that is `pending`, an `approval` receipt for each
    person's decision, and a second `call` receipt when it is decided again.
    """

    version: int
    seq: int
    recorded_at: str
    kind: Kind
    client_id: str | None = None
    grant_id: str | None = None
    operation_id: str | None = None
    tool: str | None = None
    """A tool's id, or the name of an owner's or a person's action."""
    decision: Decision | None = None
    """Only on `call` receipts."""
    rules: tuple[str, ...] = ()
    """The rules that forbade the call, withheld the result, or that a person decided on."""
    status: Status | None = None
    transmitted_bytes: int = 0
    policy_digest: str | None = None
    facts: Facts | None = None
    """All that Cedar saw: for the call, or on other receipts for the release of its result."""
    release: Decision | None = None
    """Cedar's answer where `facts` are of a release."""
    shadow: tuple[str, ...] = ()
    charges: dict[str, Usage] | None = None
    """What this receipt adds to each grant's usage. A grant's usage is the sum over all receipts."""
    error: Problem | None = None
    detail: Detail | None = None
    salt: str | None = None
    """Random, so that the hash of an erased receipt confirms no guess at its body."""
    erased: str | None = None
    """Only in a remnant: the leaf hash of the body that is gone."""


class Attachment(Struct, frozen=True):
    """What goes to the archive beside receipt `seq`.

    `policy_set`: `content` is the set's document, whose SHA-256 is a `policy_digest`.
    `simulation_runs`: `content` is the path, from the workspace, of that receipt's runs as JSON lines.
    `simulation_models`: the same for documents that its `models` names, one on each line.
    """

    seq: int
    kind: AttachmentKind
    content: str
