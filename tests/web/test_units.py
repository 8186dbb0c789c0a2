"""SignIns, the record and forms, with no server. Coroutines run in a thread, clear of Playwright's loop."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.audit.browsing import Filter
from broker.domain.actors import Actor
from broker.domain.errors import Refusal
from broker.domain.tokens import token_digest
from broker.people import forms
from broker.people.sign_ins import LINK_S, SignIns
from broker.shipped import DOCS
from broker.web.fields import data_of, faults_in_words, fields_of
from broker.web.record import RecordReader
from tests.harness import GOAL, local_host
from tests.web.scene import RULES

SHADOW = '@id("watch") @shadow forbid (principal, action == Action::"tasks.discover", resource);'


def in_own_loop(test):
    @wraps(test)
    def run(**fixtures):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, test(**fixtures)).result()

    return run


@in_own_loop
async def test_links_and_sessions_expire(tmp_path):
    async with local_host(tmp_path) as local:
        sessions = SignIns(local.store, local.clock, session_s=3600)
        local.host.actions.add([sessions.action("http://127.0.0.1:1", None)])
        for secret in ("early", "late"):
            await local.act("open_workbench", link_sha256=token_digest(secret).hex())
        cookie = await sessions.redeem("early", "/w/a")
        local.time.advance(LINK_S + 1)
        assert await sessions.redeem("late", "/w/b") is None
        assert sessions.find(cookie, "/w/a")
        assert sessions.find(cookie, "/w/b") is None
        local.time.advance(3600 - LINK_S)
        assert sessions.find(cookie, "/w/a") is None


@in_own_loop
async def test_a_person_with_no_credential_is_given_no_dead_link(tmp_path):
    async with local_host(tmp_path) as local:
        local.host.actions.add(
            [SignIns(local.store, local.clock, session_s=3600).action("http://127.0.0.1:1", None)]
        )
        await local.add_person("ada")
        with local.store.database:
            local.store.credentials.withdraw(Actor("person", "ada"))
        asked = await local.perform("open_workbench", {"link_sha256": "0" * 64, "person": "ada"})
        assert asked.error.code == "no_credential"
        assert "broker people reissue" in asked.error.hint


def matches(receipt, wanted):
    tests = {
        "rule": lambda rule: rule in receipt.rules + receipt.shadow,
        "since": lambda instant: receipt.recorded_at >= instant,
        "until": lambda instant: receipt.recorded_at < instant,
        "refused": lambda _: receipt.status == "denied",
    }
    return all(
        tests[name](value) if name in tests else (getattr(receipt, name) or "").startswith(value)
        for name, value in wanted.given.items()
    )


@in_own_loop
async def test_pages_read_the_same_record_wherever_its_receipts_lie(tmp_path):
    async with local_host(tmp_path, rules=RULES + SHADOW) as local:
        agent, record = await local.agent(), RecordReader(local.host)

        async def traffic():
            await agent.call("tasks.discover")
            await agent.call("experiments.save", GOAL | {"task": "so101-push"})
            return await agent.call("experiments.save", GOAL | {"name": f"gated {len(local.receipts)}"})

        gated = await traffic()
        assert await record.rule_hits() == {"watch": 1, "task-scope": 1, "gated-name": 1}
        await traffic()
        await local.host.mover.move()
        await local.resolve(agent, gated)
        await traffic()
        assert await record.rule_hits() == {"watch": 3, "task-scope": 3, "gated-name": 3}

        for wanted in [
            Filter(client_id=agent.client_id),
            Filter(decision="deny", grant_id=agent.grant_id),
            Filter(rule="watch"),
            Filter(rule="gated-name", kind="call"),
            Filter(tool="tasks.discover", status="succeeded"),
            Filter(since=local.receipts[-3].recorded_at, kind="outcome"),
            Filter(until=local.receipts[-3].recorded_at, grant_id=agent.grant_id[:8]),
            Filter(until="2001-01-01T00:00:00.000Z"),
            Filter(refused="1"),
        ]:
            seqs = []
            while page := (await record.lines(wanted, seqs[-1] if seqs else None, 2)).lines:
                seqs += [line.seq for line in page]
            assert seqs == [r.seq for r in reversed(local.receipts) if matches(r, wanted)], wanted
            assert (await record.lines(wanted, 5, 1, counted=True)).count == len(seqs), wanted

        def calls(hours):
            return sum(hour.allowed for hour in hours), sum(hour.denied for hour in hours)

        while (hours := await record.recent_calls()) is None:
            await asyncio.sleep(0.05)
        assert calls(hours) == (4, 3)
        await local.resolve(agent, await traffic(), "deny")
        assert calls(await record.recent_calls()) == (5, 5)

        timeline = await record.timeline(gated.receipt.seq, 100)
        assert [receipt.kind for receipt in timeline.receipts] == ["call", "approval", "call", "outcome"]
        before = (await record.lines(Filter(), None, 100)).lines
        await local.host.mover.move()
        assert (await record.lines(Filter(), None, 100)).lines == before


@in_own_loop
async def test_a_held_archive_leaves_the_newest_receipts_and_says_so(tmp_path):
    async with local_host(tmp_path) as local:
        await local.host.mover.move()
        with await local.host.mover.in_thread(lambda: duckdb.connect(local.workspace.archive)):
            await local.enroll()
            found = await RecordReader(local.host).lines(Filter(), None, 50)
        assert [line.tool for line in found.lines] == ["enroll"]
        assert found.problem.code == "archive_busy"


def filled(schema, *entered):
    return data_of(
        fields_of({"properties": {"x": schema}, "$defs": {"n": {"type": "integer"}}}), entered.__getitem__
    )


@pytest.mark.parametrize(
    ("schema", "entered", "data"),
    [
        ({"type": "integer"}, ["9007199254740993"], {"x": 9007199254740993}),
        ({"type": "number"}, [" 0.5 "], {"x": 0.5}),
        ({"type": "string"}, ["007"], {"x": "007"}),
        ({"type": "string"}, [""], {}),
        ({"type": "string", "maxLength": 900}, ["a\r\nb"], {"x": "a\nb"}),
        ({"type": "boolean"}, [], {"x": False}),
        ({"enum": [1, "1", None]}, ["1"], {"x": "1"}),
        ({"oneOf": [{"const": 7, "title": "Seven"}]}, ["0"], {"x": 7}),
        ({"type": "array", "items": {"enum": ["a", "b", "c"]}}, ["0", "2"], {"x": ["a", "c"]}),
        ({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, ["3"], {"x": 3}),
        ({"type": "object", "properties": {"y": {"type": "number"}}}, ["2"], {"x": {"y": 2}}),
        ({"type": "array"}, ["[1, 2]"], {"x": [1, 2]}),
    ],
)
def test_what_is_entered_gets_the_schemas_type(schema, entered, data):
    assert filled(schema, entered) == data


@pytest.mark.parametrize(
    ("schema", "entered"),
    [
        ({"type": "number"}, "nan"),
        ({"type": "number"}, "1,5"),
        ({"enum": ["a"]}, "1"),
        ({"type": "array"}, "["),
    ],
)
def test_what_does_not_fit_names_its_field(schema, entered):
    with pytest.raises(Refusal, match="`x`"):
        filled(schema, [entered])


KEYWORDS = st.sampled_from(
    ["properties", "type", "enum", "items", "anyOf", "oneOf", "$ref", "default", "const"]
)
SCHEMAS = st.recursive(
    st.sampled_from([None, True, 1, "#", "string", "array", "boolean"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=60)
@given(SCHEMAS)
def test_any_schema_gives_a_bounded_form(schema):
    fields = fields_of({"properties": {"x": schema, "itself": {"$ref": "#"}}})
    assert 0 < len(fields) <= 200
    assert isinstance(data_of(fields, lambda _: []), dict)


@pytest.mark.parametrize("repeated", [{"enum": list(range(2000))}, {"description": "x" * 10_000}])
def test_a_form_that_references_blow_up_becomes_one_field_for_json(repeated):
    def controls(count):
        properties = {f"p{number}": {"$ref": "#/$defs/it"} for number in range(count)}
        return [field.path for field in fields_of({"$defs": {"it": repeated}, "properties": properties})]

    assert controls(1) == [("p0",)]
    assert controls(100) == [()]


@in_own_loop
async def test_docs_mcp_serves_the_manual_with_no_workspace(tmp_path):
    from mcp import Client, StdioServerParameters

    command = ["-m", "broker", "docs-mcp", "--root", str(tmp_path / "none")]
    async with Client(StdioServerParameters(command=sys.executable, args=command)) as client:
        tools = (await client.list_tools()).tools
        assert {tool.name: tool.annotations.read_only_hint for tool in tools} == dict.fromkeys(
            ["list_docs", "read_doc", "search_docs"], True
        )
        page = await client.call_tool("read_doc", {"page": "workbench"})
        assert page.content[0].text == (DOCS / "workbench.md").read_text()
        found = await client.call_tool("search_docs", {"query": "public_url certificate"})
        assert "`workbench`" in found.content[0].text
        assert (await client.call_tool("read_doc", {"page": "../README"})).is_error
        assert "workbench" in [resource.name for resource in (await client.list_resources()).resources]
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("schema", "entered", "words"),
    [
        ({"type": "string"}, "", "must be filled in"),
        ({"type": "number", "minimum": 2}, "1", "must be at least 2"),
        ({"type": "number", "exclusiveMinimum": 1}, "1", "must be more than 1"),
        ({"type": "number", "exclusiveMaximum": 1}, "1", "must be less than 1"),
        ({"type": "number", "multipleOf": 0.5}, "0.7", "must be a multiple of 0.5"),
        ({"type": "integer"}, "0.7", "must be a whole number"),
        ({"type": "string", "maxLength": 1}, "ab", "may have at most 1 character"),
        ({"type": "string", "minLength": 3}, "ab", "needs at least 3 characters"),
        ({"type": "string", "format": "email"}, "ab", "must be a mail address"),
        ({"type": "string", "pattern": "^x"}, "ab", "must fit the pattern `^x`"),
        ({"type": "array", "items": {"enum": ["a"]}, "minItems": 1}, "", "needs at least 1 item"),
        ({"type": "boolean", "const": True}, "", "must be ticked"),
    ],
)
def test_a_fault_is_told_by_its_fields_label_in_plain_words(schema, entered, words):
    form = {"properties": {"x_1": schema | {"title": "The label"}}, "required": ["x_1"]}
    fields = fields_of(form)
    data = data_of(fields, lambda _: [entered])
    assert faults_in_words(fields, data, forms.check(form, data).faults) == [f"“The label” {words}."]
