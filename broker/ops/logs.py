"""The host's log: one JSON object a line, on standard error.

A library's message and any exception's message can quote a request, and no filter can recognise an
argument. So of those only the text that stands in source code is logged, and never a value.
"""

import json
import logging
import os
import sys
import threading
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

from broker.domain.errors import BrokerError
from broker.domain.receipts import Receipt
from broker.domain.tokens import TOKEN
from broker.state.sqlite import error_name

log = logging.getLogger(__name__)

_WHOLE = ("broker.", "opentelemetry.exporter.")
"""The loggers whose messages hold nothing of a request."""
_REPEAT_AFTER_S = 60
_MOST_EXCEPTIONS = 8
_MOST_FRAMES = 30
_RECEIPT_FIELDS = (
    "seq",
    "kind",
    "client_id",
    "grant_id",
    "operation_id",
    "tool",
    "decision",
    "rules",
    "status",
)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line: dict[str, Any] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        if record.name.startswith(_WHOLE):
            line["message"] = record.getMessage()
        else:
            line["message"] = _literal(record) or "(left out, because it may quote a request)"
            line["source"] = f"{record.pathname}:{record.lineno}"
        line |= {name: getattr(record, name) for name in ("receipt", "repeats") if hasattr(record, name)}
        if record.exc_info and record.exc_info[1]:
            line["exceptions"] = _exceptions(record.exc_info[1])
        return TOKEN.sub("brk_(left out)", json.dumps(line, default=lambda value: type(value).__name__))


def _literal(record: logging.LogRecord) -> str | None:
    """The message, with its blanks unfilled, if it is a constant of the function that logs it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if (code.co_filename, code.co_name) == (record.pathname, record.funcName):
            return next(
                (text for text in code.co_consts if text is record.msg and isinstance(text, str)), None
            )
    return None


def _exceptions(first: BaseException) -> list[dict[str, Any]]:
    """The exception, then its causes and the members of its group."""
    errors = [first]
    for error in errors:
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for related in (*members, error.__cause__ or error.__context__):
            if related is not None and related not in errors and len(errors) < _MOST_EXCEPTIONS:
                errors.append(related)
    return [
        {
            "type": type(error).__qualname__,
            "code": _code(error),
            "stack": [
                f"{frame.filename}:{frame.lineno} in {frame.name}: {frame.line}"
                for frame in traceback.extract_tb(error.__traceback__, limit=-_MOST_FRAMES)
            ],
        }
        for error in errors
    ]


def _code(error: BaseException) -> str | None:
    if isinstance(error, BrokerError):
        return error.code
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    return error_name(error)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes each line of a library's source once a minute at most: a stranger can set many of them off."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._held: dict[tuple[str, int], tuple[float, int]] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("broker."):
            source = record.pathname, record.lineno
            written_at, repeats = self._held.get(source, (0, 0))
            if 0 <= record.created - written_at < _REPEAT_AFTER_S:
                self._held[source] = written_at, repeats + 1
                return
            self._held[source] = record.created, 0
            if repeats:
                record.repeats = repeats
        super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """The default would print the record's arguments."""


def configure_logging() -> None:
    handler = _Handler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    set_level("info")
    # Python prints all of these itself, messages included.
    sys.excepthook = lambda _kind, error, _trace: log.critical("the host failed", exc_info=error)
    threading.excepthook = lambda event: log.error("a thread failed", exc_info=event.exc_value)
    sys.unraisablehook = lambda event: log.error("a finalizer failed", exc_info=event.exc_value)
    warnings.showwarning = _log_warning


def _log_warning(
    message: object,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    log.warning("%s at %s:%d", category.__name__, filename, lineno)


def set_level(name: str) -> None:
    """Libraries stay at `warning` or above: below that, they log what they send and receive."""
    level = logging.getLevelNamesMapping()[name.upper()]
    logging.getLogger("broker").setLevel(level)
    logging.getLogger().setLevel(max(level, logging.WARNING))


def log_receipt(receipt: Receipt) -> None:
    fields = {name: getattr(receipt, name) for name in _RECEIPT_FIELDS}
    fields["event"] = receipt.detail.event if receipt.detail else None
    fields["error"] = receipt.error.code if receipt.error else None
    log.debug("receipt", extra={"receipt": {name: v for name, v in fields.items() if v not in (None, ())}})
