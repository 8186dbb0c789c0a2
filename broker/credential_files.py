"""Writes a new token's file: on the host for the owner, and on their own machine for a person."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.operations import Operation
from broker.domain.tokens import TOKEN, new_token, token_digest
from broker.workspace import expand_home, write_private

HOLDERS = {"enroll": ("client", "client_id"), "add_person": ("person", "name")}
"""For each action that takes a token's digest: whose token it is, and the result's field that names them."""


class Credential(msgspec.Struct):
    token: str
    role: str
    id: str
    request_id: str

    def write(self, path: Path, *, replace: bool) -> None:
        write_private(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n", replace=replace)

    def create(self, path: Path) -> bool:
        """False if this same request wrote the file before a crash. Its token is then taken up."""
        try:
            self.write(path, replace=False)
        except FileExistsError:
            self.token = self._written_before(path)
            return False
        except OSError as error:
            raise Failure("credential_file", f"cannot write {quoted(path, 400)}: {error.strerror}") from None
        return True

    def _written_before(self, path: Path) -> str:
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            status = path.lstat()
            if (
                status.st_mode == stat.S_IFREG | 0o600
                and status.st_uid == os.getuid()
                and status.st_size < 1024
            ):
                found = msgspec.json.decode(path.read_bytes(), type=Credential)
                if (
                    found.request_id == self.request_id
                    and self.id in ("", found.id)
                    and TOKEN.fullmatch(found.token)
                ):
                    return found.token
        raise Failure(
            "credential_file",
            f"{quoted(path, 400)} already exists, and is never overwritten",
            "name a new file; if you gave a request UUID, give a new one too",
        )


def with_own_token(
    send: Callable[[dict[str, Any]], Operation], action: str, arguments: dict[str, Any], request_id: str
) -> Operation:
    """The host is told only the token's digest. The file comes first, so that a lost reply loses no token."""
    (role, id_field), path = HOLDERS[action], expand_home(arguments.pop("credential_file"))
    credential = Credential(new_token(), role, "", request_id)
    is_new = credential.create(path)
    try:
        operation = send(arguments | {"token_sha256": token_digest(credential.token).hex()})
    except Refusal:
        if is_new:
            path.unlink()
        raise
    if operation.status == "succeeded":
        credential.id = operation.result[id_field]
        credential.write(path, replace=True)
    elif is_new:
        path.unlink()
    return operation
