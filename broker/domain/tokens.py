"""Bearer tokens. The prefix lets us, and secret scanners, tell one at sight."""

import re
import secrets
from base64 import urlsafe_b64encode
from hashlib import sha256
from typing import Literal

TOKEN = re.compile(r"brk_[A-Za-z0-9_-]{43}")
Audience = Literal["api", "mcp"]
"""Where an OAuth token works: under /v1, or at /mcp."""


def new_token() -> str:
    return f"brk_{secrets.token_urlsafe(32)}"


def token_digest(token: str) -> bytes:
    return sha256(token.encode()).digest()


def challenge_of(verifier: str) -> str:
    """PKCE's S256."""
    return urlsafe_b64encode(token_digest(verifier)).decode().rstrip("=")
