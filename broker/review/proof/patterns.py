"""Tests on text, and the search for a text that passes some and fails others.

Cedar can only compare texts and match them with `like`, so the solver takes a text for a number, and a
pattern for a test of which it knows nothing. Its own theory of strings times out on a few dozen patterns.
Whether a text exists with the answers that it chose is settled here, by walking the patterns' automata.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from itertools import chain, count
from string import ascii_lowercase, digits

from msgspec import Struct


class Glob(Struct, frozen=True, tag=True):
    """A state is the set of positions reached, as bits."""

    pieces: tuple[str, ...]
    """What stands between the wildcards."""

    def step(self, state: int, character: str) -> int:
        moves, loops, _ = _automaton(self.pieces)
        state = (state & moves.get(character, 0)) << 1 | state & loops
        # Whatever can match from before a wildcard can match from that wildcard.
        passed = max(0, (state & loops).bit_length() - 1)
        return state >> passed << passed

    def missing(self, state: int) -> int:
        return _automaton(self.pieces)[2] + 1 - state.bit_length()


class AtLeast(Struct, frozen=True, tag=True):
    characters: int

    def step(self, state: int, character: str) -> int:
        return min(state, self.characters) + 1

    def missing(self, state: int) -> int:
        return self.characters + 1 - state


class MadeOf(Struct, frozen=True, tag=True):
    alphabet: str

    def step(self, state: int, character: str) -> int:
        return state if character in self.alphabet else 0

    def missing(self, state: int) -> int:
        return 1 - state


Pattern = Glob | AtLeast | MadeOf
"""Each starts in the state 1, never leaves the state 0, and matches when nothing is missing."""
Demand = tuple[Pattern, bool]


def glob(text: str) -> Glob:
    return Glob(tuple(text.split("*")))


@lru_cache(maxsize=4096)
def _automaton(pieces: tuple[str, ...]) -> tuple[dict[str, int], int, int]:
    moves: dict[str, int] = {}
    loops = position = 0
    for number, piece in enumerate(pieces):
        loops |= bool(number) << position
        for character in piece:
            moves[character] = moves.get(character, 0) | 1 << position
            position += 1
    return moves, loops, position


@lru_cache(maxsize=2**16)
def fits(pattern: Pattern, text: str) -> bool:
    state = 1
    for character in text:
        state = pattern.step(state, character)
    return not pattern.missing(state)


def find_text(demands: Sequence[Demand]) -> str | list[Demand]:
    """A short text that meets all the demands, or else some of them that no text meets, none in excess."""
    heeded: list[Demand] = []
    while (text := _search(tuple(heeded))) is not None:
        if not (unmet := next((each for each in demands if fits(each[0], text) != each[1]), None)):
            return text
        heeded.append(unmet)
    for demand in heeded[:-1]:
        if _search(tuple(others := [each for each in heeded if each != demand])) is None:
            heeded = others
    return heeded


@lru_cache(maxsize=2**12)
def _search(demands: tuple[Demand, ...]) -> str | None:
    characters = list(_characters([pattern for pattern, _ in demands]))
    start, order = (1,) * len(demands), count(1)
    queue, reached = [(0, 0, "", start)], {start}
    while queue:
        *_, text, states = heappop(queue)
        if all(
            (not pattern.missing(state)) == wanted
            for (pattern, wanted), state in zip(demands, states, strict=True)
        ):
            return text
        for character in characters:
            after = tuple(each[0].step(state, character) for each, state in zip(demands, states, strict=True))
            needed = [(each[0], state) for each, state in zip(demands, after, strict=True) if each[1]]
            if after not in reached and all(state for _, state in needed):
                reached.add(after)
                distance = len(text) + 2 * sum(pattern.missing(state) for pattern, state in needed)
                heappush(queue, (distance, next(order), text + character, after))
    return None


def _characters(patterns: list[Pattern]) -> Iterator[str]:
    """One of each kind of character that the patterns tell apart, the most readable first."""
    named = {character for each in patterns if isinstance(each, Glob) for character in "".join(each.pieces)}
    alphabets = [each.alphabet for each in patterns if isinstance(each, MadeOf)]
    foreign = next(c for c in map(chr, count(0xE0)) if c not in named and c not in "".join(alphabets))
    kinds = set()
    for character in chain("xyz", ascii_lowercase, digits, *alphabets, sorted(named), foreign):
        kind = character if character in named else tuple(character in each for each in alphabets)
        if kind not in kinds:
            kinds.add(kind)
            yield character
