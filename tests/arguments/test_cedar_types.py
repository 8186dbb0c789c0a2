from decimal import Decimal
from typing import Literal

import cedarpy
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.arguments.cedar_types import MAX_DEPTH, InvalidFact, decimal_text, input_type, to_cedar
from broker.policy.schema import Action, schema_text, type_text
from tests.policy.helpers import INTEGER, NUMBER, TEXT


def record(properties, **more):
    return {"type": "object", "properties": properties, **more}


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (10, "10.0000"),
        (10.0, "10.0000"),
        (0.50004, "0.5001"),
        (0.49999, "0.4999"),
        (-0.50004, "-0.5001"),
        (0.1, "0.1000"),
        (5e-324, "0.0001"),
        (-0.0, "0.0000"),
        (1e300, "922337203685477.5807"),
        (-(10**5000), "-922337203685477.5808"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers_become_decimals_rounded_to_odd(number, text):
    assert decimal_text(number) == text


@given(st.integers(-(10**9), 10**9), st.floats(-0.002, 0.002))
def test_rounding_never_changes_a_comparison_with_three_places(thousandths, offset):
    limit = Decimal(thousandths) / 1000
    number = float(limit) + offset
    assert Decimal(decimal_text(number)).compare(limit) == Decimal(repr(number)).compare(limit)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [INTEGER, {"type": "null"}]}, '"x"?: Long'),
        ({"type": ["string", "null"]}, '"x"?: String'),
        ({"type": ["integer", "number"]}, '"x": decimal'),
        ({"enum": ["a", "b"]}, '"x": String'),
        ({"const": True}, '"x": Bool'),
        ({"type": "array", "items": NUMBER}, '"x": Set<decimal>'),
        ({"type": "array", "prefixItems": [NUMBER, NUMBER], "items": False}, '"x": Set<decimal>'),
        ({"type": "array", "items": [TEXT, TEXT]}, '"x": Set<String>'),
        (
            {"allOf": [record({"a": TEXT}, required=["a"]), record({"b": TEXT})]},
            '"x": {"a": String, "b"?: String}',
        ),
        ({"$ref": "#/definitions/a~1b", "description": "d"}, '"x": Long'),
        (record({"__entity": TEXT, "ok": TEXT}), '"x": {"ok"?: String}'),
        (record({"next": {"$ref": "#/properties/x"}, "n": INTEGER}), '"x": {"n"?: Long}'),
        ({"anyOf": [INTEGER, TEXT]}, ""),
        ({"type": "object", "additionalProperties": TEXT}, ""),
        ({"type": "array"}, ""),
        ({"$ref": "https://schemas.invalid/x.json"}, ""),
        ({"$ref": "#"}, ""),
        (True, ""),
    ],
)
def test_a_schema_gives_one_type_or_is_left_out(schema, expected):
    declared = input_type(record({"x": schema}, required=["x"], definitions={"a/b": INTEGER}))
    assert type_text(declared) == "{" + expected + "}"
    assert declared.hidden == (() if expected else ("x",))


def test_a_tagged_union_from_msgspec_is_one_record():
    class Box(msgspec.Struct, tag="box"):
        size: float
        weight: int = 1

    class Ball(msgspec.Struct, tag="ball"):
        size: float
        weight: int = 2
        colour: Literal["red"] = "red"

    class Arguments(msgspec.Struct):
        shape: Box | Ball
        count: int = 3
        name: str | None = None

    declared = input_type(msgspec.json.schema(Arguments))
    shape = '{"type": String, "size": decimal, "weight"?: Long, "colour"?: String}'
    assert type_text(declared) == f'{{"shape": {shape}, "count": Long, "name"?: String}}'
    assert to_cedar({"shape": {"type": "box", "size": 1, "weight": 1.0}, "name": None}, declared) == {
        "shape": {"type": "box", "size": {"__extn": {"fn": "decimal", "arg": "1.0000"}}, "weight": 1},
        "count": 3,
    }


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INTEGER, 1.5),
        (INTEGER, True),
        (INTEGER, 2**63),
        (INTEGER, "1"),
        (INTEGER, float("inf")),
        (NUMBER, float("nan")),
        (NUMBER, False),
        (TEXT, {"__entity": {"type": "Client", "id": "c"}}),
        ({"type": "array", "items": TEXT}, ["a", None]),
        ({"type": "array", "items": TEXT}, "a"),
        (record({"a": TEXT}, required=["a"]), {}),
    ],
)
def test_a_value_of_another_type_is_a_fault(schema, value):
    with pytest.raises(InvalidFact, match=r"input\.x"):
        to_cedar({"x": value}, input_type(record({"x": schema})))


def test_a_default_of_the_wrong_type_is_not_filled_in():
    assert to_cedar({}, input_type(record({"x": {"type": "integer", "default": "many"}}))) == {}


def test_a_schema_that_unfolds_without_end_is_cut_short_and_keeps_its_other_arguments():
    levels = {f"l{n}": record({f"p{i}": {"$ref": f"#/$defs/l{n + 1}"} for i in range(20)}) for n in range(30)}
    deep = TEXT
    for _ in range(5000):
        deep = record({"a": deep})
    declared = input_type(
        record({"deep": deep, "wide": {"$ref": "#/$defs/l0"}, "n": INTEGER}, **{"$defs": levels})
    )
    assert type_text(declared.fields["deep"]).count("{") == MAX_DEPTH
    assert len(type_text(declared)) < 200_000
    assert declared.fields["n"].kind == "Long"


WORDS = st.sampled_from(
    ["object", "array", "string", "number", "null", "#", "#/properties/a", 'a"\\\n\u202e', "a"]
)
KEYS = st.sampled_from(
    ["type", "properties", "items", "anyOf", "allOf", "$ref", "enum", "required", "default", "a"]
)
JUNK = st.recursive(
    WORDS | st.none() | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | WORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=60)
@given(st.dictionaries(WORDS, JUNK | st.just(TEXT), max_size=3))
def test_any_json_as_a_schema_gives_a_valid_cedar_schema(properties):
    action = Action(("call", 'label:"; action'), input_type(record(properties)))
    cedarpy.Schema.from_str(schema_text({'odd."tool\n': action}, {}))
