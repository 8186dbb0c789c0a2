"""A parsed shell line, and the bounds on reading one."""

from typing import Literal, NamedTuple

from broker.arguments.shell_words import Piece, UnreadableLine, Word

MAX_DEPTH = 24
MAX_STEPS = 8_000
"""Tokens, and pieces of words. The host reads while every other call waits."""


class Redirection(NamedTuple):
    descriptor: str
    operator: str
    target: Word
    document: list[Piece]
    """A here-document's text, filled in when its line ends."""


class Node:
    """A command. Its `substitutions` run first, each in a subshell."""

    def __init__(
        self,
        kind: Literal[
            "simple", "list", "&&", "||", "|", "&", "!", "group", "subshell", "branch", "loop", "function"
        ],
        *children: "Node",
    ) -> None:
        self.kind, self.children = kind, list(children)
        self.words: list[Word] = []
        """A simple command's program and arguments, or a function's name."""
        self.values: list[Word] = []
        """Words that no program is given: assignments, a loop's list, the operands of `case` and `[[`."""
        self.redirections: list[Redirection] = []
        self.substitutions: list[Node] = []


class Survey:
    """What holds for a whole line, with all the scripts within it."""

    def __init__(self) -> None:
        self.steps = self.depth = 0
        self.evaluates = False
        """Whether bash takes some variable's value for arithmetic, in which `a[$(…)]` runs a command."""
        self.quotes_code = False
        """Whether a `$` or a backtick is quoted, so that a value may hold it."""

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise UnreadableLine("it has too many parts")

    def __enter__(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UnreadableLine(f"it is nested over {MAX_DEPTH} deep")

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
