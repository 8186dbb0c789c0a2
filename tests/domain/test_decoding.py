import json
from contextlib import suppress
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Meta, Struct

from broker.domain.decoding import convert, parse_json
from broker.domain.errors import Refusal, nearest, quoted
from broker.domain.tokens import new_token


class Part(Struct, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=0)] = 0
    share: float = 0


class Order(Struct, forbid_unknown_fields=True):
    parts: list[Part]


def refusal(action, *arguments):
    with pytest.raises(Refusal) as caught:
        action(*arguments)
    assert caught.value.code == "invalid_request"
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" \r\n", "is empty"),
        (b'{"a": [{"x": NaN}]}', "`$.a[0].x` is NaN"),
        (b'{"a": {"x": -Infinity}}', "`$.a.x`"),
        (b'{"a": {"x": 1e999}}', "`$.a.x`"),
        (b'{"a": {"x": ' + b"9" * 5000 + b"}}", "`$.a.x`"),
        (b'{"long": [' + b"0.5," * 9000 + b"NaN]}", "NaN or infinite on line 1"),
        (b'{"b": "' + b"x" * 20_000 + b'",\n"a": -Infinity}', "infinite on line 2, after the field `a`"),
        (b'{"c": "' + b"x" * 20_000 + b'",\n"a": 1e999}', "out of range"),
        (b'{"a": 1,\n"b": [1,]}', "on line 2, after the field `b`"),
        (b'{"a": 1,\n"b": "x', "ends early on line 2, after the field `b`"),
        (b'{"a": "\\udc00x"}', "after the field `a`"),
        ('{"a": 1}'.encode("utf-16"), "not UTF-8"),
        ('{"a": "é"}'.encode("latin-1"), "not UTF-8"),
        (b'{"a": {"b": ' + b"[" * 7 + b"]" * 7 + b"}}", "more than 8 levels deep at `$.a.b`"),
        (b"[" * 500_000 + b"]" * 500_000, "more than 8 levels deep"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_is_not_json_is_refused_with_its_place(body, cause):
    assert cause in refusal(parse_json, body, 8)


def test_a_bom_crlf_the_deepest_nesting_and_a_long_integer_are_read_exactly():
    body = b'\xef\xbb\xbf{\r\n"a": [[9007199254740993]], "b": "[[[["\r\n}\r\n'
    assert parse_json(body, 3) == {"a": [[9007199254740993]], "b": "[[[["}


@given(st.text('{}[]",:\\ u0e9-.NaI\n', max_size=30).map(str.encode) | st.binary(max_size=20))
def test_any_bytes_give_the_standard_value_or_a_refusal(body):
    with suppress(Refusal):
        assert parse_json(body, 8) == json.loads(body)


def test_a_whole_number_with_a_point_is_an_integer():
    (part,) = convert({"parts": [{"count": 10.0, "share": 2.0}]}, Order).parts
    assert (repr(part.count), repr(part.share)) == ("10", "2.0")


@pytest.mark.parametrize("count", [1.5, -1, -1.0, 1e18, True, "1", None])
def test_any_other_count_is_refused_by_name(count):
    assert "`$.arguments.parts[0].count`" in refusal(
        convert, {"parts": [{"count": count}]}, Order, "arguments"
    )


def test_a_misspelt_field_gets_the_nearest_name_of_its_own_object():
    said = refusal(convert, {"parts": [{"cuont": 1}]}, Order)
    assert said == "unknown field `cuont` at `$.parts[0]` (did you mean `count`?)"


def test_the_nearest_name_ignores_case_and_else_lists_what_there_is():
    assert nearest("DELEGATE", ["delegate", "list"]) == "did you mean `delegate`?"
    assert nearest("zzz", ["list", "delegate"]) == "known: `delegate`, `list`"


def test_quoted_text_is_one_short_line_without_tokens():
    assert quoted("a\x1b[2J\n\u202e") == r"`a\x1b[2J\n\u202e`"
    assert quoted("x" * 1000, 3) == "`xxx…`"
    assert quoted(f"Bearer {new_token()}") == "`Bearer brk_…`"
