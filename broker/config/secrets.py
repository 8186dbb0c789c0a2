"""The secrets that broker.toml points to."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from broker.config.models import StrictModel
from broker.domain.errors import SetupError, quoted
from broker.workspace import Workspace, expand_home


class Secret(StrictModel):
    """Where a secret is kept. It never stands in broker.toml itself."""

    env: str | None = None
    """An environment variable of the host."""
    file: Path | None = None
    """A file, absolute or from the workspace."""

    @model_validator(mode="before")
    @classmethod
    def _not_inline(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError('say where it is kept, as { env = "VARIABLE" } or { file = "PATH" }')
        return given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("give either `env` or `file`")
        return self


def read_secret(secret: Secret, workspace: Workspace, purpose: str) -> str:
    if secret.file is not None:
        source = f"the file {quoted(secret.file, 400)}"
        missing = "is empty"
        try:
            value = (workspace.root / expand_home(secret.file)).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise SetupError("missing_secret", f"{purpose}: cannot read {source}: {reason}") from None
    else:
        source = f"the environment variable {quoted(secret.env)}"
        missing = "is empty or not set in the host's environment (that of `broker serve`, not the client's)"
        value = os.environ.get(secret.env or "", "")
    if not value.strip():
        raise SetupError("missing_secret", f"{purpose}: {source} {missing}")
    return value.strip()
