"""Carries the bulk of a large result past the SDK as JSON text.

As Python objects, 8 MB of rows take hundreds of megabytes, and seconds to validate, scrub and encode again.
"""

from secrets import token_hex
from typing import Any

from msgspec import Raw, Struct, json

from broker.domain.bounds import BULK_BYTES

KEY = token_hex(16)
"""Where a result holds its bulk. What is there is taken for valid JSON, so no server may guess it."""


class _Block(Struct, gc=False):
    type: str
    text: str = ""


_members = json.Decoder(dict[str, Raw]).decode
_blocks = json.Decoder(list[_Block]).decode


def set_aside(encoded: Raw) -> dict[str, Any]:
    """Decodes a result, with an empty stand-in for each large member. Raises ValueError."""
    result: dict[str, Any] = {}
    for name, raw in _members(encoded).items():
        if len(raw) > BULK_BYTES and name in ("content", "structuredContent"):
            if name == "content":
                _blocks(raw)
            text = str(memoryview(raw), "utf-8")
            result.setdefault(KEY, {})[name] = text
            result[name] = {} if text.startswith("{") else []
        else:
            result[name] = json.decode(raw)
    return result


def text_of(result: dict[str, Any]) -> str:
    return " ".join(block.text for block in _blocks(json.encode(result["content"])) if block.type == "text")
