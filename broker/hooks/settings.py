"""The settings with which a client runs `broker hook`, and how they join those that a file has."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from broker.domain.errors import invalid, quoted
from broker.hooks.protocol import ANSWER_S, TURN_ENDS, WAIT_S
from broker.workspace import write_private

Json = dict[str, Any]

FILES = {"claude-code": ".claude/settings.local.json", "codex": ".codex/hooks.json"}
"""Where a project keeps them."""

# Codex runs the tool if Python is gone or killed, and also after a 2 that gives no reason.
_FAIL_CLOSED = '"$@" || { [ $? = 2 ] || echo "broker: the hook could not run" >&2; exit 2; }'
# At a turn's end, a 2 orders the agent to go on. A mistyped flag would do that for ever.
_NEVER_2 = '"$@" || exit 1'
_OURS = re.compile(r"\bbroker'? hook .*--credential")


def hook_settings(client: str, command: list[str]) -> Json:
    """With no matcher, so that a tool of a later release of the client is decided too."""
    around = {
        "type": "command",
        "command": shlex.join(["sh", "-c", _FAIL_CLOSED, "sh", *command]),
        "timeout": WAIT_S + 2 * ANSWER_S,
        **({"onFailure": "block"} if client == "claude-code" else {}),
    }
    handlers = {
        "PreToolUse": around | {"statusMessage": "Asking the broker. If this lasts, see `broker inbox`"},
        "PostToolUse": around,
        **({"PostToolUseFailure": around, "PostToolBatch": around} if client == "claude-code" else {}),
        **{
            event: {"type": "command", "command": shlex.join(["sh", "-c", _NEVER_2, "sh", *command])}
            for event in TURN_ENDS
        },
    }
    return {"hooks": {event: [{"hooks": [handler]}] for event, handler in handlers.items()}}


class SettingsFile:
    """Read at once, so that a file that cannot take the hooks is refused before anything is granted."""

    def __init__(self, path: Path) -> None:
        self._path, self.name = path.resolve(), quoted(path, 400)
        try:
            self._text = self._path.read_bytes().decode("utf-8-sig") if self._path.exists() else ""
            self.settings = json.loads(self._text.strip() or "{}", object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            hint = "the client reads UTF-8 JSON, with no comments or trailing commas; nothing was changed"
            raise invalid(f"{self.name} cannot be read: {error}", hint) from None
        hooks = self.settings.get("hooks", {}) if isinstance(self.settings, dict) else None
        if not isinstance(hooks, dict) or not all(map(_are_groups, hooks.values())):
            message = f"{self.name} is not an object whose `hooks` hold a list of groups for each event"
            raise invalid(message, "mend it, or leave out --merge; nothing was changed")

    def merge(self, ours: Json) -> None:
        """Replaces an earlier `broker hook` where it stands, since Codex's trust goes by a hook's place."""
        before = json.dumps(self.settings)
        for event, (new,) in ours["hooks"].items():
            groups = self.settings.setdefault("hooks", {}).setdefault(event, [])
            emptied = []
            for group in groups:
                others = [one for one in group["hooks"] if not _OURS.search(str(one.get("command")))]
                if others != group["hooks"]:
                    group["hooks"] = others
                    emptied += [] if others else [group]
            groups.insert(groups.index(emptied[0]) if emptied else len(groups), new)
            groups[:] = [group for group in groups if group not in emptied]
        if json.dumps(self.settings) == before:
            return
        indent = re.search(r"\n([ \t]+)", self._text)
        text = json.dumps(self.settings, indent=indent[1] if indent else 2, ensure_ascii=False) + "\n"
        mode = self._path.stat().st_mode if self._path.exists() else 0o644
        self._path.parent.mkdir(parents=True, exist_ok=True)
        text = text.replace("\n", "\r\n") if "\r\n" in self._text else text
        write_private(self._path, text.encode(errors="backslashreplace"))
        self._path.chmod(mode)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{quoted(key)} is given twice")
        found[key] = value
    return found


def _are_groups(groups: Any) -> bool:
    return _are_objects(groups) and all(_are_objects(group.get("hooks")) for group in groups)


def _are_objects(items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)
