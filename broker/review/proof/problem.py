"""What the solver's process is asked, and what it answers. A term is SMT-LIB text."""

from typing import Any, Literal

from msgspec import Struct

from broker.review.proof.patterns import Pattern


class Variable(Struct, frozen=True):
    name: str
    sort: str
    usual: str
    """The value that an example need not mention."""
    is_text: bool = False
    steps: tuple[int, ...] = ()
    """Of a number: what a round value is a multiple of, the roundest first."""


class Problem(Struct, frozen=True):
    script: str
    variables: tuple[Variable, ...]
    """Where not all can have their usual value, the last give way."""
    texts: tuple[str, ...]
    """Those that the numbers from 1 stand for. 0 is the tool's id, so that alike tools have one problem."""
    patterns: tuple[Pattern, ...]
    tests: tuple[tuple[int, str], ...]
    """Each use of a pattern: its number, and the term for the text."""


class Query(Struct, frozen=True):
    problem: Problem
    goal: str
    wants_example: bool
    timeout_s: float


class Answer(Struct, frozen=True):
    status: Literal["possible", "impossible", "unknown"]
    reason: str = ""
    values: dict[str, Any] = {}
    unusual: frozenset[str] = frozenset()
    texts: dict[int, str] = {}
    """For the numbers that stand for no text of the problem."""
