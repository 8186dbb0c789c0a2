"""`policy check` against the ranges and enums of a tool's schema."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from broker.arguments.cedar_types import decimal_text, input_type
from broker.domain.tools import Catalog
from broker.review.check import check
from broker.review.proof.contradictions import FaceValue
from broker.review.proof.solver import Solver
from tests.policy.helpers import CATALOG, forbid, tool, write

pytestmark = pytest.mark.usefixtures("one_solver")

COUNT = {"type": "integer", "minimum": 1, "maximum": 10}
SHARE = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
MONEY = {"type": "string", "enum": ["EUR", "USD"]}
SHOP = 'in Action::"domain:store"'


def findings(folder, condition, *schemas, **traits):
    tools = [tool(f"store.t{n}", {"x": schema, "to": MONEY}, **traits) for n, schema in enumerate(schemas)]
    rule = forbid("context.input has x && " + condition.replace("X", "context.input.x"), SHOP)
    return check(write(folder, {"mine.cedar": rule}), Catalog(tools=(*CATALOG.tools, *tools))).findings


@pytest.mark.parametrize(
    ("schema", "never", "sometimes"),
    [
        (COUNT, "X > 10", "X > 9"),
        (COUNT, "!(X >= 1 && X <= 10)", "!(X >= 2 && X <= 10)"),
        (SHARE, 'X.greaterThan(decimal("0.5"))', 'X.greaterThanOrEqual(decimal("0.5"))'),
        (SHARE, 'X.lessThanOrEqual(decimal("0.0"))', 'X.lessThanOrEqual(decimal("0.0001"))'),
        (MONEY, 'X == "eur"', 'X == "EUR"'),
        (MONEY, '!["EUR", "USD"].contains(X)', '!["EUR"].contains(X)'),
        (MONEY, 'X like "G*"', 'X like "U*"'),
        ({"enum": [1, 5, None]}, "X > 1 && X < 5", "X > 1"),
        ({"anyOf": [COUNT, {"const": 99}, {"type": "null"}]}, "X == 50", "X > 50"),
        ({"allOf": [COUNT, {"maximum": 5}]}, "X == 6", "X == 5"),
        ({"$ref": "#/properties/to"}, 'X == "GBP"', 'X == "USD"'),
        (COUNT | {"default": 0}, "X < 0", "X < 1"),
        ({"properties": {"n": COUNT}, "default": {"n": 20}}, "X has n && X.n > 20", "X has n && X.n > 10"),
    ],
)
def test_a_rule_that_no_valid_argument_meets_can_never_apply(tmp_path, schema, never, sometimes):
    (finding,) = findings(tmp_path, never, schema)
    assert (finding.severity, finding.line) == ("fault", 3)
    assert "no valid arguments" in finding.message
    assert findings(tmp_path, sometimes, schema) == []


def test_the_hint_gives_what_the_schema_allows(tmp_path):
    (finding,) = findings(tmp_path, "X > 10", COUNT)
    assert finding.hint == "the schema of `store.t0` has for `x` `minimum: 1`, `maximum: 10`"


def test_one_tool_in_its_scope_is_enough(tmp_path):
    assert findings(tmp_path, "X > 10", COUNT, {"type": "integer"}) == []


def test_a_path_is_not_held_to_its_enum_since_it_is_resolved(tmp_path):
    assert findings(tmp_path, 'X == "/srv/a"', {"enum": ["a"]}, paths=("x",)) == []


def test_a_schema_that_refers_to_itself_is_left_open(tmp_path):
    endless = {"type": "integer", "anyOf": [{"$ref": "#/properties/x"}] * 3}
    assert findings(tmp_path, "X > 10", endless) == []


NUMBERS = st.integers(-2, 2) | st.sampled_from([-1.5, 0.5, 0.00005, 0.0001, 0.00015, 0.0002, 1e15, -1e18])
KEYWORDS = st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const"])


@pytest.fixture(scope="module")
def solver():
    with closing(Solver()) as started:
        yield started


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(["integer", "number"]), st.dictionaries(KEYWORDS, NUMBERS, max_size=2), NUMBERS)
def test_every_valid_number_lies_in_the_range(solver, kind, keywords, value):
    spec = tool("store.t", {"x": {"type": kind, **keywords}})
    subject = {".": {"left": {".": {"left": {"Var": "context"}, "attr": "input"}}, "attr": "x"}}
    literal = {"decimal": [{"Value": decimal_text(value)}]} if kind == "number" else {"Value": int(value)}
    if Draft202012Validator(spec.input_schema).is_valid({"x": value}):
        face = FaceValue({"==": {"left": subject, "right": literal}}, solver)
        assert face.is_possible(spec, input_type(spec.input_schema))
