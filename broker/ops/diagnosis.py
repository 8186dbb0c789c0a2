"""What one of the doctor's checks has to say."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "failed", "skipped"]


class Diagnosis(NamedTuple):
    status: Status
    message: str
    fix: str | None = None


def ok(message: str) -> Diagnosis:
    return Diagnosis("ok", message)


def warning(message: str, fix: str) -> Diagnosis:
    return Diagnosis("warning", message, fix)


def failed(message: str, fix: str) -> Diagnosis:
    return Diagnosis("failed", message, fix)
