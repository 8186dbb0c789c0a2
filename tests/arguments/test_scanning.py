import json
import random

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.arguments.scanning import MAX_BYTES, MAX_DEPTH, MAX_STEPS, InvalidPattern, Scanner, Unscannable
from broker.domain.bounds import Bounds
from broker.domain.tokens import new_token

SCANNER = Scanner({"staff": r"\bEMP-\d{6}\b", "pin": r"^\d{4}$", "pair": r"left[^x]right"})
TOKEN = "ghp_" + "aB3" * 12
TOKENS = [
    *[TOKEN, "AKIA" + "B7" * 8, "xoxb-" + "12-" * 8 + "a", "sk_live_" + "a1" * 12, "AIza" + "x" * 35],
    *["sk-ant-" + "a_1" * 20, ".".join(["eyJ" + "a" * 20] * 3), new_token()],
]


def card(start, length=16):
    digits = start.ljust(length - 1, "7")
    total = sum(sum(divmod(int(d) * (2 - i % 2), 10)) for i, d in enumerate(reversed(digits)))
    return digits + str(-total % 10)


def grouped(digits, gap=" ", size=4):
    return gap.join(digits[start : start + size] for start in range(0, len(digits), size))


VISA = card("4")
CARDS = [
    *[VISA, card("37", 15), card("2221"), card("6011"), grouped(card("4", 19))],
    *[grouped(VISA, gap) for gap in (" ", "-", " - ", "\u00a0", "\u2011")],
    *[grouped(VISA, " ", 1), grouped(VISA, "-", 2), grouped(VISA, "  ", 8)],
]


@pytest.mark.parametrize("around", ["{}", "é {}.", "key={}&x", '"{}"', "a\n{}\tb"])
def test_each_form_is_found_and_masked_wherever_it_stands(around):
    for kind, hits in (("secret", TOKENS), ("card", CARDS), ("staff", ["EMP-123456"])):
        for hit in hits:
            for wrap in (str, json.dumps) if hit.isascii() else (str,):
                value = {"a": [wrap(around.format(hit)), 1.5, None, True]}
                assert SCANNER.find(value) == (kind,), value
                masked = wrap(around.format(f"[masked {kind}]"))
                assert SCANNER.mask(value, [kind]) == {"a": [masked, 1.5, None, True]}


@pytest.mark.parametrize("form", [serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.OpenSSH])
def test_a_private_key_is_masked_whole(form):
    key = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, form, serialization.NoEncryption()
    )
    text = f"a\n{key.decode()}b"
    for wrap in (str, json.dumps):
        assert SCANNER.mask(wrap(text), ["secret"]) == wrap("a\n[masked secret]\nb")
    assert SCANNER.mask([text[:90], "b"], ["secret"]) == ["a\n[masked secret]", "b"]
    assert SCANNER.find(text.splitlines()[1]) == ()


def test_a_card_is_found_among_other_numbers():
    for written in (VISA, grouped(VISA)):
        text = f"2 {written} 12 26, 4000 {written} {written}"
        assert SCANNER.mask(text, ["card"]) == text.replace(written, "[masked card]")


def test_what_only_looks_sensitive_is_not_found():
    wrong = VISA[:-1] + str((int(VISA[-1]) + 1) % 10)
    near = [
        wrong,
        card("9"),
        card("4", 15),
        f"0.{VISA}",
        f"{VISA}.5",
        f"ab{VISA}",
        f"1 {grouped(VISA, ' ', 2)} 1",
    ]
    near += [f"{VISA[:8]}-{VISA[8:12]}-{VISA[12:]}-abcd-0123456789ab", "task-" + "a" * 40, TOKEN[:20]]
    assert [text for text in near if SCANNER.find(text)] == []
    assert SCANNER.find([VISA[:8], VISA[8:], "left", "right", "\ud800"]) == ()


def test_keys_and_numbers_are_masked_and_nothing_is_lost():
    value = {TOKEN: int(VISA), TOKENS[1]: float(VISA), "code": ["1234", "12345", 4321]}
    assert SCANNER.find(value) == ("card", "pin", "secret")
    assert SCANNER.mask(value, SCANNER.kinds) == {
        "[masked secret]": "[masked card]",
        "[masked secret] #1": "[masked card]",
        "code": ["[masked pin]", "12345", "[masked pin]"],
    }
    assert SCANNER.find(SCANNER.mask(value, ["card"])) == ("pin", "secret")


def test_masking_leaves_no_hit_and_changes_nothing_else():
    chance, hits = random.Random(1), [*TOKENS, VISA, grouped(VISA), "EMP-123456"]
    outcomes = set()
    for _ in range(300):
        words = chance.choices([*hits, *["plain", "é", "x1"] * 8], k=4)
        gap = chance.choice([" ", ",", "\n", "\\n"])
        masked = SCANNER.mask(gap.join(words), SCANNER.kinds)
        assert SCANNER.find(masked) == ()
        assert masked.count("[masked ") == sum(word in hits for word in words)
        assert masked.count(gap) >= 3
        outcomes.add(SCANNER.find(gap.join(words)))
    assert len(outcomes) == 8


def test_a_nul_does_not_part_a_text():
    assert SCANNER.mask(["a\0b", f"\0{TOKEN}\0", "c"], ["secret"]) == ["a\0b", "\0[masked secret]\0", "c"]


def test_a_result_of_the_default_size_is_scanned_to_its_end():
    assert SCANNER.find("4" * Bounds().result_bytes + f" {TOKEN}") == ("secret",)


def test_a_value_past_a_limit_is_unscannable():
    deep = json.loads("[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2))
    for value in ("a" * (MAX_BYTES + 1), deep, [0] * 1_000_001, f"{card('59')}," * (MAX_STEPS + 1)):
        with pytest.raises(Unscannable):
            SCANNER.find(value)


@pytest.mark.parametrize(
    ("key", "pattern", "cause"),
    [
        ("a", "(", "not valid: `missing \\)"),
        ("a", "(?<=x)y", "look-around"),
        ("a", "x*", "empty text"),
        ("a", r"x|\b", "empty text"),
        ("a", r"x\C", "part of a character"),
        ("a", 5, "not a string"),
        ("card", "x", "built-in"),
        ("a b", "x", "name"),
        pytest.param(TOKEN, "x", "name", id="its marker would be a secret"),
    ],
)
def test_a_bad_pattern_is_named_with_a_fix_and_nothing_is_logged(key, pattern, cause, capfd):
    with pytest.raises(InvalidPattern, match=cause) as raised:
        Scanner({key: pattern})
    assert (raised.value.key, bool(raised.value.fix)) == (key, True)
    assert capfd.readouterr() == ("", "")
