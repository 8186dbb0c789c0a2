"""JavaScript cuts text in the middle of an emoji, and writes the half as an escape that msgspec refuses."""

import re

_ANY_HALF = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_HALF = re.compile(rb"\\u(?:d[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]..)", re.IGNORECASE)
_NEVER_IN_UTF8 = b"\xff"


def mended(text: bytes) -> bytes:
    """JSON, with the replacement character for each lone half."""
    if not _ANY_HALF.search(text) or _NEVER_IN_UTF8 in text:
        return text
    # An escaped backslash begins no escape.
    return _LONE_HALF.sub(rb"\\ufffd", text.replace(b"\\\\", _NEVER_IN_UTF8)).replace(_NEVER_IN_UTF8, b"\\\\")
