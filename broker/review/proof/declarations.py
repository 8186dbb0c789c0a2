"""The types that schemas/broker.cedarschema declares, so that a fact added there needs nothing here."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from broker.arguments.cedar_types import Type
from broker.shipped import SCHEMAS


@cache
def declarations() -> dict[str, Type]:
    """Each named type, and the attributes of each type of entity."""
    text = re.sub(r"//.*", "", (SCHEMAS / "broker.cedarschema").read_text("utf-8"))
    found: dict[str, Type] = {}
    for name, body in re.findall(r"^(?:type|entity) (\w+)[^{;]*([^;]*);", text, re.MULTILINE):
        found[name] = _read(iter(re.findall(r"\w+\??|[{}]", body or "{}")), found)
    return found


def _read(tokens: Iterator[str], named: dict[str, Type]) -> Type:
    token: Any = next(tokens)
    if token == "Set":
        return Type("Set", element=_read(tokens, named))
    if token != "{":
        return named.get(token) or Type(token)
    fields = {name: _read(tokens, named) for name in iter(tokens.__next__, "}")}
    required = tuple(name for name in fields if not name.endswith("?"))
    return Type(
        "Record", fields={name.rstrip("?"): field for name, field in fields.items()}, required=required
    )
