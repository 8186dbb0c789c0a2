"""The fast way to ask Cedar: only the rules that can apply, given only the facts that they read.

Most of a decision's time goes into Cedar reading the request, and the rest grows with the number of
rules. So for each kind of request (action, tool, type of resource, with or without a path) we keep a
slice, made in three steps:

1. Tests that the kind of request settles, such as `action in Action::"writes"`, are replaced by their
   value. A rule that is then false, and cannot fail, is left out.
2. What remains is rewritten to read each fact from where it is cheapest:

   - `context.grant` from entities that are parsed once for each grant;
   - `context.now` from a string, which the rule hands to `datetime`, or in milliseconds where it is only
     compared with the grant's expiry;
   - `context.used.tool_calls` and its like from flat numbers, sent unless they have their usual value.
3. The `forbid`s are joined by `||`, since Cedar spends longer on taking up a rule than on testing it. Only
   if that does not end in a clean Allow are they put to it one by one, for their names.

No verdict is kept: Cedar evaluates every request. tests/policy/test_slices.py holds the results equal
to those of the rules as written, with the whole context and the schema.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

import msgspec

# The public wrapper adds a copy of each request and a slower JSON reader to the same call.
from cedarpy._internal import Entities, PolicySet, is_authorized_batch

from broker.domain.facts import ChainedGrant, Facts, GrantFacts, Resource
from broker.domain.times import from_text
from broker.policy.expressions import (
    FALSE,
    TRUE,
    Expr,
    Situation,
    joined,
    named_actions,
    path_of,
    reads,
    rebuilt,
    simplify,
    split,
    walk,
)
from broker.policy.request import ATTRIBUTES, CONTEXT, Json, client_entity, grant_record, resource_entity, uid
from broker.policy.rules import SourceRule
from broker.policy.schema import Actions

MAX_GRANTS = 1_024
MAX_RESOURCES = 1_024
"""Cedar takes 5 KB for each of either, and a tenth of a millisecond to parse one anew."""
MAX_TERMS = 256
MAX_RULE_SETS = 512

_FLATTENED = (("context", "grant"), ("context", "used"), ("context", "cost"))
_OWN = ("id", "resources", "expires_at")
_IN_MILLISECONDS = {
    ("context", "now"): {".": {"left": {"Var": "context"}, "attr": "now_ms"}},
    ("context", "grant", "expires_at"): {".": {"left": {"Var": "principal"}, "attr": "expires_ms"}},
}
_JOINED_RULES = 16
"""Joining nests a rule more deeply, and Cedar reads JSON only to a limited depth."""
_TERMS = uid("Terms", "")
_USUAL = {"cost.tool_calls": 1}
_ANY = {"op": "All"}
_encode = msgspec.json.Encoder().encode
_milliseconds = lru_cache(maxsize=1)(from_text)


class Diagnostics(msgspec.Struct):
    reason: list[str]
    errors: list[str]

    def failed(self) -> list[str]:
        """The rules that ended in an error."""
        return [found[1] for error in self.errors if (found := re.search(r"policy `(\S+)`:", error))]


class Answer(msgspec.Struct):
    decision: str
    diagnostics: Diagnostics


_decode = msgspec.json.Decoder(Answer).decode


class Residue(msgspec.Struct, frozen=True):
    """What is left of a rule in one kind of request."""

    id: str
    effect: str
    condition: bytes
    reads: frozenset[tuple[str, ...]]
    actions: frozenset[str]
    """The actions that it still names."""


class Specializer:
    """Cuts one rule down for each kind of request, doing the work once for all kinds that it treats alike."""

    def __init__(self, rule: SourceRule) -> None:
        self.rule = rule
        # A test that any situation settles is settled by this one.
        probe = Situation("", (), "", "Workspace", False)
        self._tests = [node for node in walk(rule.condition) if probe.oracle(node) is not None]
        self._residues: dict[tuple[bool | None, ...], Residue | None] = {}

    def residue(self, situation: Situation) -> Residue | None:
        key = tuple(map(situation.oracle, self._tests))
        if key not in self._residues:
            condition = simplify(self.rule.condition, situation.oracle)
            self._residues[key] = None if condition == FALSE else self._lowered(condition)
        return self._residues[key]

    def _lowered(self, condition: Expr) -> Residue:
        lowered = _lower(condition)
        return Residue(
            self.rule.id,
            self.rule.effect,
            _encode(lowered),
            frozenset(reads(lowered)),
            named_actions(condition),
        )


def _lower(expr: Expr) -> Expr:
    operator, body = split(expr)
    if operator in ("<", "<=", ">", ">="):
        sides = {side: _IN_MILLISECONDS.get(path_of(body[side]) or ()) for side in ("left", "right")}
        if all(sides.values()):
            return {operator: sides}
    path = path_of({".": expr["has"]} if "has" in expr else expr)
    if path == ("context", "now") and "has" not in expr:
        return {"datetime": [expr]}
    if path and path[:2] in _FLATTENED:
        # No attribute of these records is optional.
        return TRUE if "has" in expr else _flat(path)
    return rebuilt(expr, _lower)


def _flat(path: tuple[str, ...]) -> Expr:
    if members := reduce(getitem, path, ATTRIBUTES):
        return {"Record": {name: _flat((*path, name)) for name in members}}
    name = ".".join(path[1:])
    if path[1] == "grant":
        holder = {"Var": "principal"} if path[2] in _OWN else {"Value": {"__entity": _TERMS}}
        return {".": {"left": holder, "attr": path[-1]}}
    slot = {"left": {"Var": "context"}, "attr": name}
    return {
        "if-then-else": {"if": {"has": slot}, "then": {".": slot}, "else": {"Value": _USUAL.get(name, 0)}}
    }


class Slice:
    """The rules for one kind of request, parsed, and the list of the facts that they read."""

    def __init__(self, situation: Situation, residues: Sequence[Residue], actions: Actions) -> None:
        self.size = len(residues)
        self._named, self._joined = _policy_sets(tuple(residues))
        self._action = uid("Action", situation.action)
        wanted = {path for residue in residues for path in residue.reads}
        named = {name for residue in residues for name in residue.actions}
        if ("action",) in wanted:
            named.add(situation.action)
        self._hierarchy = _hierarchy(sorted(named & actions.keys()), actions)

        context = {path[1:] for path in wanted if path[0] == "context"}
        names = {path[0] for path in context}
        self._now, self._now_ms = "now" in names, "now_ms" in names
        self._used, self._cost = _figures("used", names), _figures("cost", names)
        self._others = [(name, get) for name, get in CONTEXT.items() if name in names and name != "now"]
        self._reads_input = "input" in names
        self._arguments = (
            None if ("input",) in context else {path[1] for path in context if path[0] == "input"}
        )

    def ask(
        self, facts: Facts, link: ChainedGrant, resource: Resource, path: str | None, arguments: Json | None
    ) -> Answer:
        context: Json = {"now": facts.now} if self._now else {}
        if self._now_ms:
            context["now_ms"] = _milliseconds(facts.now)
        for slot, figure, usual in self._used:
            if (value := getattr(link.used, figure)) != usual:
                context[slot] = value
        for slot, figure, usual in self._cost:
            if (value := getattr(facts.cost, figure)) != usual:
                context[slot] = value
        for name, get in self._others:
            if (value := get(facts, link, path)) is not None:
                context[name] = value
        if self._reads_input and arguments is not None:
            if self._arguments is not None:
                arguments = {name: arguments[name] for name in self._arguments if name in arguments}
            context["input"] = arguments
        request = {
            "principal": {"type": "Client", "id": link.grant.client_id},
            "action": self._action,
            "resource": {"type": resource.type, "id": resource.id},
            "context": _encode(context).decode(),
        }
        if resource.type == "Workspace" and not self._hierarchy:
            entities = _grant_entities(link.grant)
        else:
            entities = _entities(link.grant, resource, self._hierarchy)
        if self._joined is not None:
            answer = _decode(is_authorized_batch([request], self._joined, entities, None, False)[0])
            if answer.decision == "Allow" and not answer.diagnostics.errors:
                return answer
        return _decode(is_authorized_batch([request], self._named, entities, None, False)[0])


def _figures(usage: str, names: set[str]) -> list[tuple[str, str, int]]:
    slots = {f"{usage}.{figure}": figure for figure in ATTRIBUTES["context"][usage]}
    return [(slot, figure, _USUAL.get(slot, 0)) for slot, figure in slots.items() if slot in names]


@lru_cache(maxsize=MAX_RULE_SETS)
def _policy_sets(residues: tuple[Residue, ...]) -> tuple[PolicySet, PolicySet | None]:
    """The rules by name and, if they can allow, joined. Most tools have the same rules, and share these."""
    named = {rule.id: _policy(rule.effect, msgspec.Raw(rule.condition)) for rule in residues}
    permits = {rule.id: named[rule.id] for rule in residues if rule.effect == "permit"}
    tests: list[Any] = [msgspec.Raw(rule.condition) for rule in residues if rule.effect == "forbid"]
    forbids = {
        f"forbids from {start}": _policy("forbid", joined("||", tests[start : start + _JOINED_RULES]))
        for start in range(0, len(tests), _JOINED_RULES)
    }
    return _parsed(named), _parsed(permits | forbids) if permits else None


def _policy(effect: str, condition: object) -> Json:
    conditions = [{"kind": "when", "body": condition}]
    return {"effect": effect, "principal": _ANY, "action": _ANY, "resource": _ANY, "conditions": conditions}


def _parsed(policies: Json) -> PolicySet:
    document = {"staticPolicies": policies, "templates": {}, "templateLinks": []}
    return PolicySet.from_json_str(_encode(document).decode())


def _hierarchy(names: Iterable[str], actions: Actions) -> bytes:
    """The groups of these actions, for a rule that tests one in a way that no situation settles."""
    parents = {name: [uid("Action", group) for group in actions[name].groups] for name in names}
    entities = (
        {"uid": uid("Action", name), "attrs": {}, "parents": above} for name, above in parents.items()
    )
    return b"".join(b"," + _encode(entity) for entity in entities)


@lru_cache(maxsize=MAX_GRANTS)
def _grant_entities(grant: GrantFacts) -> Entities:
    terms, client = grant_record(grant), client_entity(grant)
    client["attrs"] |= {name: terms.pop(name) for name in _OWN}
    client["attrs"]["expires_ms"] = from_text(grant.expires_at)
    terms |= terms.pop("limits")
    return _terms(_encode(terms)).with_added_json_str(_encode([client]).decode())


@lru_cache(maxsize=MAX_TERMS)
def _terms(attributes: bytes) -> Entities:
    """Most grants have the same terms as others, and share one parsed copy."""
    entity = {"uid": _TERMS, "attrs": msgspec.Raw(attributes), "parents": []}
    return Entities.from_json_str(_encode([entity]).decode())


@lru_cache(maxsize=MAX_RESOURCES)
def _entities(grant: GrantFacts, resource: Resource, hierarchy: bytes) -> Entities:
    added = b"[" + _encode(resource_entity(resource)) + hierarchy + b"]"
    return _grant_entities(grant).with_added_json_str(added.decode())
