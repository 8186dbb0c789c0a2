"""Commands that the owner runs by default, and a person with `--credential`."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import click
import msgspec

from broker.cli.endpoint import FILE, endpoint_options, located_at
from broker.client import Owner, Person
from broker.connection import Endpoint
from broker.workspace import expand_home


class _Credential(msgspec.Struct):
    role: str = "person"


def _is_owners(credential: Path | None) -> bool:
    """This only picks the route. What is wrong with a file is reported when its token is read."""
    if credential is None:
        return True
    with suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
        text = expand_home(credential).read_text("utf-8-sig")
        return msgspec.json.decode(text, type=_Credential).role == "owner"
    return False


def as_person(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that find the host, and passes the command a `person`, who may be the owner."""

    @click.option("--credential", type=FILE, help="A person's credential. Default: the owner's.")
    @endpoint_options
    @wraps(command)
    def connected(endpoint: Endpoint, credential: Path | None, **rest: Any) -> Any:
        place = located_at(endpoint)
        party = Owner(credential, **place) if _is_owners(credential) else Person(credential or "", **place)
        with party:
            return command(person=party, **rest)

    return connected


def typed(text: str) -> str:
    """An argument that is not UTF-8 reaches Python with lone surrogates, which JSON cannot carry."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8") from None
    return text
