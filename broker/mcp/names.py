"""MCP names of tools, and the identities of requests.

A name depends on its tool's id alone, so adding a server renames nothing. It is `DOMAIN_TOOL` wherever that
reads back as the same id. Any other id gets a digest at the end, in a form that no plain name may have.
Release 0.1.0 listed names of up to 64 characters, and those are still taken in a call.
"""

import re
from hashlib import sha256
from uuid import UUID, uuid5

from broker.domain.tools import BUILTIN_DOMAINS

_UNDERSCORED = "|".join(sorted(domain for domain in BUILTIN_DOMAINS if "_" in domain))
_PLAIN = re.compile(rf"(?=.{{3,64}}$)(?!.*-[0-9a-f]{{10}}$)({_UNDERSCORED}|[a-z0-9-]+)_([A-Za-z0-9_-]+)")
_LONGEST = 64 - len("mcp__broker__")
"""Models take 64 characters, and clients put this before each name."""
_REQUESTS = UUID("0c0e3c36-6a57-4b0d-9f0b-5d1f6a3f7e21")


def mcp_name(tool_id: str, longest: int = _LONGEST) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", tool_id)
    if len(name) <= longest and plain_id(name) == tool_id:
        return name
    return f"{name[: longest - 11]}-{sha256(tool_id.encode()).hexdigest()[:10]}"


def names_of(tool_id: str) -> set[str]:
    return {mcp_name(tool_id), mcp_name(tool_id, 64)}


def plain_id(name: str) -> str | None:
    """The id that a name spells out. None for a name with a digest."""
    match = _PLAIN.fullmatch(name)
    return f"{match[1]}.{match[2]}" if match else None


def request_uuid(identity: str) -> UUID:
    """Text that is no UUID always stands for the same one, whatever the session or the grant.

    Were it tied to either, a retry after a reconnection or a renewal would run twice.
    """
    try:
        return UUID(identity)
    except ValueError:
        return uuid5(_REQUESTS, identity)
