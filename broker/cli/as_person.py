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
from broker.domain.actors import Role
from broker.workspace import expand_home


class _Credential(msgspec.Struct):
    role: str | None = None


def _role_in(credential: Path) -> str | None:
    """What is wrong with a file is reported when its token is read."""
    with suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
        return msgspec.json.decode(expand_home(credential).read_text("utf-8-sig"), type=_Credential).role
    return None


def party_at(endpoint: Endpoint, credential: Path | None, usually: Role = "owner") -> Person:
    """This only picks the route. A file that is not marked as the other's is taken as `usually`."""
    role = _role_in(credential) if credential else "owner"
    if credential and (role if role in ("owner", "person") else usually) == "person":
        return Person(credential, **located_at(endpoint))
    return Owner(credential, **located_at(endpoint))


def _connecting(usually: Role) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option("--credential", type=FILE, help="A person's credential. Default: the owner's.")
        @endpoint_options
        @wraps(command)
        def connected(endpoint: Endpoint, credential: Path | None, **rest: Any) -> Any:
            with party_at(endpoint, credential, usually) as party:
                return command(**{usually: party}, **rest)

        return connected

    return decorate


as_person = _connecting("person")
"""Adds the options that find the host, and passes the command a `person`, who may be the owner."""
as_owner = _connecting("owner")
"""The same, and passes an `owner`, who may be a person with a role."""


def is_at_workspace(party: Person) -> bool:
    """Whether a command may use the workspace's files, and not only the host."""
    return isinstance(party, Owner) and not party.connection.endpoint.url


def typed(text: str) -> str:
    """An argument that is not UTF-8 reaches Python with lone surrogates, which JSON cannot carry."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8") from None
    return text
