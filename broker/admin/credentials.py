"""Hands a new token over in a file, or takes the digest of one made elsewhere. The state holds no token."""

from functools import partial
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from broker.admin.actions import Act
from broker.config.models import StrictModel
from broker.credential_files import Credential
from broker.domain.actors import Actor
from broker.domain.errors import Failure
from broker.domain.tokens import new_token


def _absolute(path: str) -> str:
    if not Path(path).is_absolute() or "\0" in path:
        raise ValueError("must be an absolute path on the host's machine")
    return path


CredentialFile = Annotated[
    str, Field(max_length=4096, json_schema_extra={"pattern": r"^/[^\x00]*$"}), AfterValidator(_absolute)
]


class NewCredential(StrictModel):
    credential_file: CredentialFile | None = None
    """For the owner: a new file for the token. An existing one is never overwritten."""
    token_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """In place of a file: the SHA-256 of a token that you made, `brk_` and 32 random bytes in base64url."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.credential_file is None) == (self.token_sha256 is None):
            raise ValueError("`credential_file` is required, or `token_sha256` in its place")
        return self


def hand_over(act: Act, holder: Actor, wanted: NewCredential) -> None:
    if wanted.credential_file:
        issue(act, holder, wanted.credential_file)
    elif act.store.credentials.is_taken(digest := bytes.fromhex(wanted.token_sha256 or "")):
        raise Failure("token_taken", "this token is already someone's", "make a new one")
    else:
        act.store.credentials.register(holder, digest)


def issue(act: Act, holder: Actor, file: str) -> None:
    credential = Credential(new_token(), holder.role, holder.id, act.request_id)
    if credential.create(path := Path(file)):
        act.store.database.on_failure(partial(path.unlink, missing_ok=True))
    act.store.credentials.issue(holder, credential.token)
