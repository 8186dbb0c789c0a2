"""The events of Claude Code and Codex: which call each stands for, and how to answer it."""

import json
import os
import re
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from broker.hooks.protocol import TURN_ENDS, Blocked

Json = dict[str, Any]

_AROUND_A_TOOL = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "PostToolBatch")
_SHELLS = ("Bash", "Monitor", "PowerShell")
_READS = {"Read": "file_path", "view_image": "path"}
_SEARCHES = {"Glob": "pattern", "Grep": "glob"}
_WRITES = {
    "Write": ("file_path", "content"),
    "Edit": ("file_path", "new_string"),
    "NotebookEdit": ("notebook_path", "new_source"),
}
_WITHHELD = "broker: the tool ran, but its result is withheld: "
_OURS = (_WITHHELD, "PreToolUse:")
"""How a result starts if a hook has replaced it, or has blocked the tool."""
_PATCHED = r"(?m)^[^\S\n]*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.*)"


def _text(holder: Json, name: str) -> str:
    if not isinstance(value := holder.get(name), str) or not value:
        raise Blocked(f"the hook's event has no text in `{name}`")
    return value


def _digest(*parts: object) -> str:
    return sha256(json.dumps(parts).encode()).hexdigest()


class Event:
    def __init__(self, fields: Json, client: str | None) -> None:
        self._fields = fields
        self._is_codex = client == "codex" if client else "turn_id" in fields
        self.name = _text(fields, "hook_event_name")
        if self.name not in (*_AROUND_A_TOOL, *TURN_ENDS):
            raise Blocked(f"the hook does not handle the event {self.name[:60]!r}")
        # A request's UUID ends with whose it is, so the hooks after a tool and after a turn need no state.
        session, agent = _digest(_text(fields, "session_id"))[:12], _digest(fields.get("agent_id"))
        self._own = f"{agent[:4]}-{agent[4:8]}-{session}"
        self.id_suffix = session if self.name == "SessionEnd" else self._own
        """Of the requests that end with this turn. A sub-agent may outlast its parent's turn."""

    @property
    def request_id(self) -> str:
        use = _digest(self._own, _text(self._fields, "tool_use_id"))
        return f"{use[:8]}-{use[8:12]}-{self._own}"

    @property
    def _tool(self) -> str:
        return _text(self._fields, "tool_name")

    def is_of_server(self, server: str | None) -> bool:
        """Not by its start alone: `mcp__coder__x__run` is a tool of the server `coder__x`."""
        if not server or self.name == "PostToolBatch":
            return False
        if isinstance(named := self._fields.get("mcp_server"), dict):
            return named.get("name") == server
        spelt = server.replace("-", "_") if self._is_codex else server
        return bool(re.fullmatch(rf"mcp__{re.escape(spelt)}__(?!_|.*__).+", self._tool))

    def call(self) -> tuple[str, Json]:
        """The name of a tool of `coding_agent`, and its arguments."""
        tool, given = self._tool, self._fields.get("tool_input")
        if not isinstance(given, dict):
            raise Blocked("the hook's event has no object in `tool_input`")
        if self._fields.get("tool_target_is_remote"):
            raise Blocked("the tool runs on another machine, whose paths the hook cannot resolve")
        if tool == "WebFetch" or (
            tool == "Monitor" and isinstance(given.get("ws"), dict) and not given.get("command")
        ):
            return "fetch", {"url": _text(given if tool == "WebFetch" else given["ws"], "url")}
        if tool in _SHELLS:
            return "shell", self._shell(_text(given, "command"))
        if tool in _READS:
            return "read", {"paths": self._resolved(_text(given, _READS[tool]))}
        if tool in _SEARCHES:
            folder = _text(given, "path") if given.get("path") else "."
            # As a path, the pattern lets a rule on `*/.env` stop a search for that very name.
            named = [str(Path(folder, _text(given, key))) for key in [_SEARCHES[tool]] if given.get(key)]
            return "read", {"paths": self._resolved(folder, *named)}
        if tool in _WRITES:
            path, content = _WRITES[tool]
            return "write", {"paths": self._resolved(_text(given, path)), "content": given.get(content)}
        if tool == "apply_patch":
            patch = _text(given, "command")
            if not (paths := [path.strip() for path in re.findall(_PATCHED, patch)]):
                raise Blocked("the patch names no file")
            return "write", {"paths": self._resolved(*paths), "content": patch}
        return "other", {"name": tool, "arguments": given}

    @cached_property
    def _folder(self) -> str:
        if not (folder := _text(self._fields, "cwd")).startswith("/"):
            raise Blocked("the hook's event has no absolute path in `cwd`")
        return folder

    def _shell(self, line: str) -> Json:
        from broker.arguments.shell_files import look_up

        found, complete = look_up(line, self._folder, str(Path.home()))
        files = [{key: value for key, value in file._asdict().items() if value is not None} for file in found]
        arguments: Json = {"command": line, "cwd": os.path.realpath(self._folder), "files": files}
        # The host reads every line as bash does.
        return arguments if complete and self._tool != "PowerShell" else arguments | {"files_complete": False}

    def _resolved(self, *paths: str) -> list[str]:
        """Also trimmed, with `..` taken by name, and with a last link not followed, since tools differ."""
        from broker.arguments.paths import resolve
        from broker.domain.errors import Refusal

        found, folder = [], Path(self._folder)
        try:
            for path in dict.fromkeys([*paths, *filter(None, map(str.strip, paths))]):
                found.append(resolve(path, "path", folder))
                by_name = folder / os.path.normpath(path)
                if by_name.is_symlink() or ".." in Path(path).parts:
                    by_name = Path(os.path.normpath(by_name))
                    found.append(resolve(str(by_name), "path", None))
                    found.append(str(Path(resolve(str(by_name.parent), "path", None), by_name.name)))
        except Refusal as refusal:
            raise Blocked(str(refusal)) from None
        return list(dict.fromkeys(found))

    def outcome(self) -> str:
        if self.name == "PostToolUseFailure":
            return "unknown" if self._fields.get("is_interrupt") else "failed"
        response = given if isinstance(given := self._fields.get("tool_response"), dict) else {}
        if self._tool not in _SHELLS:
            return "failed" if response.get("isError") else "succeeded"
        # Codex gives no exit code, and a background command has none yet.
        if (
            self._is_codex
            or "stdout" not in response
            or response.get("interrupted")
            or response.get("backgroundTaskId")
        ):
            return "unknown"
        # Claude Code explains an exit code that it takes for harmless, such as grep's 1.
        return "failed" if response.get("returnCodeInterpretation") else "succeeded"

    def result(self) -> Any:
        """An edit's response holds the whole file, which the model is not shown."""
        if self.name == "PostToolUseFailure":
            return self._fields.get("error")
        return None if self._tool in _WRITES else self._fields.get("tool_response")

    def possible_failures(self, server: str | None) -> Iterator[tuple[str, str, bool]]:
        """Of a batch that Claude Code is about to send to the model, those of a shell or another MCP server.

        Each has its request id, its text, and whether it surely failed: an MCP tool's error has no mark.
        """
        for call in self._fields["tool_calls"]:
            one = Event(self._fields | call | {"hook_event_name": "PostToolUse"}, "claude-code")
            if not isinstance(text := call.get("tool_response"), str):
                continue
            if one._tool in _SHELLS and text.startswith("Exit code "):
                yield one.request_id, text, True
            elif one._tool.startswith("mcp__") and not (one.is_of_server(server) or text.startswith(_OURS)):
                yield one.request_id, text, False

    def showing(self, result: Any) -> Json:
        """The answer that shows the model `result` in place of the tool's own."""
        if self._is_codex:
            return {"decision": "block", "reason": result if isinstance(result, str) else json.dumps(result)}
        if self.name == "PostToolUseFailure":
            return {}  # Claude Code lets no hook replace this, or stop there. See `possible_failures`.
        return {"hookSpecificOutput": {"hookEventName": self.name, "updatedToolOutput": result}}

    def hiding(self, why: str) -> Json:
        """Claude Code ignores a replacement that does not have the shape of the tool's output."""
        text = _WITHHELD + why
        if self._is_codex or self._tool.startswith("mcp__"):
            return self.showing(text)
        lines = {"numLines": 1, "startLine": 1, "totalLines": 1}
        shapes = {
            "Bash": {"stdout": text, "stderr": "", "interrupted": False},
            "Read": {"type": "text", "file": {"filePath": "", "content": text, **lines}},
            "Grep": {"mode": "content", "numFiles": 0, "filenames": [], "content": text},
            "Glob": {"durationMs": 0, "numFiles": 1, "filenames": [text], "truncated": False},
            "WebFetch": {"bytes": 0, "code": 200, "codeText": "", "durationMs": 0, "url": "", "result": text},
        }
        return self.showing(shapes[self._tool]) if self._tool in shapes else stopping(why)


def stopping(why: str) -> Json:
    """Ends the turn before the model is sent a result that the client cannot replace."""
    advice = "The result is still in the conversation, so rewind or clear that before you go on."
    return {
        "continue": False,
        "stopReason": f"broker: the model may not see the last result: {why}\n{advice}",
    }
