"""tallies.toml: what each tally counts, by which key, and for how long."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo, available_timezones

from broker.arguments.cedar_types import Type
from broker.domain.digests import digest
from broker.domain.errors import nearest, quoted
from broker.domain.grants import Usage
from broker.domain.times import from_datetime, from_text, later, to_text
from broker.policy.rules import TALLIES, Files, Finding
from broker.policy.schema import Actions, groups_of, with_placeholder
from broker.policy.tables import Mistake, read_entries

BYTES = "cost.transmission_bytes"
MAX_TALLIES = 200
MAX_WINDOW_S = 3660 * 86400
PARTIES = ("client", "grant", "user", "tenant")

Counts = Literal["admitted", "unless_failed", "succeeded"]
PerItem = str | dict[str, str]

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_SPAN = re.compile(r"(?:(\d{1,9})d)? ?(?:(\d{1,9})h)? ?(?:(\d{1,9})m)? ?(?:(\d{1,9})s)?", re.ASCII)
_KEYS = ("tools", "sum", "per", "window", "timezone", "counts", "reset_by")
_COSTS = tuple(f"cost.{name}" for name in Usage.__struct_fields__)
SUMMABLE, KEYABLE = ("Long", "decimal"), ("String", "Long", "decimal", "Bool")


@dataclass(frozen=True, eq=False)
class Tally:
    name: str
    tools: tuple[str, ...]
    sum: str | None
    per: tuple[PerItem, ...]
    window: int | Literal["day", "month"] | None
    """Seconds, if it slides."""
    timezone: str
    counts: Counts
    reset_by: tuple[str, ...]

    @cached_property
    def definition(self) -> str:
        """Two tallies with the same digest count alike, so one can go on from the other's sums."""
        return digest([self.name, *(getattr(self, key) for key in _KEYS)])

    @cached_property
    def per_names(self) -> tuple[str, ...]:
        return tuple(item if isinstance(item, str) else min(item.values()) for item in self.per)

    @cached_property
    def reads_input_key(self) -> bool:
        return any(name not in PARTIES for name in self.per_names)

    def key_fields(self, tool: str) -> list[str | None]:
        """Where this tool has each `input` part of the key. None if a table of `per` leaves the tool out."""
        return [item if isinstance(item, str) else item.get(tool) for item in self.per if item not in PARTIES]

    def ends_at(self, charged_at: str) -> str | None:
        """When a charge leaves the window."""
        if not isinstance(self.window, str):
            return later(charged_at, self.window) if self.window else None
        return _next_start(self.window, self.timezone, from_text(charged_at) // 1000)

    def kind(self, actions: Actions) -> Literal["Long", "decimal"]:
        """A rule can add a label to any call, so a label stands for every tool here."""
        if self.sum is None or self.sum in _COSTS:
            return "Long"
        by_label = any(name.startswith("label:") for name in self.tools)
        tools = (
            tool for tool, action in actions.items() if by_label or covers(self.tools, tool, action.groups)
        )
        types = filter(None, (field_type(actions, tool, self.sum) for tool in tools))
        return "decimal" if any(found.kind == "decimal" for found in types) else "Long"


@lru_cache(MAX_TALLIES)
def _next_start(window: str, timezone: str, instant_s: int) -> str:
    zone = ZoneInfo(timezone)
    day = datetime.fromtimestamp(instant_s, zone).date()
    day = day + timedelta(1) if window == "day" else (day.replace(day=1) + timedelta(31)).replace(day=1)
    return to_text(from_datetime(datetime(day.year, day.month, day.day, tzinfo=zone)))


def covers(
    selectors: tuple[str, ...], tool: str, groups: Collection[str], labels: Collection[str] = ()
) -> bool:
    """Ids and domains go by name alone, so that they also cover the past calls of a tool that is gone."""
    names = {tool, "call", f"{tool.partition('.')[0]}.*", *groups, *(f"label:{label}" for label in labels)}
    return not names.isdisjoint(selectors)


def field_type(actions: Actions, tool: str, field: str | None) -> Type | None:
    """The type of `input.a.b`, if rules can read it."""
    found: Type | None = actions[tool].input if field else None
    for step in (field or "").split(".")[1:]:
        found = found and found.fields.get(step)
    return found


def read_tallies(files: Files) -> tuple[dict[str, Tally], list[Finding]]:
    return read_entries(files, TALLIES, "tally", _tally, MAX_TALLIES)


def _tally(name: str, table: Any) -> Tally:
    if not isinstance(table, dict):
        raise Mistake(None, "it is not a table", "start each tally with a line such as `[refunds]`")
    if not _NAME.fullmatch(name):
        raise Mistake(
            None, "its name cannot be used", "use a letter, then up to 63 letters, digits, `_` and `-`"
        )
    for key in table.keys() - set(_KEYS):
        raise Mistake(key, f"unknown key {quoted(key)}", nearest(key, _KEYS))
    if not (tools := _selectors(table, "tools")):
        raise Mistake(
            "tools", "it names no `tools`", 'write the calls that it counts: tools = ["shop.refund"]'
        )
    window = _window(table.get("window"))
    if (counts := table.get("counts", "admitted")) not in get_args(Counts):
        raise Mistake(
            "counts", f"`counts` cannot be {quoted(counts)}", nearest(str(counts), get_args(Counts))
        )
    if (summand := table.get("sum")) is not None and summand not in _COSTS and not _is_field(summand):
        hint = nearest(summand, _COSTS) if str(summand).startswith("cost.") else None
        raise Mistake(
            "sum", f"`sum` cannot be {quoted(summand)}", hint or 'write "input.NAME" or "cost.NAME"'
        )
    per = _per(table.get("per", ["client"]))
    zone = _timezone(table, window)
    return Tally(name, tools, summand, per, window, zone, counts, _selectors(table, "reset_by"))


def _is_field(text: object) -> bool:
    return isinstance(text, str) and text.startswith("input.") and all(text.split("."))


def _selectors(table: dict[str, Any], key: str) -> tuple[str, ...]:
    names = table.get(key, [])
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise Mistake(key, f"`{key}` is not a list of names", f'write {key} = ["shop.refund", "files.*"]')
    return tuple(sorted({re.sub(r"^domain:(.*)", r"\1.*", name) for name in names}))


def _per(items: object) -> tuple[PerItem, ...]:
    if not isinstance(items, list):
        raise Mistake("per", "`per` is not a list", 'write per = ["user"], or [] for the whole workspace')
    for item in items:
        if isinstance(item, dict):
            if not (item and all(map(_is_field, item.values()))):
                hint = 'write { "shop.get" = "input.id", "shop.refund" = "input.order_id" }, with its quotes'
                raise Mistake("per", "a table in `per` does not give each tool an argument", hint)
        elif item not in PARTIES and not _is_field(item):
            raise Mistake(
                "per", f"`per` cannot hold {quoted(item)}", f"use {', '.join(PARTIES)} or input.NAME"
            )
    return tuple(items)


def seconds_in(text: object) -> int | None:
    """The length of a span such as "1h 30m". None if it is no span."""
    if not (isinstance(text, str) and text.strip() and (span := _SPAN.fullmatch(text))):
        return None
    return sum(int(n or 0) * unit for n, unit in zip(span.groups(), (86400, 3600, 60, 1), strict=True))


def _window(text: object) -> int | Literal["day", "month"] | None:
    if text is None or text == "day" or text == "month":
        return text
    seconds = seconds_in(text) or 0
    if not 0 < seconds <= MAX_WINDOW_S:
        hint = 'write "30s", "10m", "24h" or "7d" (up to ten years), or "day" or "month" for the calendar\'s'
        raise Mistake("window", f"`window` cannot be {quoted(text)}", hint)
    return seconds


def _timezone(table: dict[str, Any], window: object) -> str:
    name = table.get("timezone", "UTC")
    if "timezone" in table and not isinstance(window, str):
        raise Mistake("timezone", "`timezone` has no effect here", 'it goes with window = "day" or "month"')
    if name != "UTC" and str(name) not in (zones := available_timezones() - {"localtime"}):
        raise Mistake("timezone", f"there is no time zone {quoted(name)}", nearest(str(name), zones))
    return str(name)


def mismatches(tally: Tally, actions: Actions, added_labels: Collection[str]) -> Iterator[Mistake]:
    """Where the tally names what the tools do not have. Of a group, one member's having it will do."""
    groups = {re.sub(r"^domain:(.*)", r"\1.*", group) for group in groups_of(with_placeholder(actions))}
    known = {*actions, *groups, *(f"label:{label}" for label in added_labels)}
    tables = [item for item in tally.per if isinstance(item, dict)]
    named: Mapping[str, Collection[str]] = {"tools": tally.tools, "reset_by": tally.reset_by}
    unknown = [(key, name, known) for key, names in named.items() for name in names if name not in known]
    unknown += [("per", tool, set(actions)) for table in tables for tool in table if tool not in actions]
    for key, name, choices in unknown:
        yield Mistake(key, f"`{key}` names {quoted(name)}, which is no tool or group", nearest(name, choices))
    if unknown:
        return

    def lacking(
        key: str, item: PerItem, selectors: tuple[str, ...], kinds: tuple[str, ...]
    ) -> Iterator[Mistake]:
        def field_of(tool: str) -> str | None:
            return item if isinstance(item, str) else item.get(tool)

        def fits(tool: str) -> bool:
            return (found := field_type(actions, tool, field_of(tool))) is not None and found.kind in kinds

        members = [tool for tool, action in actions.items() if covers(selectors, tool, action.groups)]
        must_fit = [
            *(tool for tool in selectors if tool in actions),
            *(item if isinstance(item, dict) else ()),
        ]
        for tool in must_fit or ([] if any(map(fits, members)) else members[:1]):
            if (field := field_of(tool)) is None:
                yield Mistake(key, f"a table in `per` leaves out {quoted(tool)}", "give it an argument too")
            elif not fits(tool):
                usable = [
                    f"input.{name}" for name, own in actions[tool].input.fields.items() if own.kind in kinds
                ]
                what = "number" if kinds is SUMMABLE else "string, number or boolean"
                message = f"`{key}` reads {quoted(field)}, and {quoted(tool)} shows rules no such {what}"
                yield Mistake(key, message, nearest(field, usable))

    if tally.sum and tally.sum not in _COSTS:
        yield from lacking("sum", tally.sum, tally.tools, SUMMABLE)
    for item in tally.per:
        if item not in PARTIES:
            yield from lacking("per", item, tally.tools + tally.reset_by, KEYABLE)
