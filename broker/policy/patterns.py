"""patterns.toml: further kinds of sensitive text, beside `secret` and `card`."""

from typing import TYPE_CHECKING, Any

from broker.policy.rules import PATTERNS, Files, Finding
from broker.policy.tables import Mistake, read_entries

if TYPE_CHECKING:
    from broker.arguments.scanning import Scanner

BUILT_IN_KINDS = ("card", "secret")
MAX_PATTERNS = 100


def read_patterns(files: Files) -> tuple[dict[str, str], list[Finding]]:
    return read_entries(files, PATTERNS, "pattern", _pattern, MAX_PATTERNS)


def scanner_of(patterns: dict[str, str]) -> "Scanner":
    from broker.arguments.scanning import Scanner  # Only rules that scan need RE2.

    return Scanner(patterns)


def _pattern(name: str, source: Any) -> str:
    from broker.arguments.scanning import InvalidPattern

    if "\b" in str(source):
        message = "it holds a backspace, which is what `\\b` means in double quotes"
        raise Mistake(None, message, "put the expression in single quotes")
    try:
        scanner_of({name: source})
    except InvalidPattern as error:
        raise Mistake(None, f"it {error.cause}", error.fix) from None
    return str(source)
