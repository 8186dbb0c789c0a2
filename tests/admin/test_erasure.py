"""Erasing in a real host. Leaving `bank` decides and adds up the whole record again."""

import asyncio
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import unicodedata
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, quote_plus
from uuid import uuid4

import duckdb
import pytest
import re2

from broker.admin import erasure
from broker.audit import database, selecting
from broker.audit.verify import verify
from broker.domain.actors import OWNER
from broker.domain.times import to_text
from broker.state import erasing, sqlite
from broker.workspace import Workspace
from tests.audit.scribe import query
from tests.gate.bank import bank, forbid, write
from tests.harness import EXPERIMENT_TOOLS, HostProcess, Time
from tests.migrating import die, die_at_rename, is_killed
from tests.people.support import APPEND, CLAIM, CONFIG, QUESTION, SECRET, refused, signed

pytestmark = pytest.mark.anyio

TEXT = "zoe.quill@example.org"
TOOLS = ["bank.*", "people.*", "agent_conversation.*", *EXPERIMENT_TOOLS]
WEBHOOK = '[[webhooks]]\nurl = "http://127.0.0.1:{port}/"\nsecret = {{ file = "../hook.key" }}\n'
TALLY = '[t]\ntools = ["bank.pay"]\nper = ["user"]\nwindow = "24h"\n'


@pytest.fixture
def unused_port():
    """Ours, and never listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def holders(root, text):
    """The files with the text in their bytes and, as DuckDB compresses strings, the tables with it."""
    # From copies: closing a file here would give up the locks that the host holds on it.
    copy = Path(root).with_name(uuid4().hex)
    subprocess.run(["cp", "-r", root, copy], check=True)
    wanted = text.lower()
    files = [file for file in copy.rglob("*") if file.is_file()]
    found = {file.name for file in files if wanted.encode() in file.read_bytes().lower()}
    with duckdb.connect(copy / "audit.duckdb") as archive:
        for table in database.tables(database.latest_version()):
            if wanted in str(archive.execute(f"FROM {table}").fetchall()).lower():
                found.add(table)
    shutil.rmtree(copy)
    return found


def blank(host):
    return {seq for (seq,) in query(host.workspace, "SELECT seq FROM receipts WHERE body IS NULL")}


def seqs_of(host, *operations):
    ids = {operation.operation_id for operation in operations}
    return {receipt.seq for receipt in host.receipts if receipt.operation_id in ids}


@pytest.mark.parametrize(
    "text", ['Zoë "Q" \\ 1/2', "李 😀", "a.b+c@d.org", "line\nbreak", "é" * 500], ids=range(5)
)
def test_text_is_found_however_it_is_escaped(text):
    escaped = json.dumps(text)
    spellings = [text, text.upper(), unicodedata.normalize("NFD", text), quote(text), quote_plus(text)]
    spellings += [
        escaped,
        json.dumps(escaped),
        escaped.replace("/", "\\/"),
        json.dumps(text, ensure_ascii=False),
    ]
    spellings += ["".join(f"\\u{unit}" for unit in text.encode("utf-16-be").hex(" ", 2).upper().split())]
    pattern = selecting.text_pattern(text)
    with closing(sqlite3.connect(":memory:")) as state:
        words = [erasing.plain_words(text)]
        candidates, parameters = sqlite.candidates("(SELECT ? AS data)", "1", ["data"], words)
        for spelling in [*spellings, other := text[:-1] + "#"]:
            in_archive = duckdb.execute("SELECT regexp_matches(?, ?)", (spelling, pattern)).fetchone()[0]
            rows = state.execute(candidates, [spelling.encode(), *parameters]).fetchall()
            in_state = any(re2.search(pattern.encode(), data) for _, data in rows)
            assert in_archive == in_state == (spelling != other), spelling


async def test_no_file_holds_the_text_and_all_else_stays(tmp_path):
    async with bank(tmp_path, forbid("context.tally.t > 3"), TALLY) as host:
        agent = await host.agent(TOOLS)
        kept = await agent.call("bank.pay", {"account": "someone else"})
        paid = await agent.call("bank.pay", arguments := {"account": TEXT.upper()}, request_id=uuid4())
        told = await agent.call("bank.check", {"say": (TEXT + "." * 20_000)[::-1]})
        failed = await agent.call("bank.check", {"say": TEXT[::-1], "ending": "error"})
        refusing = await agent.call("bank.risk")
        await host.resolve(agent, refusing, "deny", reason=f"not for {TEXT}")
        await host.act("inspect", client_id=agent.client_id, operation_id=told.operation_id)
        await host.host.mover.move()
        waiting = await agent.call("bank.risk", {"account": TEXT})
        asked = await agent.call("people.ask_question", QUESTION | {"prompt": f"Write to {TEXT}?"}, wait_s=0)
        await agent.result("agent_conversation.claim", CLAIM | {"session_id": "s"})
        for text in (f"Hello, {TEXT}", "Goodbye"):
            await agent.result("agent_conversation.append", APPEND | {"session_id": "s", "text": text})
        saved = await agent.prepared(name=f"for {TEXT}")
        run = await agent.call(
            "simulation.start", {"preparation": saved["preparation"], "runs": 1, "seed": 1}
        )
        assert (await agent.inspect(run, 60)).status == "succeeded"
        usage = query(host.workspace, "FROM grant_usage")
        assert {"receipts", "job.json", "state.sqlite-wal"} <= holders(host.workspace.root, TEXT)

        plan = await host.act("erase", match=TEXT, reason="asked", dry_run=True)
        assert (plan["cancelled"], plan["erased_receipt"], blank(host)) == (2, None, set())
        os.link(host.workspace.archive, former := tmp_path / "former")
        done = await host.act("erase", match=f" {TEXT} ", reason="asked")
        assert not host.workspace.archive.samefile(former), "its free blocks would keep the text, compressed"

        assert (done["unfinished"], done["stays_in"], holders(host.workspace.root, TEXT)) == ([], [], set())
        assert blank(host) >= seqs_of(host, paid, told, failed, refusing, waiting, asked, run)
        assert not blank(host) & seqs_of(host, kept)
        assert (await agent.inspect(kept)).result == kept.result
        assert query(host.workspace, "FROM grant_usage") == usage
        assert [event.text for event in host.store.sessions.events("s", 0, 9)] == [None, "Goodbye"]
        assert (await agent.inspect(waiting)).status == "cancelled"
        again = await agent.call("bank.pay", arguments, request_id=paid.operation_id)
        assert (again.status, again.error.code, again.receipt) == ("succeeded", "erased", paid.receipt)
        with refused("request_conflict"):
            await agent.call("bank.pay", request_id=paid.operation_id)
        assert [(await agent.call("bank.pay")).status for _ in range(2)] == ["succeeded", "denied"]
        assert (await agent.result("experiments.read", {"revision": saved["revision"]}))["name"] == ""

        # Two searches for different texts cannot be told apart.
        request_id = uuid4()
        for text in ("one thing", "another"):
            await host.perform("erase", {"match": text, "reason": "r"}, request_id=request_id)
        assert host.receipts[-1].detail.arguments == {"match": "(not recorded)", "reason": "r"}


async def test_a_user_goes_by_any_name_and_a_running_call_is_left(tmp_path, unused_port):
    (tmp_path / "portal.key").write_text(SECRET)
    (tmp_path / "hook.key").write_text("whsec_" + "a" * 44)
    async with bank(tmp_path, config=CONFIG + WEBHOOK.format(port=unused_port)) as host:
        await host.add_person("ada", email="ada@example.com")
        agent, adas = await host.agent(TOOLS), await host.agent(TOOLS, on_behalf_of="ada")
        zoe = {"user_context": signed(agent, "u-zoe77", tenant="acme")}
        others = [
            await agent.call("bank.pay", user_context=signed(agent, "u-zoe7", tenant="acme")),
            await agent.call("bank.pay", user_context=signed(agent, "u-zoe77", tenant="other")),
        ]
        risky = await agent.call("bank.risk", **zoe)
        await host.resolve(agent, risky, extend=True, reason="she lives in Elm Street")
        await agent.inspect(risky, 10)
        await agent.result("agent_conversation.claim", CLAIM | {"session_id": "s"}, **zoe)
        running = await agent.call("bank.pay", {"until": "now"}, wait_s=0, **zoe)

        done = await host.act("erase", user="U-Zoe77", tenant="acme", reason="asked")
        assert done["unfinished"] == [running.operation_id]
        assert (done["conversations"], done["standing_approvals"], done["webhook_messages"]) == (1, 1, 2)
        assert not blank(host) & seqs_of(host, running, *others)
        await host.finish(agent, running, "now")
        await host.act("erase", user="u-zoe77", reason="asked")
        assert holders(host.workspace.root, "u-zoe77") | holders(host.workspace.root, "Elm Street") == set()
        assert not blank(host) & seqs_of(host, others[0])

        hers = await adas.call("bank.pay")
        done = await host.act("erase", user="Ada@Example.com", reason="asked")
        assert blank(host) >= seqs_of(host, hers)
        assert "the state's people" in done["stays_in"]
        await host.enroll("Quillbot")
        done = await host.act("erase", match="quillbot", reason="asked", dry_run=True)
        assert done["stays_in"][::2] == [
            "the state's clients",
            "the names and settings in receipts' remnants",
        ]
        for wrong in (
            {"match": "ada", "reason": "Ada asked"},
            {"reason": "r"},
            {"match": " ", "reason": "r"},
        ):
            with refused("invalid_request"):
                await host.perform("erase", wrong)


async def test_retention_leaves_views_quorums_and_tallies_right(tmp_path):
    time = Time()
    quorum = forbid(
        '!context.approvals.contains("mine")', '== Action::"bank.edit"', notes='@approval("g") @quorum("2")'
    )
    rules = quorum + forbid("context.tally.t > 9", name="limit")
    async with bank(tmp_path, rules, TALLY, clock_time=time) as host:
        for name in ("ada", "bo", "cy"):
            await host.add_person(name, email=f"{name}@example.com", groups=["g"])
        agent = await host.teller(on_behalf_of="cy")
        old = await agent.call("bank.pay", {"account": TEXT})
        await host.pass_time(5 * 86400)
        await agent.presence()
        new, edit = await agent.call("bank.pay"), await agent.call("bank.edit")
        for name in ("ada", "bo"):
            await host.resolve(agent, edit, person=name)
        await agent.inspect(edit, 10)
        views = [query(host.workspace, f"FROM {view}") for view in ("clients", "grants", "grant_usage")]
        await host.host.eraser.retain(6)
        assert blank(host) == set()
    async with bank(tmp_path, clock_time=time, config="[bounds]\nretention_days = 3") as host:
        async with asyncio.timeout(30):
            while not any(receipt.detail.erasure for receipt in host.receipts):
                await asyncio.sleep(0.02)
        assert await host.host.eraser.finish() is None
        assert blank(host) == set(range(old.receipt.seq + 1))
        assert new.receipt.seq not in blank(host)
        assert [
            query(host.workspace, f"FROM {view}") for view in ("clients", "grants", "grant_usage")
        ] == views
        assert holders(host.workspace.root, TEXT) == set()

        write(tmp_path, tallies=TALLY.replace("24h", "48h") + '[ever]\ntools = ["bank.pay"]\n')
        assert [note.split("`")[1] for note in (await host.act("reload_policy"))["notes"]] == ["ever"]
        agent.gate = host.gate
        await agent.presence()
        await agent.call("bank.pay")
        assert host.receipts[-2].facts.chain[0].tally == {"t": 2, "ever": 2}


async def test_a_tally_is_checked_again_once_the_erased_calls_have_left_its_window(tmp_path):
    async with bank(tmp_path, tallies=TALLY) as host:
        agent = await host.teller()
        for account in (TEXT, "b", "c"):
            await agent.call("bank.pay", {"account": account})
        await host.pass_time(86401)
        await agent.presence()
        await agent.call("bank.pay")
        calls = asyncio.gather(*(agent.call("bank.check") for _ in range(20)))
        await host.act("erase", match=TEXT, reason="asked")
        assert {call.status for call in await calls} == {"succeeded"}
    assert verify(host.workspace, deep=True).unchecked_tallies == 2


async def test_text_that_was_only_in_an_expired_result_leaves_the_free_pages(tmp_path):
    async with bank(tmp_path) as host:
        agent = await host.agent(TOOLS)
        await agent.call("bank.check", {"say": (TEXT + "." * 20_000)[::-1]})
        await host.pass_time(8 * 86400)
        host.workspace.roles.mkdir()
        (host.workspace.roles / "own.cedar").write_text("// Ask Yan.")
        assert holders(host.workspace.root, TEXT)
        done = await host.act("erase", match=TEXT, reason="asked")
        assert (done["receipts"], done["operations"], done["stays_in"]) == (0, 0, [])
        assert holders(host.workspace.root, TEXT) == set()
        assert (await host.act("erase", match="ask yan", reason="r"))["stays_in"] == ["roles/own.cedar"]


async def test_an_auditors_lock_erases_nothing(tmp_path):
    async with bank(tmp_path) as host:
        with database.open_archive(host.workspace.archive):
            done = await host.perform("erase", {"before": to_text(host.clock.now_ms() + 1), "reason": "r"})
        assert "nothing was erased, because another program holds" in done.error.message


def erase_until(root, point):
    async def erase():
        async with erasure.eraser_of(Workspace(root)) as eraser:
            await eraser.erase(erasure.Erase(match=TEXT, reason="asked"), OWNER)

    if point == "rewritten":
        die_at_rename(0)
    else:
        setattr(erasing, "erase" if point == "found" else "batches", die)
    asyncio.run(erase())


async def test_a_kill_erases_all_or_nothing(tmp_path):
    async with bank(tmp_path / "start") as host:
        agent = await host.teller()
        paid = await agent.call("bank.pay", {"account": TEXT, "say": TEXT[::-1]})
    for point in ("found", "committed", "rewritten"):
        folder = shutil.copytree(tmp_path / "start", tmp_path / point)
        assert is_killed(erase_until, folder / "workspace", point)
        assert verify(Workspace(folder / "workspace")).erased == (0 if point == "found" else 2)
        if point != "found":
            async with bank(folder) as host:
                agent.gate = host.gate
                assert (await agent.inspect(paid)).result is None
                assert await host.host.eraser.finish() is None
                assert holders(host.workspace.root, TEXT) == set()


def test_the_command_shows_asks_and_works_with_the_host_running_or_not(tmp_path):
    with HostProcess(tmp_path, config='[telemetry]\nlog_level = "debug"') as host:
        agent = host.agent()
        with agent:
            agent.call(
                "experiments.save",
                {"task": "so101-reach", "goal": {"x": 0.2, "y": 0, "z": 0.1}, "name": TEXT},
            )
        command = ("audit", "erase", "--match", TEXT, "--reason", "asked")
        declined = host.cli(*command, input="n\n")
        assert declined.returncode == 1
        assert "2 of experiments.save" in declined.stderr
        assert holders(host.root, TEXT)
        assert "Erased, as receipt" in host.cli(*command, input="y\n").stderr
        assert holders(host.root, TEXT) == set()
        assert "was written anew" in host.cli(*command, input="y\n").stderr
    assert TEXT not in host.log.read_text()
    assert "is not a date" in host.cli("audit", "erase", "--before", "03/01/2026", "--reason", "r").stderr
    done = host.cli("audit", "erase", "--before", "2999-01-01 09:30", "--reason", "old", "--yes", "--json")
    assert json.loads(done.stdout)["receipts"] == verify(host.workspace, deep=True).erased - 2 > 0
