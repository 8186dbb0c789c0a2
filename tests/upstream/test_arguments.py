import os
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from broker.arguments import paths
from broker.arguments.schemas import Arguments, schema_fault
from broker.arguments.validator import one_allowance
from broker.domain.errors import Refusal
from broker.upstream.stdio import Lines

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "count": {"type": "integer", "default": 5},
        "note": {"type": ["string", "null"], "default": None},
        "misfit": {"type": "string", "default": 0},
        "free": {"type": "object"},
        "tree": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]},
    },
    "required": ["path"],
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "size": {"type": "integer", "default": 1},
                "branches": {"type": "array", "items": {"$ref": "#/$defs/tree"}},
            },
        }
    },
}


@pytest.mark.parametrize(
    ("sent", "settled"),
    [
        ({}, {}),
        ({"count": None}, {}),
        ({"count": 10.0}, {"count": 10}),
        ({"note": None}, {"note": None}),
        ({"free": {"any": {"thing": None}}}, {"free": {"any": {"thing": None}}}),
        ({"tree": {"branches": [{"size": 2.0}]}}, {"tree": {"branches": [{"size": 2}], "size": 1}}),
    ],
)
def test_arguments_settle_into_one_value(sent, settled):
    assert repr(Arguments(SCHEMA).parse({"path": "a", **sent})) == repr(
        {"path": "a", **settled} | {"count": settled.get("count", 5)}
    )


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


FLAG = {"type": "boolean", "default": True}
CARD = record(["type"], type={"const": "card"}, amount={"type": "number", "default": 10})
WIRE = record(["type"], type={"const": "wire"}, amount={"type": "number", "default": 5000})
READ = record(["key"], kind={"const": "read", "default": "read"}, key={})
DROP = record(["key"], kind={"const": "drop", "default": "drop"}, key={}, table={})


@pytest.mark.parametrize(
    ("schema", "sent", "settled"),
    [
        ({"oneOf": [CARD, WIRE]}, {"type": "wire"}, {"type": "wire", "amount": 5000}),
        ({"anyOf": [CARD, WIRE]}, {"type": "card", "amount": None}, {"type": "card", "amount": 10}),
        (
            {"anyOf": [CARD, {"items": WIRE, "type": "array"}]},
            [{"type": "wire"}],
            [{"type": "wire", "amount": 5000}],
        ),
        ({"anyOf": [READ, DROP]}, {"key": 1}, {"key": 1, "kind": "read"}),
        ({"anyOf": [READ, DROP]}, {"key": 1, "table": 2}, {"key": 1, "table": 2, "kind": "drop"}),
        ({"if": record(["a"]), "then": record(a={}, b=FLAG)}, {"a": 1}, {"a": 1, "b": True}),
        ({"if": record(["a"]), "then": record(a={}, b=FLAG)}, {}, {}),
        (record(a=FLAG, b={"$ref": "#/properties/it/properties/a"}), {}, {"a": True, "b": True}),
        (record(a={"anyOf": [FLAG, {"type": "null"}]}), {}, {"a": True}),
        (record(a={"anyOf": [FLAG, {"type": "null"}], "default": None}), {}, {}),
        (record(a=record(b=FLAG) | {"default": {}}), {}, {"a": {"b": True}}),
        ({"additionalProperties": record(b=FLAG)}, {"a": {}}, {"a": {"b": True}}),
    ],
)
def test_no_default_is_left_for_the_server_to_fill_in(schema, sent, settled):
    assert Arguments(record(it=schema)).parse({"it": sent}) == {"it": settled}


def test_a_required_field_does_not_take_the_default_of_the_field_that_it_refers_to():
    with pytest.raises(Refusal, match="'b' is a required property"):
        Arguments(record(["b"], a=FLAG, b={"$ref": "#/properties/a"})).parse({})


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"path": "a", "Path": "b"}, "unknown field `Path`"),
        ({"path": "a", "tree": {"branches": [{"Size": 1}]}}, "`Size` at `$.arguments.tree.branches[0]`"),
        ({"path": None}, "'path' is a required property"),
        ({"path": "a", "count": 1.5}, "at `$.arguments.count`"),
        ({"path": "a", "count": True}, "is not of type 'integer'"),
        ({"path": "a", "count": "9" * 100_000}, "is not of type 'integer'"),
    ],
)
def test_bad_arguments_are_named(sent, message):
    with pytest.raises(Refusal) as refused:
        Arguments(SCHEMA).parse(sent)
    assert message in refused.value.message
    assert len(refused.value.message) < 500


@pytest.mark.parametrize("allowing", [{"additionalProperties": True}, {"patternProperties": {"^[xP]": {}}}])
def test_a_schema_may_allow_undeclared_arguments_but_no_other_spelling(allowing):
    arguments = Arguments(SCHEMA | allowing)
    assert arguments.parse({"path": "a", "x": 1})["x"] == 1
    with pytest.raises(Refusal, match="unknown field `PATH`"):
        arguments.parse({"path": "a", "PATH": "b"})


def test_a_tool_that_declares_nothing_takes_nothing():
    with pytest.raises(Refusal, match="unknown field `x`"):
        Arguments({"type": "object"}).parse({"x": 1})


def test_draft_seven_is_read_as_draft_seven():
    pair = {"type": "array", "items": [{"type": "integer"}, {"$ref": "#/definitions/name"}]}
    draft = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"name": {"type": "string"}},
    }
    arguments = Arguments(draft | {"properties": {"pair": pair}})
    assert schema_fault(draft | {"properties": {"pair": pair}}) is None
    assert arguments.parse({"pair": [1, "a"]}) == {"pair": [1, "a"]}
    with pytest.raises(Refusal):
        arguments.parse({"pair": [1, 2]})


@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"properties": {"a": {"type": "strng"}}}, "is invalid"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "which is not within it"),
        ({"properties": {"a": {"$ref": "#/$defs/missing"}}}, "which is not within it"),
        ({"$schema": 7}, "is invalid"),
        ({"$ref": "#"}, "without end"),
        ({"properties": {"a": {"$dynamicRef": "other.json"}}}, "which is not within it"),
        ({"allOf": [{"patternProperties": {"^x": {}}}], "unevaluatedProperties": False}, "has both"),
    ],
)
def test_a_schema_that_cannot_be_used_says_why(schema, fault):
    assert fault in schema_fault(schema)


@pytest.mark.parametrize(
    "given",
    ["", "relative", "/a\0b", "/a/.env ", '/a/.env"', "/a\\b", "/$HOME/a", "/${home}", "/" + "a" * 5000, 7],
)
def test_a_path_that_could_mean_another_is_refused(given):
    with pytest.raises(Refusal):
        paths.resolve(given, "path", None)


@pytest.mark.parametrize("name", ["$id.tsx", "Outer$Inner.class", "~$report.docx"])
def test_a_dollar_sign_in_an_ordinary_name_is_no_variable(tmp_path, name):
    assert paths.resolve(name, "path", tmp_path) == str(tmp_path / name)


def test_a_link_is_resolved_even_behind_a_loop_or_another_unicode_form(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "café").symlink_to("target")
    for sent in ("loop/../café", "missing/../café", unicodedata.normalize("NFD", "café")):
        assert paths.resolve(sent, "path", tmp_path) == str(tmp_path / "target")


def test_a_link_to_a_name_that_is_not_text_is_refused(tmp_path):
    os.symlink(b"caf\xe9", tmp_path / "link")  # noqa: PTH211
    with pytest.raises(Refusal, match="not UTF-8"):
        paths.resolve("link", "path", tmp_path)


def test_where_the_disk_ignores_case_rules_get_the_spelling_on_disk(tmp_path, monkeypatch):
    (tmp_path / ".env").touch()
    exists = os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: exists(path) or path.lower().endswith("/.env"))
    assert paths.resolve(".ENV", "path", tmp_path) == str(tmp_path / ".env")
    assert paths.resolve("New", "path", tmp_path) == str(tmp_path / "New")


def test_a_call_lists_a_folder_once_and_names_only_so_much(tmp_path, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    names = [f"é{number}" for number in range(50)]
    assert len(paths.resolve_arguments({"all": names}, ["all"], tmp_path)) == 50
    assert listed.count(str(tmp_path)) == 1
    with pytest.raises(Refusal, match="20000 parts"):
        paths.resolve_arguments({"all": ["/a" * 2000] * 11}, ["all"], None)


def test_arguments_hold_only_so_many_values():
    arguments = Arguments({"properties": {"rows": {}}})
    assert arguments.parse({"rows": [0] * 19_999})
    with pytest.raises(Refusal, match="at most 20000 values"):
        arguments.parse({"rows": [[0] * 200] * 100})


JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, 1.5, "1", "True"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(JSON, JSON)
def test_items_are_unique_as_json_schema_defines_it(one, other):
    equal = Draft202012Validator({"const": one}).is_valid(other)
    with one_allowance():
        assert Arguments({"uniqueItems": True}).validator.is_valid([one, other]) is not equal


def test_no_value_makes_a_keyword_run_for_hours():
    properties = {"set": {"uniqueItems": True}, "name": {"pattern": "^([a-z]+-?)+$"}, "inner": {"$ref": "#"}}
    arguments = Arguments({"$schema": "http://json-schema.org/draft-07/schema#", "properties": properties})
    sent = {"set": [{"n": number} for number in range(9000)], "name": "a-b"}
    assert arguments.parse({"inner": sent}) == {"inner": sent}
    for name in ("a" * 60 + "!", "a\n"):
        with pytest.raises(Refusal, match="does not match"):
            arguments.parse({"inner": {"name": name}})


def test_a_pattern_may_look_around_and_matches_anywhere():
    arguments = Arguments({"properties": {"a": {"pattern": r"^(?!\.)\S+$"}, "b": {"pattern": "x"}}})
    assert arguments.parse({"a": "env", "b": "axb"})
    with pytest.raises(Refusal, match="does not match"):
        arguments.parse({"a": ".env"})


@given(st.lists(st.integers(0, 900), max_size=6), st.integers(1, 700))
def test_lines_are_the_same_however_they_arrive(lengths, chunk):
    lines = [(b"abcdefg" * 200)[:length] for length in lengths]
    stream, seen = b"".join(line + b"\n" for line in lines), []
    splitter = Lines(600, seen.append, lambda *ends: seen.append(ends))
    for start in range(0, len(stream), chunk):
        splitter.data_received(stream[start : start + chunk])
    assert seen == [line if len(line) <= 600 else (line[:256], line[-256:]) for line in lines]
