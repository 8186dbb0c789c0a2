"""Finds a folder's guarantees. It is apart so that a workspace with none loads nothing of the proof."""

from pathlib import Path

from broker.policy.rules import Finding, InvalidPolicy, files_in, read_text

GUARANTEES = "guarantees/"


def read_guarantees(folder: Path) -> dict[str, str]:
    """Texts by name. Raises InvalidPolicy."""
    try:
        paths = {GUARANTEES + path.name: path for path in files_in(folder / GUARANTEES)}
        return {name: read_text(path, name) for name, path in paths.items()}
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise InvalidPolicy([Finding("error", str(error.filename), 1, message)]) from None
