"""Bearer tokens. The prefix lets us, and secret scanners, tell one at sight."""

import re
import secrets
from hashlib import sha256

TOKEN = re.compile(r"brk_[A-Za-z0-9_-]{43}")


def new_token() -> str:
    return f"brk_{secrets.token_urlsafe(32)}"


def token_digest(token: str) -> bytes:
    return sha256(token.encode()).digest()
