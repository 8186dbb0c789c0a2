"""Hands a new token over in a file. It exists nowhere else in clear."""

import os
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from pydantic import AfterValidator, Field

from broker.admin.actions import Act
from broker.domain.actors import Actor
from broker.domain.errors import Failure, quoted
from broker.domain.tokens import TOKEN, new_token
from broker.workspace import write_private


def _absolute(path: str) -> str:
    if not Path(path).is_absolute() or "\0" in path:
        raise ValueError("must be an absolute path on the host's machine")
    return path


CredentialFile = Annotated[
    str, Field(max_length=4096, json_schema_extra={"pattern": r"^/[^\x00]*$"}), AfterValidator(_absolute)
]


class _Credential(msgspec.Struct):
    token: str
    role: str
    id: str
    request_id: str


def issue(act: Act, holder: Actor, file: str) -> None:
    path = Path(file)
    credential = _Credential(new_token(), holder.role, holder.id, act.request_id)
    try:
        write_private(path, msgspec.json.format(msgspec.json.encode(credential)) + b"\n", replace=False)
        act.store.database.on_failure(partial(path.unlink, missing_ok=True))
    except FileExistsError:
        credential.token = _left_by_a_crash(path, credential)
    except OSError as error:
        raise Failure("credential_file", f"cannot write {quoted(file, 400)}: {error.strerror}") from None
    act.store.credentials.issue(holder, credential.token)


def _left_by_a_crash(path: Path, wanted: _Credential) -> str:
    """The token in a file that this same request wrote before the host died with nothing committed."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        status = path.lstat()
        if status.st_mode == stat.S_IFREG | 0o600 and status.st_uid == os.getuid() and status.st_size < 1024:
            found = msgspec.json.decode(path.read_bytes(), type=_Credential)
            if (found.request_id, found.id) == (wanted.request_id, wanted.id) and TOKEN.fullmatch(
                found.token
            ):
                return found.token
    raise Failure(
        "credential_file",
        f"{quoted(path, 400)} already exists, and is never overwritten",
        "name a new file; if you gave a request UUID, give a new one too",
    )
