"""A word of a shell line: what is known of it before the line runs.

The shell_*.py modules and shell.py also run in `broker hook`, which must start quickly, so they import only
light modules of the standard library.
"""

import re
from typing import Literal, NamedTuple

MAX_BRACE_WORDS = 256

HOME, FOLDER = "\0h", "\0f"
"""In a pattern, these stand for the home and the working folder. No line holds a NUL."""

Kind = Literal["bare", "quoted", "home", "folder", "pipe", "one", "many"]
"""`pipe` is a process substitution. `one` is any other expansion, and `many` one that may split."""

_SPECIAL = re.compile(r"[*?[]")
_ASSIGNED_TILDE = re.compile(r"\w+\+?=(.*:)?~", re.DOTALL)
_BRACES = re.compile(r"\{[^{},]*,[^{}]*\}")


class UnreadableLine(ValueError):
    """What the line would run or write cannot be told. The message says why."""


class Piece(NamedTuple):
    kind: Kind
    text: str
    """Without quotes. An expansion is as it was written."""


class Word(NamedTuple):
    pieces: tuple[Piece, ...]

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces])

    @property
    def is_glob(self) -> bool:
        bare = "".join([piece.text for piece in self.pieces if piece.kind == "bare"])
        return "*" in bare or "?" in bare or "]" in bare.partition("[")[2]

    @property
    def known(self) -> bool:
        return all(piece.kind in ("bare", "quoted") for piece in self.pieces) and not self.is_glob

    @property
    def splits(self) -> bool:
        return any(piece.kind == "many" for piece in self.pieces)

    @property
    def pattern(self) -> str | None:
        """The files that it may name, as `glob` takes them. None if that cannot be told."""
        parts = []
        for kind, text in self.pieces:
            if kind in ("pipe", "one", "many"):
                return None
            parts.append({"bare": text, "home": HOME, "folder": FOLDER}.get(kind) or escaped(text))
        return "".join(parts)

    @property
    def program(self) -> str:
        """The last step of its path, which may be known where the folder is not."""
        name = ""
        if not (self.splits or self.is_glob):
            for kind, text in reversed(self.pieces):
                if kind not in ("bare", "quoted"):
                    break
                name = text + name
                if "/" in text:
                    return name.rpartition("/")[2]
            else:
                return name
        raise UnreadableLine("a program's name is not known until the line runs")


def plain(text: str) -> Word:
    return Word((Piece("quoted", text),))


def is_relative(pattern: str) -> bool:
    return FOLDER in pattern or not pattern.startswith(("/", HOME))


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", text)


def expanded(word: Word) -> list[Word]:
    """After the expansion of braces and of `~`. Ranges and nested braces are left unknown."""
    # The lexer gives each bare brace and comma a piece of its own, so a shape has a character for each piece.
    shape = "".join([_shape(piece) for piece in word.pieces]) if len(word.pieces) > 2 else ""
    rest = _BRACES.sub("", shape)
    if "{" in rest or "}" in rest:
        if re.search("[,.]", shape.partition("{")[2].rpartition("}")[0]):
            return [Word((Piece("many", word.text),))]
        return [with_tilde(word)]
    choices: list[tuple[Piece, ...]] = [()]
    end = 0
    for group in _BRACES.finditer(shape):
        options, start = [], group.start() + 1
        for option in group[0][1:-1].split(","):
            options.append(word.pieces[end : group.start()] + word.pieces[start : start + len(option)])
            start += len(option) + 1
        if len(choices) * len(options) > MAX_BRACE_WORDS:
            raise UnreadableLine(f"braces make over {MAX_BRACE_WORDS} words")
        choices, end = [choice + option for choice in choices for option in options], group.end()
    if end and any(kind != "quoted" and "$" in text for kind, text in word.pieces[1:]):
        return [Word((Piece("many", word.text),))]  # `{$a,b}c` reads `$ac`.
    return [with_tilde(Word(pieces)) for choice in choices if (pieces := choice + word.pieces[end:])]


def _shape(piece: Piece) -> str:
    if piece.kind == "bare" and piece.text in ("{", ",", "}"):
        return piece.text
    return "." if ".." in piece.text else "x"


def with_tilde(word: Word) -> Word:
    (kind, text), rest = word.pieces[0], word.pieces[1:]
    if kind != "bare" or "~" not in text:
        return word
    if text.startswith("~/") or (text == "~" and (not rest or rest[0].text.startswith("/"))):
        return Word((Piece("home", "~"), *([Piece("bare", text[1:])] if text[1:] else []), *rest))
    if text.startswith("~"):
        user, slash, path = text.partition("/")
        return Word((Piece("one", user), *([Piece("bare", slash + path)] if slash else []), *rest))
    if assigned := _ASSIGNED_TILDE.match(text):
        value = with_tilde(Word((Piece("bare", text[assigned.end() - 1 :]), *rest)))
        return Word((Piece("bare", text[: assigned.end() - 1]), *value.pieces))
    return word
