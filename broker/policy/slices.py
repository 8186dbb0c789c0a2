"""The fast way to ask Cedar: only the rules that can apply, given only the facts that they read.

Most of a decision's time goes into Cedar reading the request, and the rest grows with the number of
rules. So for each kind of request (action, tool, type of resource, with or without a path) we keep a
slice, made in two steps:

1. Tests that the kind of request settles, such as `action in Action::"writes"`, are replaced by their
   value. A rule that is then false, and cannot fail, is left out.
2. What remains is rewritten to read each fact from where it is cheapest:

   - `context.grant` from the principal, which is parsed once for each grant;
   - `context.now` from a string, which the rule hands to `datetime`, or in milliseconds where it is only
     compared with the grant's expiry;
   - `context.used.tool_calls` and its like from flat numbers;
   - `context.command` from an entity, which is parsed once for all the files that the command names.

No verdict is kept: Cedar evaluates every request. tests/policy/test_slices.py holds the answers equal
to those of plain.py.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from operator import getitem

import msgspec

# The public wrapper adds a copy of each request and a slower JSON reader to the same call.
from cedarpy._internal import Entities, PolicySet, is_authorized_batch

from broker.domain.facts import Command, GrantFacts, Resource
from broker.domain.times import from_text
from broker.policy.expressions import (
    FALSE,
    TRUE,
    Expr,
    Situation,
    named_actions,
    path_of,
    reads,
    rebuilt,
    simplify,
    split,
    walk,
)
from broker.policy.request import (
    ATTRIBUTES,
    CONTEXT,
    Answer,
    CedarRequest,
    Diagnostics,
    Json,
    client_entity,
    grant_record,
    resource_entity,
    uid,
)
from broker.policy.rules import SourceRule
from broker.policy.schema import RELEASE, Actions, TallyTypes

MAX_GRANTS = 1_024
MAX_RESOURCES = 1_024
"""Cedar takes 5 KB for each of either, and a tenth of a millisecond to parse one anew."""
MAX_SLICES = 8_192
MAX_RULE_SETS = 512

_FLATTENED = (("context", "grant"), ("context", "used"), ("context", "cost"))
_IN_MILLISECONDS = {
    ("context", "now"): {".": {"left": {"Var": "context"}, "attr": "now_ms"}},
    ("context", "grant", "expires_at"): {".": {"left": {"Var": "principal"}, "attr": "grant.expires_ms"}},
}
_COMMAND = ("context", "command")
_COMMAND_ENTITY = {"__entity": uid("Command", "")}
_ANY = {"op": "All"}
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Answer).decode
_NO_RULES = Answer("Deny", Diagnostics([], []))


class Slices:
    def __init__(self, rules: Sequence[SourceRule], actions: Actions, _: TallyTypes) -> None:
        self._rules, self._actions = rules, actions
        self._slice = lru_cache(MAX_SLICES)(self._make_slice)
        self._specializer = lru_cache(None)(Specializer)

    def ask(self, request: CedarRequest) -> Answer:
        facts = request.facts
        found = self._slice(facts.action, facts.tool, request.resource.type, request.path is not None)
        return found.ask(request) if found else _NO_RULES

    def _make_slice(self, action: str, tool: str, resource_type: str, has_path: bool) -> "Slice | None":
        situation = situation_of(self._actions, action, tool, resource_type, has_path)
        residues = [
            residue
            for rule in self._rules
            if rule.covers(situation) and (residue := self._specializer(rule).residue(situation))
        ]
        return Slice(situation, residues, self._actions) if residues else None


def situation_of(
    actions: Actions, action: str, tool: str, resource_type: str | None = None, has_path: bool | None = None
) -> Situation:
    if action == RELEASE:
        return Situation(RELEASE, (), tool, resource_type, has_path)
    return Situation(tool, actions[tool].groups, tool, resource_type, has_path)


class Residue(msgspec.Struct, frozen=True):
    """What is left of a rule in one kind of request."""

    id: str
    effect: str
    condition: bytes
    reads: frozenset[tuple[str, ...]]
    actions: frozenset[str]
    """The actions that it still names."""
    whole_command: bool
    """Whether it uses `context.command` as a value, for which an entity cannot stand."""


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
            _uses_whole_command(condition),
        )


def _uses_whole_command(condition: Expr) -> bool:
    bodies = [body for operator, body in map(split, walk(condition)) if operator in (".", "has")]
    members = sum(path_of(body["left"]) == _COMMAND for body in bodies)
    return sum(path_of(node) == _COMMAND for node in walk(condition)) > members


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
    holder = "principal" if path[1] == "grant" else "context"
    return {".": {"left": {"Var": holder}, "attr": ".".join(path[1:])}}


class Slice:
    """The rules for one kind of request, parsed, and the list of the facts that they read."""

    def __init__(self, situation: Situation, residues: Sequence[Residue], actions: Actions) -> None:
        self._rules = _policy_set(tuple(residues))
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
        self._others = [(name, get) for name, get in CONTEXT.items() if name in names - {"now"}]
        self._command_as_entity = "command" in names and not any(rule.whole_command for rule in residues)
        self._arguments = (
            None if ("input",) in context else {path[1] for path in context if path[0] == "input"}
        )

    def ask(self, request: CedarRequest) -> Answer:
        facts, link, resource = request.facts, request.link, request.resource
        context: Json = {"now": facts.now} if self._now else {}
        if self._now_ms:
            context["now_ms"] = from_text(facts.now)
        for slot, figure in self._used:
            context[slot] = getattr(link.used, figure)
        for slot, figure in self._cost:
            context[slot] = getattr(facts.cost, figure)
        for name, get in self._others:
            if (value := get(request)) is not None:
                context[name] = value
        if self._arguments and (given := context.get("input")):
            context["input"] = {name: given[name] for name in self._arguments if name in given}
        entities = _entities(link.grant, resource, self._hierarchy)
        if self._command_as_entity and request.command:
            context["command"], entities = _COMMAND_ENTITY, _with_command(entities, request.command)
        asked = {
            "principal": {"type": "Client", "id": link.grant.client_id},
            "action": self._action,
            "resource": {"type": resource.type, "id": resource.id},
            "context": _encode(context).decode(),
        }
        return _decode(is_authorized_batch([asked], self._rules, entities, None, False)[0])


def _figures(usage: str, names: set[str]) -> list[tuple[str, str]]:
    slots = {f"{usage}.{figure}": figure for figure in ATTRIBUTES["context"][usage]}
    return [(slot, figure) for slot, figure in slots.items() if slot in names]


@lru_cache(maxsize=MAX_RULE_SETS)
def _policy_set(residues: tuple[Residue, ...]) -> PolicySet:
    """Most tools have the same rules, and share one parsed copy."""
    policies = {
        rule.id: {
            "effect": rule.effect,
            **dict.fromkeys(("principal", "action", "resource"), _ANY),
            "conditions": [{"kind": "when", "body": msgspec.Raw(rule.condition)}],
        }
        for rule in residues
    }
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
    terms |= {f"limits.{name}": limit for name, limit in terms.pop("limits").items()}
    terms["expires_ms"] = from_text(grant.expires_at)
    client["attrs"] |= {f"grant.{name}": value for name, value in terms.items()}
    return Entities.from_json_str(_encode([client]).decode())


@lru_cache(maxsize=MAX_RESOURCES)
def _entities(grant: GrantFacts, resource: Resource, hierarchy: bytes) -> Entities:
    added = b"[" + _encode(resource_entity(resource)) + hierarchy + b"]"
    return _grant_entities(grant).with_added_json_str(added.decode())


@lru_cache(maxsize=4)
def _with_command(entities: Entities, command: Command) -> Entities:
    entity = {"uid": _COMMAND_ENTITY["__entity"], "attrs": command, "parents": []}
    return entities.with_added_json_str(_encode([entity]).decode())
