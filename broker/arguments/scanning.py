"""Finds and masks sensitive text in a JSON value, in time that is linear in its size.

A value's texts are joined by a byte that UTF-8 never has, so that RE2 reads them all in one pass for each
kind, and no hit spans two.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from time import thread_time
from typing import Any

import re2

from broker.arguments.sensitive import CARD, SECRET, card_length
from broker.domain.errors import SetupError, Unscannable, quoted

MAX_BYTES = 16 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
MAX_STEPS = 50_000
"""Hits, and numbers that look like a card, in one value. Each is handled in Python."""
SCAN_S = 2.0
"""The CPU time after which no further step is taken. A search for the next hit may read all that is left."""

_BOUNDARY = b"\xff"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_ANCHOR = re.compile(r"(?<!\[)\^|\\\[\^|\$|\\[Az]")
_WORD = re.compile(r"%[0-9A-Fa-f]{2}|([^\W_]{4,})")
_PROBES = (b"", b"a", b" a 1 \n")

Span = tuple[int, int]
Search = Callable[[bytes, "_Allowance"], Iterator[Span]]


class InvalidPattern(SetupError):
    def __init__(self, key: str, cause: str, fix: str) -> None:
        super().__init__("invalid_pattern", f"the pattern {quoted(key)} {cause}", fix)
        self.key, self.cause, self.fix = key, cause, fix


class Scanner:
    def __init__(self, patterns: Mapping[str, str]) -> None:
        """`patterns` are further kinds, by name. Raises InvalidPattern."""
        self._built_in = built_in = {
            "secret": partial(_built_in, _compile(SECRET, as_bytes=True, captures=True), len),
            "card": partial(_built_in, _compile(CARD, as_bytes=True, captures=True), card_length),
        }
        self._searches: dict[str, Search] = dict(built_in)
        for name, pattern in patterns.items():
            if name in built_in:
                raise InvalidPattern(name, "has the name of a built-in kind", "choose another name")
            if not _NAME.fullmatch(name) or _found(built_in, _marker(name)):
                fix = "use a letter, then up to 63 letters, digits, `_` and `-`"
                raise InvalidPattern(name, "has a name that cannot be used", fix)
            self._searches[name] = _own_search(name, pattern)
        self.kinds = tuple(sorted(self._searches))
        self._own = {name: self._searches[name] for name in patterns}
        self._any_built_in = _compile(f"{SECRET}|{CARD}", as_bytes=True)

    def find(self, value: Any) -> tuple[str, ...]:
        """The kinds in the value's strings, keys and whole numbers, sorted. Raises Unscannable."""
        joined = _joined(_texts(value))
        # One pass shows, for all the built-in kinds, how much of the text holds nothing like them.
        if not (first := self._any_built_in.search(joined)):
            return _found(self._own, joined)
        rest = {kind: partial(search, position=first.start()) for kind, search in self._built_in.items()}
        return _found({**rest, **self._own}, joined)

    def mask(self, value: Any, kinds: Iterable[str]) -> Any:
        """A copy with a marker for each hit. A number with a hit becomes a string. Raises Unscannable."""
        texts, allowance = list(dict.fromkeys(_texts(value))), _Allowance()
        joined = _joined(texts)
        hits = [(*span, kind) for kind in set(kinds) for span in self._searches[kind](joined, allowance)]
        pieces, position = [], 0
        for start, end, kind in sorted(hits):
            if start >= position:
                pieces += [joined[position:start], _marker(kind)]
            position = max(position, end)
        masked = b"".join([*pieces, joined[position:]]).split(_BOUNDARY)
        after = (text.decode("utf-8", "surrogatepass") for text in masked)
        changes = {old: new for old, new in zip(texts, after, strict=False) if old != new}
        return _replaced(value, changes) if changes else value

    def mask_parsed(self, value: Any, source: Any, kinds: Collection[str]) -> Any:
        """Also masks the words that `source` has only in hits, which a parser may part or respell."""
        hidden = _words(source) - _words(self.mask(source, kinds))
        masked = self.mask(value, kinds)

        def without_hidden(text: str) -> str:
            return _WORD.sub(lambda word: "[masked]" if word[0].lower() in hidden else word[0], text)

        return _replaced(masked, {old: new for old in _texts(masked) if (new := without_hidden(old)) != old})


class _Allowance:
    def __init__(self) -> None:
        self._steps, self._deadline = MAX_STEPS, thread_time() + SCAN_S

    def step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise Unscannable("it holds too much that looks sensitive")
        self.require_time()

    def require_time(self) -> None:
        if thread_time() > self._deadline:
            raise Unscannable("scanning it takes too long")


def _found(searches: Mapping[str, Search], joined: bytes) -> tuple[str, ...]:
    allowance = _Allowance()
    return tuple(sorted(kind for kind, search in searches.items() if any(search(joined, allowance))))


def _words(value: Any) -> set[str]:
    return {word.lower() for word in _WORD.findall(" ".join(_texts(value)))}


def _marker(kind: str) -> bytes:
    return f"[masked {kind}]".encode()


def _compile(pattern: str, *, as_bytes: bool = False, captures: bool = False) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = not captures
    options.encoding = options.Encoding.LATIN1 if as_bytes else options.Encoding.UTF8
    return re2.compile(pattern.encode(), options)


def _built_in(
    pattern: Any, length: Callable[[bytes], int], text: bytes, left: _Allowance, position: int = 0
) -> Iterator[Span]:
    while match := pattern.search(text, position):
        left.step()
        start, end = max(match.span(1), match.span(2))
        if taken := length(text[start:end]):
            yield start, start + taken
        # A hit's last byte may also be what stands before the next.
        position = start + max(taken - 1, 1)


def _own_search(name: str, source: object) -> Search:
    if not isinstance(source, str):
        raise InvalidPattern(name, "is not a string", "write NAME = 'regex', in single quotes")
    try:
        pattern = _compile(source)
    except re2.error as error:
        if re.search(r"\(\?<?[=!]|\\[1-9]", source):
            fix = r"match the text itself; `\b` marks the edge of a word"
            raise InvalidPattern(
                name, "has a look-around or a back-reference, which RE2 lacks", fix
            ) from None
        cause = quoted(error.args[0].decode(errors="replace"))
        raise InvalidPattern(name, f"is not valid: {cause}", "write it in the syntax of RE2") from None
    if r"\C" in source.replace("\\\\", ""):
        raise InvalidPattern(name, r"has `\C`, which matches part of a character", "use `.`")
    if any(not match.group() for probe in _PROBES for match in pattern.finditer(probe)):
        raise InvalidPattern(name, "matches the empty text", "require a character, with `+` in place of `*`")
    return partial(_own, pattern, bool(_ANCHOR.search(source)))


def _own(pattern: Any, anchored: bool, joined: bytes, left: _Allowance) -> Iterator[Span]:
    """In JSON within text, the `n` of an escaped line break would join the next word, so both are read."""
    spaced = joined.replace(b"\\n", b" \n").replace(b"\\r", b" \r").replace(b"\\t", b" \t")
    for view in (joined,) if spaced == joined else (joined, spaced):
        offset = 0
        for text in view.split(_BOUNDARY) if anchored else (view,):
            left.require_time()
            for match in pattern.finditer(text):
                left.step()
                yield offset + match.start(), offset + match.end()
            offset += len(text) + 1


def _texts(value: Any) -> list[str]:
    """Every string and whole number, and each distinct key. This loop is most of the cost of a scan."""
    texts: list[str] = []
    keys: dict[str, Any] = {}
    level, count = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if (kind := type(item)) is str:
                texts.append(item)
            elif kind is int:
                texts.append(f"{item}")
            elif isinstance(item, dict):
                keys |= item
                below += item.values()
            elif isinstance(item, (list, tuple)):
                below += item
            elif isinstance(item, str):
                texts.append(item)
            elif kind is float and (digits := _digits(item)):
                texts.append(digits)
        if (count := count + len(below)) > MAX_VALUES:
            raise Unscannable(f"it holds more than {MAX_VALUES} values")
        if not (level := below):
            return [*keys, *texts]
    raise Unscannable(f"it is nested more than {MAX_DEPTH} deep")


def _digits(number: float) -> str | None:
    return str(int(number)) if type(number) is int or number.is_integer() else None


def _joined(texts: list[str]) -> bytes:
    if len(whole := "\0".join(texts)) <= MAX_BYTES:
        joined = whole.encode("utf-8", "surrogatepass").replace(b"\0", _BOUNDARY)
        if whole.count("\0") >= len(texts):  # A text has a NUL of its own, so each is encoded by itself.
            joined = _BOUNDARY.join([text.encode("utf-8", "surrogatepass") for text in texts])
        if len(joined) <= MAX_BYTES:
            return joined
    raise Unscannable(f"it holds more than {MAX_BYTES} bytes of text")


def _replaced(value: Any, changes: dict[str, str]) -> Any:
    if isinstance(value, dict):
        members = {}
        for index, (key, member) in enumerate(value.items()):
            name = changes.get(key, key)
            while key in changes and (name in members or name in value):  # Two keys may be masked alike.
                name = f"{name} #{index}"
            members[name] = _replaced(member, changes)
        return members
    if isinstance(value, list | tuple):
        return [_replaced(item, changes) for item in value]
    return changes.get(_digits(value) or "" if type(value) in (int, float) else value, value)
