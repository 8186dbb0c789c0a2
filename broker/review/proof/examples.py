"""Writes the solver's values as a policy test, with only what differs from a test's defaults."""

import shlex
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address
from itertools import count, zip_longest
from typing import Any
from urllib.parse import quote

from broker.arguments.cedar_types import Type
from broker.domain.facts import DEFAULT_PORTS
from broker.domain.times import to_text
from broker.review.imagined import DEFAULT_WORKSPACE, CallTable
from broker.review.proof.arguments import completed
from broker.review.proof.calls import INPUT, Path, SymbolicCall
from broker.review.proof.items import Item, Items
from broker.review.proof.problem import Answer
from broker.review.proof.values import Record, Scalar, Unknowns

Example = dict[str, Any]

_UNREADABLE = "('"
_STATEMENTS = {
    "select": "SELECT {value}{source}",
    "insert": "INSERT INTO {table} VALUES ({value})",
    "update": "UPDATE {table} SET x = {value}",
    "delete": "DELETE FROM {table} WHERE {value} = 1",
    "create": "CREATE TABLE {table} (x INT)",
    "drop": "DROP TABLE {table}",
    "alter": "ALTER TABLE {table} ADD x INT",
    "other": "COMMIT",
}


class Writer:
    def __init__(self, call: SymbolicCall, items: Items, answer: Answer) -> None:
        self._call, self._items, self._answer = call, items, answer
        self._texts = dict(enumerate(call.script.codes)) | answer.texts

    def example(self, *, as_written: bool = False) -> Example:
        """A URL and its like is made of the parts that the solver chose or, `as_written`, of its text."""
        call = self._call
        example: Example = {"tool": call.tool.id}
        example |= {"action": "release"} if call.is_release else {"arguments": self._arguments(as_written)}
        if self._flag("context", "user"):
            example["user"] = {"id": "user"}
        for path in call.facts:
            is_set = path[:2] != ("context", "user") or "user" in example
            # A release follows a call that has counted, so its tallies have no usual value.
            if is_set and (self._is_unusual(path) or (path[1] == "tally" and call.is_release)):
                if path[0] == "principal":
                    _put(example, ("client", *path[1:]), self._fact(path))
                elif path[0] == "context" and path[1] in CallTable.model_fields:
                    _put(example, path[1:], self._fact(path))
        for name in ("found", "unreadable", "labels"):
            if given := [path[1] for path in call.flags if path[0] == name and self._flag(*path)]:
                example[name] = given
        if "resources" in example.get("grant", ()):
            example["grant"]["resources"].remove(self._text(self._answer.values[call.own_scope.term]))
        example |= self._resource() | self._workspace()
        return {name: value for name, value in example.items() if value != {} or name == "session"}

    def _flag(self, *path: str, usual: bool = False) -> bool:
        return bool(self._answer.values[self._call.flags[path]]) if path in self._call.flags else usual

    def _is_unusual(self, path: Path) -> bool:
        value = self._call.facts[path][0]
        return isinstance(value, Scalar | Unknowns) and value.term in self._answer.unusual

    def _fact(self, path: Path, otherwise: Any = None) -> Any:
        if path not in self._call.facts:
            return otherwise
        value, declared = self._call.facts[path]
        if isinstance(value, Record):
            is_v6, written = (self._answer.values[value.term(name)] for name in ("v6", "written"))
            return f"[{IPv6Address(written)}]" if is_v6 else str(IPv4Address(written))
        assert isinstance(value, Scalar | Unknowns)
        is_path = path[:2] == INPUT and path[2] in self._call.tool.paths
        return self._json(self._answer.values[value.term], declared, "/" * is_path)

    def _json(self, value: Any, declared: Type, prefix: str = "") -> Any:
        match str(declared.kind):
            case "String":
                return self._text(value, prefix)
            case "decimal":
                return value // 10_000 if value % 10_000 == 0 else float(Fraction(value, 10_000))
            case "datetime":
                return to_text(value).replace(".000", "")
            case "Set" if declared.element:
                return [self._json(member, declared.element, prefix) for member in value]
            case "Record":
                fields = zip(sorted(declared.fields.items()), value[1::2], value[2::2], strict=True)
                return {name: self._json(member, field) for (name, field), has, member in fields if has}
        return value

    def _text(self, code: int, prefix: str = "") -> str:
        if code not in self._texts:
            names = (f"{prefix}x{number}" for number in count(1))
            self._texts[code] = next(name for name in names if name not in self._texts.values())
        return self._texts[code]

    def _is_given(self, steps: Path) -> bool:
        return all(self._flag(*INPUT, *steps[:end], usual=True) for end in range(1, len(steps) + 1))

    def _type(self, steps: Path) -> tuple[Type | None, bool]:
        """The argument's type, and whether it has a default."""
        found: Type | None = self._call.arguments
        has_default = False
        for step in steps:
            found, has_default = found and found.fields.get(step), bool(found and step in found.defaults)
        return found, has_default

    def _arguments(self, as_written: bool) -> dict[str, Any]:
        call, arguments = self._call, Example()
        for path in (path for path in (*call.flags, *call.facts) if path[:2] == INPUT):
            declared, has_default = self._type(steps := path[2:])
            if not (declared and self._is_given(steps)):
                continue
            if declared.kind == "Record":
                _put(arguments, steps, {})
            elif self._is_unusual(path) or not has_default:
                _put(arguments, steps, self._fact(path))
        for item in (item for items in self._items.by_kind.values() for item in items):
            declared, _ = self._type(item.argument or ())
            if item.argument is None or not self._is_given(item.argument):
                continue
            if self._fact((*INPUT, *item.argument)) == [] or (
                declared and (as_written or item.kind == "path")
            ):
                continue
            text = self._spelt(item)
            _put(arguments, item.argument, [text] if declared and declared.element else text)
        filled: dict[str, Any] = completed(call.tool.input_schema, call.tool.input_schema, arguments)
        return {"uri": self._uri(filled, as_written)} if call.tool.reads_resources else filled

    def _uri(self, arguments: dict[str, Any], as_written: bool) -> str:
        """The broker fills in `paths` from it."""
        if arguments.get("paths") and not as_written:
            return f"file://{quote(self._path(self._present_paths[0]))}"
        return str(arguments["uri"] if ":" in arguments["uri"] else f"x:{arguments['uri']}")

    def _spelt(self, item: Item) -> str:
        def part(name: str, otherwise: Any) -> Any:
            return self._fact((*item.key, name), otherwise)

        is_unreadable, is_present = self._flag("unreadable", item.kind), self._flag(*item.key, usual=True)
        if is_unreadable and not (is_present and item.kind == "command"):
            return _UNREADABLE
        if not is_present:
            return ""
        match item.kind:
            case "path":
                return self._path(item)
            case "url":
                host = part("ip", None) if self._flag(*item.key, "ip") else part("host", "example.com")
                scheme = part("scheme", "https")
                port = part("port", usual := DEFAULT_PORTS.get(scheme, 0))
                return f"{scheme}://{host}{f':{port}' * (port != usual)}{part('path', '/')}"
            case "email":
                return str(part("address", f"x@{part('domain', 'example.com')}"))
            case "sql":
                return _statements(part("kinds", ["select"]), part("tables", None), part("functions", []))
        return self._line(part) + f"\n{_UNREADABLE}" * is_unreadable

    def _line(self, part: Callable[[str, Any], Any]) -> str:
        words = (
            part("line", "").split(" ")
            if part("line", "")
            else [part("program", "x"), *part("arguments", [])]
        )
        line = shlex.join(words) + ' "$x"' * (not part("literal", True))
        for file in (item for item in self._present_paths if item.argument is None):
            line += (
                f" {'>' if self._fact((*file.key, 'path_written')) else '<'} {shlex.quote(self._path(file))}"
            )
        return line + " &" * (not part("alone", True))

    def _path(self, item: Item) -> str:
        return self._text(self._answer.values[self._items.path_of(item)])

    @cached_property
    def _present_paths(self) -> list[Item]:
        return [
            item
            for item in self._items.by_kind["path"]
            if (self._is_given(item.argument) if item.argument else self._flag(*item.key))
        ]

    def _workspace(self) -> Example:
        for item in self._present_paths:
            if self._fact((*item.key, "path_in_workspace")):
                return {"workspace": self._path(item)}
            if self._fact((*item.key, "path_above_workspace")) and self._path(item) != "/":
                return {"workspace": f"{self._path(item)}/broker"}
        paths = [f"{self._path(item)}/" for item in self._present_paths if self._path(item) != "/"]
        usual = f"{DEFAULT_WORKSPACE}/"
        is_near = any(path.startswith(usual) or usual.startswith(path) for path in paths)
        return {"workspace": "/elsewhere"} if is_near else {}

    def _resource(self) -> Example:
        kind, task = self._fact(("resource", "type")), {"task": self._fact(("resource", "task"))}
        if kind == "Session":
            user = {name: self._fact(("resource", "user", name), "") for name in ("id", "tenant")}
            return {"session": {"user": user} if self._flag("resource", "user") else {}}
        if kind != "Record":
            return task if kind == "Task" else {}
        paths = [path for path in (("resource", "id"), ("resource", "kind")) if path in self._call.facts]
        record = {path[1]: self._fact(path) for path in paths if self._is_unusual(path)}
        record |= {"own": False} if not self._flag("own record", usual=True) else {}
        return {"record": record or {"own": True}} | (task if self._flag("resource", "task") else {})


def _statements(kinds: list[str], tables: list[str] | None, functions: list[str]) -> str:
    value = " + ".join(f"{name}(1)" for name in functions) or "1"
    pairs = zip_longest(kinds, tables or ())
    return "; ".join(
        _STATEMENTS[kind or kinds[0]].format(
            value=value, table=table or (tables or ["x"])[0], source=f" FROM {table}" if table else ""
        )
        for kind, table in pairs
    )


def _put(table: dict[str, Any], steps: Path, value: Any) -> None:
    for step in steps[:-1]:
        table = table.setdefault(step, {})
    if value != {} or steps[-1] not in table:
        table[steps[-1]] = value
