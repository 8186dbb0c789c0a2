"""JSON objects as people give them: in a request file, or after `--arguments`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

from broker.domain.decoding import parse_json
from broker.domain.errors import Refusal, invalid, quoted

_LARGEST_FILE_BYTES = 64 << 20
_DEEPEST = 200
"""The host states its own, lower bounds. These only keep this process from choking."""


def read_request(file: BinaryIO) -> dict[str, Any]:
    return _json_object(file.read(_LARGEST_FILE_BYTES + 1), "the request")


def parse_arguments(text: str) -> dict[str, Any]:
    if text.startswith("@"):  # A command line holds only 128 KiB in one word.
        try:
            with Path(text[1:]).open("rb") as file:
                return _json_object(file.read(_LARGEST_FILE_BYTES + 1), "--arguments")
        except OSError as error:
            raise invalid(f"cannot read {quoted(text[1:], 400)}: {error.strerror}") from None
    if not text.lstrip("\ufeff \t\r\n").startswith("{"):
        hint = """give the JSON itself, as in '{"runs": 8}', or @FILE"""
        raise invalid("--arguments is not a JSON object", hint)
    return _json_object(text.encode(errors="surrogateescape"), "--arguments")


def _json_object(content: bytes, what: str) -> dict[str, Any]:
    if len(content) > _LARGEST_FILE_BYTES:
        raise Refusal("too_large", f"{what} is larger than {_LARGEST_FILE_BYTES} bytes")
    if not isinstance(value := parse_json(content, _DEEPEST), dict):
        raise invalid(f"{what} must be a JSON object")
    json.loads(content, object_pairs_hook=_refuse_repeats)
    return value


def _refuse_repeats(fields: list[tuple[str, Any]]) -> None:
    """The host takes the last of two values, which may not be the one that the file's reader sees."""
    for name, count in Counter(name for name, _ in fields).items():
        if count > 1:
            raise invalid(f"the field {quoted(name)} is given {count} times in one object", "give it once")
