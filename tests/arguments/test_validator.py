"""No argument keeps the host busy, whatever the upstream's schema. Unbounded, most of these take years."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from broker.arguments import validator as validating
from broker.arguments.regexes import MAX_TIMED_CHARACTERS
from broker.arguments.schemas import Arguments
from broker.domain.errors import Refusal
from broker.upstream.schema_checks import fits, schema_fault
from tests.upstream.support import Scripted, governed, tool

NEARLY = "a" * 80 + "!"
SLOW = r"^(?!\.)(a|aa)+$"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def refusal(schema, value):
    whole = {"properties": {"v": schema}}
    assert schema_fault(whole) is None
    try:
        Arguments(whole).parse({"v": value})
    except Refusal as refused:
        return refused.message
    return None


def places(pattern):
    """Each way in which a schema can apply a pattern to an agent's text."""
    keyed, named = {"patternProperties": {pattern: False}}, {NEARLY: 1}
    return [
        ({"pattern": pattern}, NEARLY),
        ({"not": {"not": {"pattern": pattern}}}, NEARLY),
        ({"$schema": DRAFT_7, "items": {"pattern": pattern}}, [NEARLY]),
        ({"propertyNames": {"pattern": pattern}}, named),
        ({"additionalProperties": False} | keyed, named),
        ({"not": {"not": {"additionalProperties": False} | keyed}}, named),
        ({"not": keyed}, named),
    ]


@pytest.mark.parametrize(("schema", "value"), places(SLOW) + places(r"^(a|aa)+\1$"))
def test_a_match_that_backtracks_is_cut_off_and_refuses_the_call(schema, value):
    assert "takes too long" in refusal(schema, value)


@pytest.mark.parametrize(("schema", "value"), places("^(a|aa)+$"))
def test_a_plain_pattern_is_decided_without_backtracking(schema, value):
    assert "takes too long" not in refusal(schema, value)


def test_a_match_that_was_cut_off_does_not_count_as_no_match():
    assert "takes too long" in refusal({"not": {"pattern": SLOW}}, NEARLY)


def test_many_matches_share_one_allowance():
    schema, text = {"items": {"not": {"pattern": SLOW}}}, "a" * 16 + "!"
    assert refusal(schema, [text]) is None
    assert "takes too long" in refusal(schema, [text] * 5000)
    assert refusal({"items": {"pattern": "^a+!$"}}, [text] * 5000) is None


def test_only_a_plain_pattern_takes_a_long_text():
    assert refusal({"pattern": "^(?:[a-z]{4})*$"}, "a" * 1_000_000) is None
    assert refusal({"pattern": "^(?!b)a"}, "a" * MAX_TIMED_CHARACTERS) is None
    assert "takes too long" in refusal({"pattern": "^(?!b)a"}, "a" * (MAX_TIMED_CHARACTERS + 1))
    assert "takes too long" in refusal({"pattern": ".{1,5000}[@#]"}, "a " * 500_000)


def test_counts_multiply_where_they_nest_and_nowhere_else():
    assert "takes too long" in refusal({"pattern": "(.{1,70}){1,70}[@#]"}, "a " * 35_000)
    digests = ":".join(["[a-f]{64}"] * 3)
    assert refusal({"pattern": f"^(?!b){digests}$"}, ":".join(["a" * 64] * 3)) is None
    assert refusal({"pattern": r"^(?:[a-z(]{4})*\(?(?:[a-z]{2}==|[a-z]{3}=)?$"}, "a" * 1_000_000) is None


def test_a_dialect_that_is_unknown_is_read_as_the_latest():
    with pytest.raises(Refusal, match="not of type"):
        Arguments({"$schema": "http://[", "properties": {"a": {"type": "string"}}}).parse({"a": 1})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+$", "a.b@c", "a..b@c"),
        (r"^(?!b)a$", "a", "a\n"),
        (r"^(?!b)[$]\$$", "$$", "$"),
        (r"^(?!b)a{e}b{2}$", "a{e}bb", "xbb"),
        (r"^(.)\1$", "aa", "ab"),
        (r"^.{1,5000}$", "a" * 5000, "a" * 5001),
    ],
    ids=range(6),
)
def test_the_engine_with_the_time_limit_reads_a_pattern_as_json_schema_does(pattern, good, bad):
    assert refusal({"pattern": pattern}, good) is None
    assert "does not match" in refusal({"pattern": pattern}, bad)


@pytest.mark.parametrize("pattern", ["(", "(?=a)((a{999}){999}){999}"])
def test_a_pattern_that_cannot_be_compiled_refuses_the_call(pattern):
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "patternProperties": {pattern: {}}}
    with pytest.raises(Refusal, match="pattern that cannot be used"):
        Arguments(schema).parse({"a": 1})


def test_a_schema_takes_only_so_long(monkeypatch):
    wide = {str(number): 0 for number in range(19_000)}
    assert refusal({"unevaluatedProperties": True}, wide) is None
    assert refusal({"uniqueItems": True}, [2**64 + number for number in range(19_000)]) is None
    monkeypatch.setattr(validating, "CHECK_S", 0.05)
    again, nested = {"type": "array", "items": {"$ref": "#/properties/v"}}, 0
    for _ in range(28):
        nested = [nested]
    assert "schema takes too long" in refusal({"anyOf": [again, again]}, nested)
    doubling = {"properties": {"a": {}}}
    for _ in range(40):
        doubling = {"if": doubling, "unevaluatedProperties": False}
    assert refusal({"not": doubling}, {"a": 1})


MEMBERS = st.sampled_from([True, False, {"type": "integer"}])
NAMES = st.sampled_from(["a", "ab", "b", "c"])


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, MEMBERS),
            "patternProperties": st.dictionaries(st.sampled_from(["^a", "b$", "^(?!a)"]), MEMBERS),
            "additionalProperties": MEMBERS,
        },
    ),
    st.dictionaries(NAMES, st.sampled_from([1, "x"])) | st.just("ab"),
)
def test_the_keywords_for_members_decide_as_the_librarys_do(schema, value):
    assert fits(schema, value) == Draft202012Validator(schema).is_valid(value)


@pytest.mark.anyio
async def test_the_server_gets_no_such_call_and_the_next_one_works(tmp_path):
    server = Scripted(tmp_path / "s", tool("name", {"text": {"type": "string", "pattern": SLOW}}))
    async with governed(tmp_path, server.table()) as (_, agent):
        with pytest.raises(Refusal, match="takes too long") as refused:
            await agent.call("s.name", {"text": NEARLY})
        await agent.result("s.name", {"text": "aaa"})
    assert (refused.value.code, server.calls) == ("invalid_request", [{"text": "aaa"}])
