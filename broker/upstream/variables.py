"""Fills in the variables of a client's configuration, such as `${HOME}` and `${workspaceFolder}`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from broker.domain.errors import invalid, quoted
from broker.upstream.secrecy import names_a_secret

Syntax = Literal["none", "braces", "whole", "shell"]
"""Codex has no variables, and Gemini CLI takes `$NAME` anywhere. `whole` takes it as a whole value only,
since elsewhere it may be part of a password, or meant for a shell."""

_BRACES = r"\$\{(?:(?P<kind>\w+):(?!-))?(?P<name>(?(kind)[^}]+?|(?:\w+|/)))(?::-(?P<default>[^}]*))?\}"
_VARIABLE = {
    "none": re.compile(r"(?!)"),
    "braces": re.compile(_BRACES),
    "whole": re.compile(_BRACES + r"|(?:^|(?<=^Bearer ))\$(?P<bare>[A-Z_][A-Z0-9_]*)$"),
    "shell": re.compile(_BRACES + r"|\$(?P<bare>[A-Za-z_]\w*)"),
}
_THE_FOLDER = (
    "workspaceFolder",
    "workspaceRoot",
    "workspacePath",
    "cwd",
    "PWD",
    "CLAUDE_PROJECT_DIR",
    "CLAUDE_PLUGIN_ROOT",
    "extensionPath",
)


class Filled(NamedTuple):
    text: str
    secret: bool = False
    """Whether a secret went into it."""


@dataclass(frozen=True)
class Variables:
    syntax: Syntax
    folder: Path
    ask: Callable[[str], Filled]
    """Gives the value of an `${input:ID}`."""
    own: Mapping[str, str] = field(default_factory=dict)
    """The entry's `env`, which supplies what the environment lacks."""
    left_to_program: bool = False
    """The text is for a program that fills in its own variables."""

    def reference(self, text: str) -> str | None:
        """The environment variable that is the whole of `text`, if so."""
        found = _VARIABLE[self.syntax].fullmatch(text)
        if not found or found["kind"] not in (None, "env"):
            return None
        name = _name(found)
        if found["default"] is not None and not os.environ.get(name):
            return None
        return None if name in self._predefined() or self._is_own(name) else name

    def fill(self, text: str) -> Filled:
        values = []

        def value(found: re.Match[str]) -> str:
            values.append(self._value(found))
            return values[-1].text

        return Filled(_VARIABLE[self.syntax].sub(value, text), any(each.secret for each in values))

    def _value(self, found: re.Match[str]) -> Filled:
        name = _name(found)
        if found["kind"] == "input":
            return self.ask(name)
        if found["kind"] not in (None, "env"):
            raise invalid(f"only the client can fill in {quoted(found[0])}", "write its value in its place")
        if name in (predefined := self._predefined()):
            return Filled(predefined[name])
        if self._is_own(name):
            if self.left_to_program:
                return Filled(found[0])
            own = replace(self, own={}).fill(self.own[name])
            return Filled(own.text, own.secret or names_a_secret(name))
        if found["default"] is not None and not os.environ.get(name):
            return Filled(found["default"], names_a_secret(name))
        if (value := os.environ.get(name)) is not None:
            return Filled(value, names_a_secret(name))
        if self.left_to_program or not found["name"]:
            return Filled(found[0])
        raise invalid(f"the environment variable {quoted(name)} is not set", "set it for this command")

    def _is_own(self, name: str) -> bool:
        """`"TOKEN": "${TOKEN}"` only hands the environment's on."""
        if name not in self.own or name in os.environ:
            return False
        return replace(self, own={}).reference(self.own[name]) != name

    def _predefined(self) -> dict[str, str]:
        return dict.fromkeys(_THE_FOLDER, str(self.folder)) | {
            "workspaceFolderBasename": self.folder.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }


def _name(found: re.Match[str]) -> str:
    return found["name"] or found["bare"]
