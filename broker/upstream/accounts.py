"""One login at one upstream, as the state keeps it: sealed with the workspace's `tokens.key`."""

import secrets
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import json

from broker.domain.errors import SetupError
from broker.workspace import Workspace, write_private

if TYPE_CHECKING:
    from broker.state.upstream_tokens import UpstreamTokens

_KEY_BYTES, _NONCE_BYTES = 32, 12


def token_key(path: Path) -> bytes:
    if not path.exists():
        write_private(path, secrets.token_bytes(_KEY_BYTES), replace=False)
    if len(key := path.read_bytes()) != _KEY_BYTES:
        raise SetupError("damaged_key", f"{path} is damaged", "remove it, and log in again")
    return key


class Account:
    """A value opens only for the upstream, person, address and name that it was written for."""

    def __init__(
        self, table: "UpstreamTokens", workspace: Workspace, upstream: str, url: str, person: str = ""
    ) -> None:
        self._table, self._key_file, self._url = table, workspace.token_key, url
        self.upstream, self.person = upstream, person
        self._removals = table.removals(upstream, person)

    @property
    def _is_gone(self) -> bool:
        return self._removals != self._table.removals(self.upstream, self.person)

    @cached_property
    def _cipher(self) -> AESGCM:
        return AESGCM(token_key(self._key_file))

    def _bound_to(self, name: str) -> bytes:
        return json.encode([self.upstream, self.person, self._url, name])

    def read(self, name: str) -> str | None:
        sealed = self._table.get((self.upstream, self.person, name), int(time.time()))
        if sealed and not self._is_gone:
            with suppress(InvalidTag):
                nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
                return self._cipher.decrypt(nonce, body, self._bound_to(name)).decode()
        return None

    async def write(self, name: str, value: str | None, for_s: int | None = None) -> None:
        """It takes effect before the first await, and returns once it is on disk."""
        if self._is_gone:
            return
        nonce, sealed = secrets.token_bytes(_NONCE_BYTES), None
        if value is not None:
            sealed = nonce + self._cipher.encrypt(nonce, value.encode(), self._bound_to(name))
        with self._table.database:
            self._table.put((self.upstream, self.person, name), sealed, int(time.time()), for_s)
        await self._table.database.durable()

    async def forget(self) -> None:
        if self._is_gone:
            return
        with self._table.database:
            self._table.forget(self.upstream, self.person)
        await self._table.database.durable()
