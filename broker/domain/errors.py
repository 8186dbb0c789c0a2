"""Errors, typed by who has to act. A message is one line; advice goes in the hint."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self
from unicodedata import normalize

from broker.domain.tokens import TOKEN

HTTP_STATUS = {
    "invalid_request": 400,
    "unauthenticated": 401,
    "forbidden": 403,
    "unknown_tool": 404,
    "unknown_grant": 404,
    "unknown_operation": 404,
    "unknown_client": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_conflict": 409,
    "too_large": 413,
    "rate_limited": 429,
    "unavailable": 503,
}
_MACHINE = re.compile(
    "No space left|Permission denied|Read-only file|File too large|quota|Input/output error|Cannot allocate"
    "|unable to open database|database is locked|disk I/O error|disk is full|out of memory"
)
"""DuckDB quotes the system's words, and SQLite has its own."""


class BrokerError(Exception):
    """Anything that is reported to a user without a traceback."""

    def __init__(self, code: str, message: str, hint: str | None = None) -> None:
        super().__init__(code, message, hint)
        self.code = code
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})" if self.hint else self.message

    def detached(self) -> Self:
        """For keeping as a value. Its tracebacks lead to the frames that keep it, and so make a cycle."""
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


class Refusal(BrokerError):
    """A request that made no operation, and did not use up its UUID."""

    @property
    def http_status(self) -> int:
        return HTTP_STATUS.get(self.code, 400)


class Forbidden(Refusal):
    """No role of the person who asked reaches this."""

    def __init__(self, code: str, message: str, hint: str | None = None, rules: tuple[str, ...] = ()) -> None:
        super().__init__(code, message, hint)
        self.rules = rules


class Failure(BrokerError):
    """An admitted operation that is known not to have done what was asked."""


class OutcomeUnknown(BrokerError):
    """Something was sent, and no answer tells whether it took effect."""


class Notice(BrokerError):
    """Marks a failure or an unknown outcome as told in the broker's own words. It discloses nothing."""


class Cancelled(Failure, Notice):
    def __init__(self, message: str = "the operation was cancelled") -> None:
        super().__init__("cancelled", message)


class _Interrupted(OutcomeUnknown, Notice):
    pass


class SetupError(BrokerError):
    """The workspace, its configuration or its rules need the attention of whoever keeps them."""


class Unscannable(ValueError):
    """A value is past a limit of the scanner, so it may hold anything."""


def advice(error: object, otherwise: str) -> str:
    """`otherwise` is for a file that is missing or damaged, which a fault of the machine does not show."""
    lasting = FileNotFoundError | NotADirectoryError | IsADirectoryError
    if "Too many open files" in str(error):
        return "raise the limit on open files (`ulimit -n`), or close some, and try again"
    if (isinstance(error, OSError) and not isinstance(error, lasting)) or _MACHINE.search(str(error)):
        return "make room, or check permissions, memory and the limit on open files, and try again"
    return otherwise


def invalid(message: str, hint: str | None = None) -> Refusal:
    return Refusal("invalid_request", message, hint)


def conflict(request_id: str) -> Refusal:
    return Refusal(
        "request_conflict",
        f"the request UUID {quoted(request_id)} was used for a different request",
        "send the original request to get its operation, or a new UUID for a new request",
    )


def outcome_unknown(cause: str) -> OutcomeUnknown:
    return _Interrupted(
        "outcome_unknown",
        f"the call may or may not have taken effect: {cause}",
        "the broker will not send it again; check its effect before you ask for it anew",
    )


def quoted(text: object, limit: int = 120) -> str:
    """Someone's input for use in a message: in backticks, on one line, short, and without tokens."""
    whole = TOKEN.sub("brk_…", str(text))
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:limit])
    return f"`{shown}…`" if len(whole) > limit else f"`{shown}`"


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint that names the closest of `known`, or lists what there is."""
    names = sorted(known)
    folded = {known_name.casefold(): known_name for known_name in names}
    if close := get_close_matches(normalize("NFKC", name[:200]).casefold(), folded, n=1, cutoff=0.5):
        return f"did you mean {quoted(folded[close[0]])}?"
    if not names:
        return "there are none"
    return "known: " + ", ".join(map(quoted, names[:20])) + (", …" if len(names) > 20 else "")
