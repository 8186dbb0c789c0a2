"""Identities of values, whatever the order of their keys."""

from hashlib import sha256

from msgspec import json

from broker.domain.errors import invalid
from broker.domain.tokens import TOKEN


def digest(value: object) -> str:
    return sha256(json.encode(value, order="sorted")).hexdigest()[:32]


def fingerprint(*parts: object) -> tuple[str, int]:
    """A request's identity, and its size."""
    sent = json.encode(parts, order="sorted")
    if b"brk_" in sent and TOKEN.search(sent.decode()):
        raise invalid("the request holds a broker token", "a token goes only in the Authorization header")
    return sha256(sent).hexdigest()[:32], len(sent)
