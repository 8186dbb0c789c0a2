"""A schema's regular expressions, read as JavaScript reads them, and matched in bounded time.

RE2 never backtracks, and takes nearly every pattern. Look-arounds and back-references need an engine that
does, and `regex` is one that can be given a time limit. The engines in jsonschema-rs cannot.
"""

import re
from contextlib import suppress

import re2
import regex

MAX_TIMED_CHARACTERS = 65_536
"""`regex` reads the clock only now and then, and may scan the text many times in between."""
_LINEAR_STEPS = 50_000_000
"""Without backtracking, each byte can still cost a step for each of RE2's instructions."""
_UNROLLED = 100_000
"""`regex` compiles `(a{300}){300}` to 90,000 nodes."""

_ATOM = (
    r"\\(?:[pP]\{[\w=]+\}|u\{[\da-fA-F]+\}|u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}"
    r"|u[\da-fA-F]{4}|x[\da-fA-F]{2}|c[a-zA-Z]|0[0-7]{0,2}|.)|."
)
_MEMBER = re.compile(rf"({_ATOM})(?:-({_ATOM}))?", re.DOTALL | re.ASCII)
_PIECE = re.compile(
    r"\[(?P<negated>\^?+)(?P<members>(?:\\.|[^\]\\])*+)\]|\\(?:k<(?P<name>\w+)>|(?P<number>[1-9][0-9]*))"
    r"|\{(?P<least>[0-9]{1,9}|(?=,[0-9]))(?P<most>,[0-9]{0,9})?\}"
    rf"|(?P<syntax>\((?:\?(?:P?<\w+>|P=\w+|<?[=!]|[-ims]*:?))?|\\[bA]|[)|^*+?[]|\\\Z)|{_ATOM}",
    re.DOTALL,
)
_ANY = "\\x00-\U0010ffff"
_SETS = {
    r"\d": "0-9",
    r"\D": "\\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": "\\x00-/:-@\\x5b-\\x5e`{-\U0010ffff",
    r"\s": "\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    r"\S": "\\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e"
    "\u2060-\u2fff\u3001-\ufefe\uff00-\U0010ffff",
}
_CONTROLS = {"b": "\b", "t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r"}
_OUTSIDE_A_SET = {".": "[^\n\r\u2028\u2029]", "$": r"\z", r"\Z": r"\z", r"\z": r"\z", r"\B": r"(?a:\B)"}


def _is_set(atom: str) -> bool:
    return atom in _SETS or atom.startswith((r"\p{", r"\P{"))


def _member(atom: str) -> str:
    """A character, or an escape that stands for many, as both engines read it between brackets."""
    if _is_set(atom):
        return _SETS.get(atom, atom)
    if len(atom) == 1:
        code = ord(atom)
    elif atom[1] == "0":
        code = int(atom[1:], 8)
    elif len(atom) == 2:
        code = ord(_CONTROLS.get(atom[1], atom[1]))
    elif atom[1] == "c":
        code = ord(atom[2]) % 32
    elif atom.count("u") == 2:
        code = ord(bytes.fromhex(atom.replace(r"\u", "")).decode("utf-16-be"))
    else:
        code = int(atom[2:].strip("{}"), 16)
    return f"\\x{code:02x}" if code < 128 else chr(code)


def _members(span: re.Match[str]) -> str:
    ends = [atom for atom in span.groups() if atom]
    return (r"\-" if any(map(_is_set, ends)) else "-").join(map(_member, ends))


def _translated(piece: re.Match[str]) -> str:
    if piece["members"] == "":
        return f"[{_ANY}]" if piece["negated"] else "(?!)"
    if piece["members"]:
        return f"[{piece['negated']}{_MEMBER.sub(_members, piece['members'])}]"
    if group := piece["name"] or piece["number"]:  # A group that took no part matches the empty text.
        return rf"(?({group})\g<{group}>)"
    if piece["least"] is not None:
        return f"{{{int(piece['least'] or 0)}{piece['most'] or ''}}}"
    if piece[0] == "[":
        raise ValueError("the bracket is never closed")
    return piece["syntax"] or _OUTSIDE_A_SET.get(piece[0]) or f"[{_member(piece[0])}]"


def _unrolled(source: str) -> int:
    """Each piece counts as one, times every count that it stands under."""
    groups = [[1]]
    for piece in _PIECE.finditer(source):
        if piece["least"]:
            groups[-1][-1] *= int(piece["least"]) or 1
        elif piece[0][0] == "(":
            groups.append([1])
        elif piece[0] == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif piece[0] not in "*+?":
            groups[-1].append(1)
    return sum(map(sum, groups))


class Pattern:
    def __init__(self, source: str) -> None:
        self._linear = self._timed = None
        options = re2.Options()
        options.log_errors, options.never_capture = False, True
        with suppress(ValueError, OverflowError, RecursionError, regex.error, re2.error):
            plain = _PIECE.sub(_translated, source)
            if _unrolled(source) <= _UNROLLED:
                self._timed = regex.compile(plain.replace(r"\b", r"(?a:\b)"), cache_pattern=False)
                self._linear = re2.compile(plain.encode(), options)
        self.usable = self._timed is not None

    def search(self, text: str, within_s: float) -> bool:
        """Raises TimeoutError where the answer would take too long."""
        if self._linear and self._linear.programsize * len(encoded := text.encode()) <= _LINEAR_STEPS:
            return self._linear.search(encoded) is not None
        if self._timed is None or len(text) > MAX_TIMED_CHARACTERS:
            raise TimeoutError
        # It keeps the interpreter's lock, because its clock counts the time of every thread.
        return self._timed.search(text, timeout=within_s, concurrent=False) is not None
