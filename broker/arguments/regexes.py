"""A schema's regular expressions, matched so that no text can keep one busy for long.

Pydantic's engine never backtracks, and takes nearly every pattern. Look-arounds and back-references need
one that does, and `regex` is one that can be given a time limit.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache

import regex
from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_TIMED_CHARACTERS = 65_536
"""`regex` reads the clock only now and then, and may scan the text many times in between."""
_LINEAR_STEPS = 5_000_000
"""Without backtracking, each character can still cost as many steps as a count such as `{1,5000}` allows."""
_UNROLLED = 100_000
"""`regex` compiles `(a{300}){300}` to 90,000 nodes."""

_PIECE = re.compile(
    r"\\[pPN]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]"
    r"|(?P<count>\{(?:(?P<least>\d{1,9})|(?=,))(?:,(?P<most>\d{0,9}))?\})|[^\s*+?]",
    re.DOTALL,
)
# To `regex`, `$` also stands before a last line break, and `{e}` allows errors.
_AS_IN_JSON_SCHEMA = {"$": r"\Z", "{": r"\{"}


class UnusablePattern(Exception):
    """Neither engine takes it."""


def _size(source: str, end: str, in_sequence: Callable[[list[int]], int]) -> int:
    """Each piece counts as one, times the `end` of every count that it stands under."""
    groups = [[1]]
    for piece in _PIECE.finditer(source):
        if piece["count"]:
            groups[-1][-1] *= int(piece[end] or piece["least"] or 1) or 1
        elif piece[0] == "(":
            groups.append([1])
        elif piece[0] == ")" and len(groups) > 1:
            size = in_sequence(groups.pop())
            groups[-1].append(size)
        else:
            groups[-1].append(1)
    return in_sequence([size for group in groups for size in group])


class Pattern:
    def __init__(self, source: str) -> None:
        self._source = source
        self._widest, self._unrolled = _size(source, "most", max), _size(source, "least", sum)
        self._linear: Callable[[str], bool] | None = None
        with suppress(SchemaError):
            self._linear = SchemaValidator(core_schema.str_schema(pattern=source)).isinstance_python

    @cached_property
    def _timed(self) -> "regex.Pattern[str] | None":
        if self._unrolled <= _UNROLLED:
            with suppress(regex.error):
                return regex.compile(_PIECE.sub(lambda p: _AS_IN_JSON_SCHEMA.get(p[0], p[0]), self._source))
        return None

    def search(self, text: str, within_s: float) -> bool:
        """Raises TimeoutError where the answer would take too long."""
        if self._linear and self._widest * len(text) <= _LINEAR_STEPS:
            return self._linear(text)
        if not (self._linear or self._timed):
            raise UnusablePattern
        if self._timed is None or len(text) > MAX_TIMED_CHARACTERS:
            raise TimeoutError
        # It keeps the interpreter's lock, because its clock counts the time of every thread.
        return self._timed.search(text, timeout=within_s, concurrent=False) is not None


compiled = lru_cache(1024)(Pattern)
