"""Holds the reading of patterns against JavaScript's own."""

import json
import os
import random
import subprocess
from collections import Counter

import pytest

from broker.arguments.regexes import Pattern
from tests.mcp.test_conformance import NODE

# A pattern that the `u` flag refuses is read without it, and then knows only characters of 16 bits.
ASK = """
const [patterns, texts] = JSON.parse(require("fs").readFileSync(0, "utf8"));
const read = (source, flags) => { try { return new RegExp(source, flags) } catch { return null } };
console.log(JSON.stringify(patterns.map(source => {
  const found = read(source, "u") ?? (/\\\\p|\\\\u\\{/i.test(source) ? null : read(source, ""));
  return found && texts.map(text => found.unicode || !/[^\\0-\\uffff]/u.test(text) ? found.test(text) : null);
})));
"""
MEMBERS = [
    *[
        r"a",
        r"b",
        r"Z",
        r"0",
        r"_",
        r"-",
        r".",
        r"é",
        r"/",
        r"\w",
        r"\W",
        r"\d",
        r"\D",
        r"\s",
        r"\S",
        r"\p{L}",
        r"\P{L}",
        r"\p{Lu}",
        r"\p{Script=Greek}",
        r"\-",
        r"\.",
        r"\/",
        r"\_",
        r"\]",
        r"\\",
    ],
    *[r"\n", r"\t", r"\x41", r"\u00e9", r"\u{1F600}", r"\cJ", r"\0"],
]
ATOMS = [*MEMBERS, "[^]", "[]", "{", "}", "]", " ", "^", "$", r"\b"]
COUNTS = ["", "", "", "*", "+", "?", "{2}", "{1,2}", "{0,}", "+?"]
LETTERS = "aabZA0_-./éΩ٣ \n\r\t\xa0\u2028\x85]\\{😀"


def generated(rng, depth=0):
    def piece():
        kind = rng.random()
        if kind < 0.3:
            members = rng.choices([*MEMBERS, "a-z", "[", "&&", "-"], k=rng.randint(1, 3))
            return f"[{rng.choice(['', '^'])}{''.join(members)}]{rng.choice(COUNTS)}"
        if kind < 0.45 and depth < 2:
            opening = rng.choice(["", "?:", "?=", "?!", "?<=", "?<!"])
            return f"({opening}{generated(rng, depth + 1)}){rng.choice(COUNTS) if len(opening) == 0 else ''}"
        return rng.choice(ATOMS) + rng.choice(COUNTS)

    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))


@pytest.mark.skipif(not NODE and not os.environ.get("CI"), reason="Node is not installed")
def test_a_pattern_matches_what_it_matches_in_javascript():
    rng = random.Random(0)
    patterns = [r"^\p{L}+$", r"^[\w-.]+$", "^[^]$", r"^(?<y>.)\k<y>$", r"^(a)?\1b", r"a\B"]
    patterns += [generated(rng) for _ in range(600)]
    texts = ["", *LETTERS, *("".join(rng.choices(LETTERS, k=rng.randint(2, 4))) for _ in range(40))]
    asked = subprocess.run(
        [NODE, "-e", ASK],
        input=json.dumps([patterns, texts]).encode(),
        capture_output=True,
        check=True,
        timeout=60,
    )
    outcomes, wrong = Counter(), {}
    for source, answers in zip(patterns, json.loads(asked.stdout), strict=True):
        pattern = Pattern(source)
        for text, expected in zip(texts, answers or (), strict=False):
            outcomes[expected] += 1
            if expected is not None and not (pattern.usable and pattern.search(text, 5) == expected):
                wrong[source] = (text, expected, pattern.usable)
    assert not wrong
    assert min(outcomes[True], outcomes[False]) > 4000
