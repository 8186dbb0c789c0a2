"""Reads the secrets that broker.toml points to."""

import os

from broker.config import Secret
from broker.domain.errors import SetupError, quoted
from broker.workspace import Workspace, expand_home


def read_secret(secret: Secret, workspace: Workspace, purpose: str) -> str:
    if secret.file is not None:
        source = f"the file {quoted(secret.file, 400)}"
        try:
            value = (workspace.root / expand_home(secret.file)).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise SetupError("missing_secret", f"{purpose}: cannot read {source}: {reason}") from None
    else:
        source = f"the environment variable {quoted(secret.env)}"
        value = os.environ.get(secret.env or "", "")
    if not value.strip():
        raise SetupError("missing_secret", f"{purpose}: {source} is empty or not set")
    return value.strip()
