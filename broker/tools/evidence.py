"""Reading and comparing what simulations found."""

from base64 import b64encode
from hashlib import sha256
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from broker.domain.errors import Failure
from broker.domain.facts import Resource
from broker.domain.records import Record
from broker.gate.call import Call, Work
from broker.gate.tool import Tool, define
from broker.simulation.results import Comparison, Evidence
from broker.simulation.runner import Runner
from broker.tools.experiments import Arguments, Handle, as_failure
from broker.workspace import Workspace

PAGE_BYTES = 64 * 1024


class List(Arguments, kw_only=True):
    experiment: Handle
    cursor: Handle | None = None


class Listed(Struct):
    evidence: str
    revision: str
    runs: int
    successes: int
    success_rate: float | None
    seed: int
    created_at: str


class EvidencePage(Struct):
    evidence: list[Listed]
    next_cursor: str | None


class Read(Arguments, kw_only=True):
    evidence: Handle


class Artifact(Struct):
    artifact: str
    name: str
    sha256: str
    bytes: int
    pages: int


Findings = msgspec.defstruct(
    "Findings",
    [
        *((field.name, field.type) for field in msgspec.structs.fields(Evidence) if field.name != "files"),
        ("artifacts", list[Artifact]),
    ],
    namespace={"__doc__": Evidence.__doc__},
)


class Compare(Arguments, kw_only=True):
    a: Handle
    b: Handle


class ReadPage(Arguments, kw_only=True):
    artifact: Handle
    page: Annotated[int, Meta(ge=0, le=10**9, description="From 0")]


class Page(Struct):
    data: Annotated[str, Meta(description="Base64 of up to 64 KiB")]
    sha256: Annotated[str, Meta(description="Of this page's bytes")]
    pages: int
    artifact_sha256: Annotated[str, Meta(description="Of all pages, joined")]


def _pages(artifact: Record) -> int:
    return max(1, -(-int(artifact.body["bytes"]) // PAGE_BYTES))


def _list(call: Call, arguments: List) -> EvidencePage:
    records = call.store.records
    experiment = call.record(arguments.experiment, "experiment")
    after = call.record(arguments.cursor, "evidence").record_id if arguments.cursor else None
    page, more = call.listable(records.of_experiment(experiment.record_id, "evidence", after))
    listed = [
        Listed(
            evidence=call.handle(record),
            revision=records.handle(call.row.client_id, record.body["revision_id"], "revision"),
            created_at=record.created_at,
            **{name: record.body["summary"][name] for name in ("runs", "successes", "success_rate", "seed")},
        )
        for record in page
    ]
    return EvidencePage(listed, listed[-1].evidence if more else None)


def _read(call: Call, arguments: Read) -> dict[str, Any]:
    record = call.record(arguments.evidence, "evidence")
    # Evidence of 0.1.0 gains the newer fields.
    findings: dict[str, Any] = msgspec.to_builtins(msgspec.convert(record.body["summary"], Evidence))
    count = len(findings.pop("files"))
    # An evidence's artifacts are the records filed right after it.
    following = call.store.records.of_experiment(record.experiment_id, "artifact", record.record_id)
    call.handle(record)
    findings["artifacts"] = [
        Artifact(call.handle(file), file.body["name"], file.body["sha256"], file.body["bytes"], _pages(file))
        for _, file in zip(range(count), following, strict=False)
    ]
    return findings


def _compared(call: Call, arguments: Compare) -> list[Resource]:
    return [call.record(handle, "evidence").resource for handle in (arguments.a, arguments.b)]


def _name_both(call: Call, arguments: Compare, comparison: Comparison) -> Comparison:
    for handle in (arguments.a, arguments.b):
        call.handle(call.record(handle))
    return comparison


def evidence_tools(workspace: Workspace, runner: Runner) -> list[Tool]:
    async def compare(work: Work, arguments: Compare) -> Comparison:
        records = (work.store.records.by_handle(work.client_id, h) for h in (arguments.a, arguments.b))
        with as_failure():
            return await runner.compare(
                *(workspace.root / record.body["folder"] for record in records if record)
            )

    def read_page(call: Call, arguments: ReadPage) -> Page:
        artifact = call.record(arguments.artifact, "artifact")
        if arguments.page >= (pages := _pages(artifact)):
            raise Failure("unknown_page", f"there is no page {arguments.page}", f"pages are 0 to {pages - 1}")
        try:
            with (workspace.root / artifact.body["folder"] / artifact.body["name"]).open("rb") as file:
                file.seek(arguments.page * PAGE_BYTES)
                data = file.read(PAGE_BYTES)
        except OSError as error:
            raise Failure("artifact_missing", f"the artifact cannot be read: {error.strerror}") from None
        call.handle(artifact)
        return Page(b64encode(data).decode(), sha256(data).hexdigest(), pages, artifact.body["sha256"])

    return [
        define(
            "evidence.list",
            "List the evidence of every revision of an experiment, oldest first.",
            List,
            EvidencePage,
            discloses=True,
            names=lambda call, arguments: [call.record(arguments.experiment, "experiment").resource],
            begin=_list,
        ),
        define(
            "evidence.read",
            """Read what a simulation found: success rate, errors, torques, why runs failed, and the
            handles of its per-run table and trajectories.""",
            Read,
            Findings,
            discloses=True,
            names=lambda call, arguments: [call.record(arguments.evidence, "evidence").resource],
            begin=_read,
        ),
        define(
            "evidence.compare",
            "Compare two simulations that were started with the same seed, run for run.",
            Compare,
            Comparison,
            discloses=True,
            names=_compared,
            work=compare,
            finish=_name_both,
            effect="none",
        ),
        define(
            "artifacts.read",
            "Read one page of an artifact, a CSV file. Every page costs a call and its bytes.",
            ReadPage,
            Page,
            discloses=True,
            names=lambda call, arguments: [call.record(arguments.artifact, "artifact").resource],
            begin=read_page,
        ),
    ]
