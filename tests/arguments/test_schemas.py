import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from broker.arguments.cedar_types import input_type, to_cedar
from broker.arguments.schemas import Arguments
from broker.domain.errors import Refusal
from broker.upstream.schema_checks import fits, schema_fault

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
        ({"free": None}, {}),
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
        ({"anyOf": [CARD, WIRE]}, {"type": "card"}, {"type": "card", "amount": 10}),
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
    with pytest.raises(Refusal, match='"b" is a required property'):
        Arguments(record(["b"], a=FLAG, b={"$ref": "#/properties/a"})).parse({})


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"path": "a", "Path": "b"}, "unknown field `Path`"),
        ({"path": "a", "tree": {"branches": [{"Size": 1}]}}, "`Size` at `$.arguments.tree.branches[0]`"),
        ({"path": None}, '"path" is a required property'),
        ({"path": "a", "count": None}, 'null is not of type "integer" - at `$.arguments.count`'),
        ({"path": "a", "tree": {"branches": [{"size": "x"}]}}, "at `$.arguments.tree.branches[0].size`"),
        ({"path": "a", "count": 1.5}, "at `$.arguments.count`"),
        ({"path": "a", "count": True}, 'is not of type "integer"'),
        ({"path": "a", "count": "9" * 100_000}, 'is not of type "integer"'),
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
    assert fits({"uniqueItems": True}, [one, other]) is not equal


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


@pytest.mark.parametrize(
    "field",
    [
        {"type": "string", "nullable": True},
        {"type": "string", "enum": ["main"], "nullable": True},
        {"allOf": [{"type": "string"}], "nullable": True},
        {"type": ["string", "null"]},
    ],
)
def test_a_null_that_is_allowed_arrives_and_rules_see_no_default(field):
    schema = record(branch=field | {"default": "main"})
    for sent, seen in (({"branch": None}, {}), ({}, {"branch": "main"})):
        value = Arguments(schema).parse(sent)
        assert (value, to_cedar(value, input_type(schema))) == (sent or seen, seen)


@pytest.mark.parametrize("field", [FLAG, {"allOf": [FLAG]}, {"$ref": "#/properties/flag"}])
def test_a_null_that_is_not_allowed_never_becomes_the_default(field):
    with pytest.raises(Refusal, match="null is not of type"):
        Arguments(record(flag=FLAG, it=field)).parse({"it": None})


@pytest.mark.parametrize(
    ("step", "good", "bad"), [(0.01, 19.99, 19.995), (0.1, 0.3, 0.35), (1e-8, 1.1, 1e-9)]
)
def test_multiples_are_decimal(step, good, bad):
    arguments = Arguments(record(price={"multipleOf": step}))
    assert arguments.parse({"price": good}) == {"price": good}
    with pytest.raises(Refusal, match="not a multiple"):
        arguments.parse({"price": bad})


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"enum": list("abcde")}, "'x' is not one of ['a', 'b', 'c', 'd', 'e']"),
        ({"not": {"const": "x"}}, "'x' must not fit {'const': 'x'}"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, '"x" is not of type "integer"'),
    ],
)
def test_a_message_says_what_would_fit(field, message):
    with pytest.raises(Refusal) as refused:
        Arguments(record(it=field)).parse({"it": "x"})
    assert refused.value.message == f"{message} - at `$.arguments.it`"


@pytest.mark.parametrize("name", ["Page[Item]", "Map<string, int>", "größe", "a b", "a%20b"])
@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_reference_may_hold_what_a_uri_may_not(name, draft):
    schema = draft | record(it={"$ref": f"#/$defs/{name}"}) | {"$defs": {name.replace("%20", " "): FLAG}}
    assert schema_fault(schema) is None
    assert Arguments(schema).parse({}) == {"it": True}
