"""The rules for administration: a Cedar set of their own, with its own schema. It decides no agent's call."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import cedarpy
from msgspec import Struct, json, to_builtins

from broker.domain.errors import SetupError, quoted
from broker.domain.facts import Rule
from broker.policy.rules import SHIPPED, Finding, InvalidPolicy, SourceRule, files_in, parse_files, read_text
from broker.shipped import POLICIES, SCHEMAS

SHIPPED_ROLES = POLICIES / "roles"
SCHEMA = SCHEMAS / "roles.cedarschema"
OWNER_ONLY = Rule("owner-only", "only the owner can do this")
NO_ROLE = Rule(
    "no-role", "you have no role that reaches this", "the owner gives roles, with `broker people roles`"
)
_ANNOTATIONS = ("id", "message", "hint")


class Target(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An entity of the schema. A class has its type's name, and its fields are the attributes."""

    id: str = ""

    def __str__(self) -> str:
        return f"{type(self).__name__}:{self.id}".removesuffix(":")


class Workspace(Target, frozen=True):
    pass


class Upstream(Target, frozen=True):
    pass


class Tally(Target, frozen=True):
    pass


class Client(Target, frozen=True):
    name: str = ""


class Grant(Target, frozen=True):
    tools: tuple[str, ...] = ()
    workspace_tools: tuple[str, ...] = ()
    on_behalf_of: str | None = None
    duration_seconds: int = 3600
    tool_calls: int = 100


class Account(Target, frozen=True):
    name: str = ""
    roles: tuple[str, ...] = ()
    added_groups: tuple[str, ...] = ()
    signs_in: bool = False


class Proposal(Target, frozen=True):
    by: str = ""
    overrides: tuple[str, ...] = ()


class Asker(NamedTuple):
    name: str
    groups: tuple[str, ...]
    roles: tuple[str, ...]


class Context(Struct, frozen=True):
    names_host_file: bool = False
    second_reviewer: bool = False


@cache
def _schema() -> cedarpy.Schema:
    return cedarpy.Schema.from_str(SCHEMA.read_text("utf-8"))


@cache
def role_actions() -> frozenset[str]:
    """Those that the schema declares, groups aside."""
    text = re.sub("//.*", "", SCHEMA.read_text("utf-8"))
    declared = re.findall(r'action ((?:"\w+",?\s*)+)[^;]*appliesTo', text)
    return frozenset(re.findall(r"\w+", " ".join(declared)))


def read_folder(folder: Path, prefix: str) -> dict[str, str]:
    try:
        return {prefix + path.name: read_text(path, prefix + path.name) for path in files_in(folder)}
    except OSError as error:
        raise SetupError("invalid_policy", f"cannot read {error.filename}: {error.strerror}") from None


class RoleRules:
    def __init__(self, own: dict[str, str]) -> None:
        """The owner's `own` files add to the shipped ones, and replace none. Raises InvalidPolicy."""
        self.rules, errors = parse_files(read_folder(SHIPPED_ROLES, f"{SHIPPED}roles/") | own)
        if fault := next(chain(errors, _faults(self.rules)), None):
            raise InvalidPolicy([fault])
        self._set = cedarpy.PolicySet.from_str("\n".join(rule.source for rule in self.rules))

    def against(self, asker: Asker, action: str, target: Target, context: Context) -> tuple[Rule, ...]:
        """The rules that stand in the way, so none if it is allowed. An error denies."""
        if action not in role_actions():
            return (OWNER_ONLY,)
        person, resource = _uid("Person", asker.name), _uid(type(target).__name__, target.id)
        parents = [*(_uid("Role", r) for r in asker.roles), *(_uid("Group", g) for g in asker.groups)]
        fields = ((name, getattr(target, name)) for name in target.__struct_fields__ if name != "id")
        entities = [
            {"uid": person, "attrs": {"name": asker.name}, "parents": parents},
            {"uid": resource, "attrs": {name: v for name, v in fields if v is not None}, "parents": []},
        ]
        asked = {"principal": person, "action": _uid("Action", action), "resource": resource}
        result = cedarpy.is_authorized(
            asked | {"context": to_builtins(context)}, self._set, json.encode(entities).decode(), _schema()
        )
        if errors := result.diagnostics.errors:
            return (Rule("policy-error", f"a rule could not be evaluated: {errors[0]}", "tell the owner"),)
        if result.allowed:
            return ()
        # Cedar names the rules of a text by their position.
        applied = [self.rules[n] for n in sorted(int(r[len("policy") :]) for r in result.diagnostics.reasons)]
        return tuple(Rule(r.id, r.message or f"{quoted(r.id)} forbids this", r.hint) for r in applied) or (
            NO_ROLE,
        )


def _uid(kind: str, name: str) -> dict[str, Any]:
    return {"type": kind, "id": name}


def _faults(rules: list[SourceRule]) -> Iterator[Finding]:
    taken = {OWNER_ONLY.id, NO_ROLE.id, ""}
    for rule in rules:
        if rule.id in taken:
            yield rule.finding("error", "it needs an id of its own", 'put `@id("NAME")` before it')
        taken.add(rule.id)
        for name in sorted(rule.annotations.keys() - _ANNOTATIONS):
            hint = "rules for administration take only `@id`, `@message` and `@hint`"
            yield rule.finding("error", f"{quoted('@' + name)} has no meaning here", hint, name)
    result = cedarpy.validate_policies("\n".join(rule.source for rule in rules), _schema())
    for error in sorted(result.errors, key=str):
        text = " ".join(re.sub(r"for policy `\w+`, ", "", error.error).split())[:300]
        hint = "`broker roles schema` prints what a rule can name; any other action is the owner's alone"
        yield rules[int(error.policy_id.removeprefix("policy") or 0)].finding("error", text, hint)
