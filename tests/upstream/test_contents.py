import tomllib

import pytest

from broker.arguments.cedar_types import input_type
from broker.arguments.schemas import Arguments
from broker.domain.errors import Refusal
from broker.plugin import Fields
from broker.plugin import tool as plugin_tool
from broker.upstream.fields import with_fields
from tests.harness import write_workspace
from tests.upstream.support import Scripted, governed, tool, upstream_cli

TEXT = {"type": "string"}
ARGUMENTS = {
    "url": TEXT,
    "to": TEXT,
    "query": TEXT,
    "count": {"type": "integer"},
    "parameters": {"type": "object"},
}
SEND = tool("send", ARGUMENTS, description="Mails the result of a PostgreSQL query.")


@pytest.mark.anyio
async def test_declared_arguments_are_read_and_typed_fields_are_enforced(tmp_path):
    server = Scripted(tmp_path / "s", SEND)
    table = """band = "standard"
        [upstreams.s.tools.send]
        urls = ["url", "parameters.hook"]
        emails = ["to"]
        sql = { query = "postgres" }
        fields = { parameters.amount = "integer", "parameters.hook" = "strings" }"""
    rule = """@id("small") forbid (principal, action == Action::"s.send", resource)
        when { context.input has parameters.amount && context.input.parameters.amount > 500 };"""
    async with governed(tmp_path, server.table(more=table), rule) as (host, agent):
        free = {"amount": 500, "note": {"any": [1]}}
        await agent.result("s.send", {"url": "HTTP://A.test", "parameters": free | {"hook": ["ws:b.test"]}})
        assert (await agent.call("s.send", {"parameters": {"amount": 501}})).error.rules == ("small",)
        for wrong in ({"amount": "501"}, {"Amount": 501}, {"HOOK": ["x"]}, '{"amount": 501}'):
            with pytest.raises(Refusal, match="parameters"):
                await agent.call("s.send", {"parameters": wrong})
        contents = host.host.registry.tools["s.send"].parse({"to": "a", "query": "TABLE t"}).contents
    assert server.calls == [{"url": "http://a.test/", "parameters": free | {"hook": ["ws://b.test/"]}}]
    assert (contents.sql[0].tables, contents.unreadable) == (("t",), ("email",))


@pytest.mark.parametrize(
    "free",
    [
        {},
        True,
        {"type": "object", "additionalProperties": {}},
        {"anyOf": [{"type": "object"}, {"type": "null"}], "default": None},
        {"$ref": "#/definitions/free"},
        {"type": "object", "properties": {"a": {"type": "object"}, "other": TEXT}},
    ],
)
def test_a_field_is_typed_in_each_form_of_free_object(free):
    draft = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"free": {"type": "object"}},
    }
    schema = with_fields(draft | {"type": "object", "properties": {"p": free}}, {"p.a.b": "integer"})
    assert input_type(schema).fields["p"].fields["a"].fields["b"].kind == "Long"
    sent = {"p": {"a": {"b": 1, "c": [2]}, "other": "x"}}
    assert Arguments(schema).parse(sent) == sent
    for wrong in ({"a": {"b": "1"}}, {"a": {"B": 1}}, {"A": {"b": 1}}, {"a": [{"b": 1}]}):
        with pytest.raises(Refusal):
            Arguments(schema).parse({"p": wrong})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ('urls = ["ulr"]', "did you mean `url`"),
        ('emails = ["count"]', "not a string"),
        ('urls = ["url"], redact = ["url"]', "also in `redact`"),
        ('urls = ["parameters.url"]', "give it a type in `fields`"),
        ('sql = { query = "postgresql" }', "did you mean `postgres`"),
        ('fields = { paramters.a = "string" }', "did you mean `parameters`"),
        ('fields = { parameters.a = "int" }', "'integer'"),
        ('fields = { count.a = "string" }', "not within an object"),
        ('fields = { count = "string" }', "rules out"),
        ('fields = { "parameters.a" = "string", "parameters.a.b" = "string" }', "declared twice"),
        ('fields = { parameters.a = "string" }, redact = ["parameters"]', "also in `redact`"),
    ],
)
def test_a_mistaken_declaration_is_named(tmp_path, setting, message):
    write_workspace(
        tmp_path / "w", Scripted(tmp_path / "s", SEND).table(more=f"tools.send = {{ {setting} }}")
    )
    done = upstream_cli(tmp_path / "w", "accept", "s", "--yes")
    assert done.exit_code != 0
    assert message in done.output


@pytest.mark.parametrize("flags", [[], ["--yes"]])
def test_contents_are_proposed_only_to_an_owner_who_confirms(tmp_path, flags):
    search = tool("search", {"query": TEXT, "to": TEXT, "url_count": TEXT})
    server, root = Scripted(tmp_path / "s", SEND, search, tool("run", {"sql": TEXT})), tmp_path / "w"
    done = upstream_cli(root, "add", "s", *flags, "--", *server.command, input="y")
    assert "`run` seems to take SQL" in done.output
    proposed = {"send": {"urls": ["url"], "emails": ["to"], "sql": {"query": "postgres"}}}
    written = tomllib.loads((root / "broker.toml").read_text())["upstreams"]["s"].get("tools")
    assert written == (None if flags else proposed)
    assert ("query=postgres" in upstream_cli(root, "list", "s").output) == (not flags)


def test_a_plug_in_declares_contents_too():
    class Page(Fields):
        url: str

    def fetch(arguments: Page) -> Page:
        return arguments

    parsed = plugin_tool("a.fetch", urls=("url",))(fetch).parse({"url": "HTTP://A.test"})
    assert (parsed.value.url, parsed.contents.urls[0].host) == ("http://a.test/", "a.test")
    for wrong in ({"emails": ("to",)}, {"sql": {"url": "pg"}}, {"urls": ("url",), "redact": ("url",)}):
        with pytest.raises(TypeError, match=r"no argument|unknown dialect|cannot redact"):
            plugin_tool("a.fetch", **wrong)(fetch)
