import socket

import pytest

from broker.config.upstreams import Upstream
from broker.upstream.schema_checks import fits, schema_fault, usable_by_strict_clients
from broker.upstream.tools import unusable
from broker.upstream.treatment import spec_of

DRAFTS = ["http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#", "unknown"]


@pytest.mark.parametrize("definition", [{}, {"inputSchema": None}, {"inputSchema": {"type": "string"}}])
def test_a_tool_without_a_schema_for_an_object_is_unusable(definition):
    assert "input schema" in unusable("t", definition)


def test_a_schema_without_a_type_is_listed_as_an_objects():
    assert unusable("t", {"inputSchema": {}}) is None
    assert spec_of("s", Upstream(command=["s"]), "t", {"inputSchema": {}}).input_schema == {"type": "object"}


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize(
    ("field", "strict"),
    [
        ({"pattern": r"^\p{L}+$"}, True),
        ({"pattern": "[^]"}, True),
        ({"pattern": r"[\w-.]"}, False),
        ({"type": "string", "nullable": True}, True),
        ({"nullable": True}, False),
    ],
)
def test_the_gate_takes_more_than_a_strict_client_does(draft, field, strict):
    schema = {"$schema": draft, "properties": {"a": field}}
    assert (schema_fault(schema), usable_by_strict_clients(schema)) == (None, strict)


@pytest.mark.parametrize("schema", [{"$ref": "#/gone"}, {"properties": 3}, {"$ref": "#/x", "x": {"type": 3}}])
def test_nothing_fits_a_broken_schema(schema):
    assert schema_fault(schema)
    assert not usable_by_strict_clients(schema)
    assert not fits(schema, {})


def test_a_result_must_keep_to_its_formats():
    assert fits({"format": "date"}, "2026-02-28")
    assert not fits({"format": "date"}, "2026-02-30")


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef", "$schema"])
def test_nothing_is_fetched(keyword, tmp_path):
    (tmp_path / "s.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for uri in (f"http://127.0.0.1:{server.getsockname()[1]}/s.json", (tmp_path / "s.json").as_uri()):
            for schema in ({keyword: uri}, {"properties": {"a": {keyword: uri}}}):
                fault = schema_fault(schema)
                assert keyword == "$schema" or "not within it" in fault
        with pytest.raises(BlockingIOError):
            server.accept()
