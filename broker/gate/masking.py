"""Keeps what a scan found from going further: to the agent, or from a denied call into the record."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import json
from msgspec.structs import replace

from broker.domain.errors import Unscannable
from broker.domain.facts import Facts, Verdict
from broker.domain.operations import Problem
from broker.domain.receipts import Detail
from broker.policy.engine import Policy

_FROM_ARGUMENTS: dict[str, object] = {
    "input": {},
    "paths": (),
    "urls": (),
    "emails": (),
    "sql": (),
    "commands": (),
    "files": (),
    "faults": (),
}
_TOOL_ERROR = Problem(code="tool_error", message="the tool reported an error")


class Disclosure(NamedTuple):
    """What would be told to the agent."""

    result: bytes | None = None
    error: Problem | None = None
    """Only if it is in a tool's or a person's words."""

    @property
    def size_bytes(self) -> int:
        words = self.error.message + (self.error.hint or "") if self.error else ""
        return len(self.result or b"") + len(words.encode())

    def value(self) -> list[object]:
        error = self.error
        return [self.result and json.decode(self.result), error and [error.code, error.message, error.hint]]

    def masked(self, policy: Policy, kinds: tuple[str, ...]) -> "Disclosure":
        """Raises Unscannable."""
        result, words = policy.masked(self.value(), kinds)
        error = words and self.error and replace(self.error, code=words[0], message=words[1], hint=words[2])
        if error and self.result:
            error = _TOOL_ERROR  # It quotes the start of the result, and may end halfway through a secret.
        return Disclosure(self.result and json.encode(result), error)


def decide_masking(
    policy: Policy, told: Disclosure, ask: Callable[[Disclosure], tuple[Facts, Verdict]], detail: Detail
) -> tuple[Disclosure, Facts, Verdict]:
    """If only `@masks` rules forbid the release, masks it, says so in `detail`, and asks once more."""
    facts, verdict = ask(told)
    if verdict.rules and (kinds := policy.masks(verdict)):
        with suppress(Unscannable):
            told = told.masked(policy, kinds)
            detail.masked, detail.masked_by = kinds, verdict.rule_ids
            facts, verdict = ask(told)
    return told, facts, verdict


def without_found(
    policy: Policy, facts: Facts, error: Problem | None, sent: dict[str, Any]
) -> tuple[Facts, Problem | None]:
    """A call that is denied, or may yet be, for the record. Arguments that cannot be masked are left out."""
    named = msgspec.to_builtins(facts)
    try:
        if "text" in facts.unreadable:
            raise Unscannable
        parts = [named.get(name, empty) for name, empty in _FROM_ARGUMENTS.items()]
        words = error and [error.message, error.hint]
        *parts, words = policy.masked([*parts, words], facts.found or (), sent)
        masked = msgspec.convert(named | dict(zip(_FROM_ARGUMENTS, parts, strict=True)), Facts)
    except (Unscannable, msgspec.ValidationError):  # A pattern may match a field's name, or a port.
        masked = replace(facts, **_FROM_ARGUMENTS)
        words = ["the call is denied, and its arguments cannot be scanned or masked", "send less at a time"]
    return masked, error and replace(error, message=words[0], hint=words[1])


def for_the_record(error: Problem | None) -> Problem | None:
    """A tool's own error text may quote the data that it guards, which the record must not hold."""
    return _TOOL_ERROR if error and error.code == _TOOL_ERROR.code else error
