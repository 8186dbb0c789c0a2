"""Any call of one tool, or any release of its result, as variables.

What the gate ensures is assumed, and nothing else. What merely keeps a call within what a policy test can
state is listed apart, in `statable`: it helps to find an example, and never to prove that there is none.
"""

from functools import cached_property
from typing import Any

from broker.arguments.cedar_types import Type, input_type
from broker.domain.grants import MAX_COUNT, grant_scope
from broker.domain.records import RECORD_KINDS
from broker.domain.times import from_datetime, from_text
from broker.domain.tools import BUILTIN_DOMAINS, ToolSpec
from broker.policy.schema import RELEASE, RESOURCE_TYPES
from broker.review.imagined import DEFAULT_NOW, CallTable, RecordTable, UserTable, least_cost
from broker.review.proof.arguments import ArgumentBounds, value_of
from broker.review.proof.declarations import declarations
from broker.review.proof.patterns import glob
from broker.review.proof.problem import Problem
from broker.review.proof.terms import (
    FALSE,
    LONG_MAX,
    LONG_MIN,
    TRUE,
    Script,
    Term,
    all_of,
    any_of,
    between,
    choice,
    implies,
    negated,
    same,
    truth,
)
from broker.review.proof.translation import DAY_MS, address_of
from broker.review.proof.values import (
    Members,
    Record,
    Scalar,
    Unknowns,
    Value,
    blank,
    contains,
    entity,
    equal,
    packed,
    sort_of,
)

Path = tuple[str, ...]
INPUT: Path = ("context", "input")
GRANT: Path = ("context", "grant")
TEXT, FLAG = Type("String"), Type("Bool")

_COST: Path = ("context", "cost")
_COUNTED = (("context", "used"), _COST, (*GRANT, "limits"))
_HOUR_MS = 3_600_000
_STEPS = {"Long": (1,), "decimal": (10_000, 1_000, 100, 10), "datetime": (_HOUR_MS, 60_000, 1_000)}
_USUAL: dict[str, Any] = {"context": CallTable(tool="", user=UserTable()).model_dump()}
_USUAL["context"]["grant"]["id"] = "grant"
_USUAL["principal"] = _USUAL["context"]["client"]
_USUAL["resource"] = RecordTable().model_dump() | {"user": _USUAL["context"]["user"]}


class SymbolicCall:
    def __init__(self, tool: ToolSpec, action: str) -> None:
        self.tool, self.is_release = tool, action == RELEASE
        self.script = Script(tool.id)
        self.facts: dict[Path, tuple[Value, Type]] = {}
        self.flags: dict[Path, Term] = {}
        """Booleans that rules do not read by name. Under a fact's path: whether it is present."""
        self.statable: list[Term] = []
        self.arguments = input_type(tool.input_schema)
        """The redacted ones too."""
        self.may_fail = self.flag("a rule may fail")
        """First of the variables, so that an example shows an error only if it must."""

    def flag(self, *path: str, usual: bool = False) -> Term:
        if path not in self.flags:
            self.flags[path] = self.script.declare("Bool", truth(usual))
        return self.flags[path]

    def problem(self) -> Problem:
        """An example should differ from the usual in its arguments, before it does in its grant."""
        own = [value for path, (value, _) in self.facts.items() if path[:2] == INPUT or path[0] == "item"]
        terms = [value.term for value in own if isinstance(value, Scalar | Unknowns)]
        return self.script.problem(
            [*terms, *(term for path, term in self.flags.items() if path[:2] == INPUT)]
        )

    def context(self, *steps: str) -> Value:
        declared = declarations()["Context"]
        for step in steps:
            declared = declared.fields[step]
        return self.fact(("context", *steps), declared)

    def term(self, path: Path, declared: Type = TEXT) -> Term:
        return packed(self.fact(path, declared), declared)

    def fact(self, path: Path, declared: Type, usual: Term | None = None) -> Value:
        if declared.kind == "Record":
            return Record("Record", declared.fields, lambda name: self._field(path, declared, name))
        if path not in self.facts:
            if known := self._known(path):
                return known
            self.facts[path] = self._variable(path, declared, usual), declared
            self._assume(path, *self.facts[path])
        return self.facts[path][0]

    def _field(self, path: Path, declared: Type, name: str) -> tuple[Term, Value]:
        has = TRUE
        if name not in declared.required:
            is_new = (*path, name) not in self.flags
            has = self.flag(*path, name, usual=name in declared.defaults)
            if is_new and name in declared.defaults:
                self.statable.append(has)  # Only a null takes it away, and TOML has none.
        return has, self.fact((*path, name), declared.fields[name])

    def argument(self, steps: Path) -> tuple[Term, Value] | None:
        """Whether the call gives the argument, and its value. None if it has no type."""
        present, value = TRUE, self.fact(INPUT, self.arguments)
        for step in steps:
            if not isinstance(value, Record) or step not in value.names:
                return None
            has, value = value.field(step)
            present = all_of(present, has)
        return present, value

    def _known(self, path: Path) -> Value | None:
        if path == ("context", "tool"):
            return Scalar("String", self.script.text(self.tool.id))
        if path == ("context", "approvals") and self.is_release:
            return Members([])
        if path[:2] != _COST:
            return None
        if path[2] == "tool_calls":
            return Scalar("Long", "0" if self.is_release else "1")
        if path[2] == "transmission_bytes":
            # Of any tool: a person's reason for a denial is released too.
            return None if self.is_release else Scalar("Long", "0")
        return Scalar("Long", "0") if self.is_release or self.tool.id != "simulation.start" else None

    def _variable(self, path: Path, declared: Type, usual: Term | None) -> Value:
        script, kind = self.script, str(declared.kind)
        if kind == "ipaddr":
            is_v6, written = script.declare("Bool", FALSE), script.declare("Int", "0", steps=(1,))
            script.assume(f"(<= 0 {written} {choice(is_v6, str(2**128 - 1), str(2**32 - 1))})")
            return address_of(is_v6, written, written, written)
        usual = usual or self._usual(path, declared) or (None if kind == "String" else blank(declared))
        name = script.declare(sort_of(declared), usual, kind == "String", _STEPS.get(kind, ()))
        return Unknowns(name, declared.element) if declared.element else Scalar(kind, name)

    def _usual(self, path: Path, declared: Type) -> Term | None:
        """What a policy test takes where it is not told."""
        if path == ("context", "now"):
            return str(from_datetime(DEFAULT_NOW))
        if path == (*GRANT, "expires_at"):
            return f"(+ {packed(self.context('now'), declared)} {_HOUR_MS})"
        if path == (*GRANT, "capabilities"):
            return packed(Members([(TRUE, self.context("tool"))]), declared)
        if path == (*GRANT, "tasks"):
            return packed(Members([self.resource_attributes.field("task")]), declared)
        if path == (*GRANT, "resources"):
            return packed(Members([(TRUE, self.own_scope)]), declared)
        if path == ("resource", "scopes"):
            return packed(self._scopes(TRUE), declared)
        if path[:2] == _COST:
            return str(getattr(least_cost(self.tool, None if self.is_release else {}), path[2]))
        given: Any = _USUAL
        if path[:2] == INPUT:
            holder = self.arguments
            for step in path[2:-1]:
                holder = holder.fields[step]
            given, path = holder.defaults, path[-1:]
        for step in path:
            given = given.get(step) if isinstance(given, dict) else None
        usual = value_of(self.script, given, declared)
        return packed(usual, declared) if usual else None

    def _assume(self, path: Path, value: Value, declared: Type) -> None:
        assume = self.script.assume
        if isinstance(value, Scalar) and value.kind == "datetime":
            assume(between(0, value.term, from_text("9999-12-31T23:59:59.999Z")))
            self.statable.append(between(0, value.term, from_text("9998-12-31T00:00:00Z") - DAY_MS))
        elif isinstance(value, Scalar) and value.kind not in ("String", "Bool"):
            is_count = path[:-1] in _COUNTED
            assume(between(0, value.term, MAX_COUNT) if is_count else between(LONG_MIN, value.term, LONG_MAX))
        if path[:2] == INPUT and (argument := self.argument(path[2:])):
            assume(
                implies(
                    argument[0], ArgumentBounds(self.script, self.tool, self.arguments, path[2:], value).term
                )
            )
        elif path == (*_COST, "simulation_runs") and (runs := self.argument(("runs",))):
            self.statable.append(implies(runs[0], equal(runs[1], value)))
        elif path == (*GRANT, "resources") and isinstance(value, Unknowns):
            assume(contains(value, self.own_scope))
        elif path == ("resource", "scopes"):
            self.statable.append(equal(value, self._scopes(self.flag("own record", usual=True))))
        elif path == ("resource", "kind"):
            assume(any_of(*(same(self.term(path), self.script.text(kind)) for kind in RECORD_KINDS)))
            self.statable.append(self.flag(*path, usual=True))

    @cached_property
    def own_scope(self) -> Scalar:
        usual = self.script.text(grant_scope("grant"))
        scope = self.script.declare("Int", usual, is_text=True)
        self.script.assume(self.script.matches(scope, glob(grant_scope("*"))))
        self.statable.append(
            same(same(scope, usual), same(self.term((*GRANT, "id")), self.script.text("grant")))
        )
        return Scalar("String", scope)

    def _scopes(self, is_own: Term) -> Members:
        return Members([(TRUE, self.resource.field("id")[1]), (is_own, self.own_scope)])

    def is_on(self, resource_type: str) -> Term:
        return same(self.resource.term("type"), self.script.text(resource_type))

    @cached_property
    def principal(self) -> Record:
        def field(name: str) -> tuple[Term, Value]:
            is_id = name == "id"
            return TRUE, self.fact(("principal", name), TEXT) if is_id else Scalar("String", client)

        client = self.script.text("Client")
        return Record("entity", ("type", "id"), field)

    @cached_property
    def resource(self) -> Record:
        """Only the broker's own tools name a task, a record or a session."""
        script, text = self.script, self.script.text
        if self.tool.domain not in BUILTIN_DOMAINS:
            return entity(text("Workspace"), text("workspace"))
        kind = packed(self.fact(("resource", "type"), TEXT, text("Workspace")), TEXT)
        script.assume(any_of(*(same(kind, text(name)) for name in RESOURCE_TYPES)))
        task = packed(self.fact(("resource", "task"), TEXT), TEXT)
        name = choice(same(kind, text("Task")), task, self.term(("resource", "id")))
        name = script.shared(choice(same(kind, text("Workspace")), text("workspace"), name), "Int")
        self.statable.append(implies(same(kind, text("Session")), same(name, text("session"))))
        if not self.is_release and (given := self.argument(("task",))):
            on_it = all_of(same(kind, text("Task")), equal(given[1], Scalar("String", task)))
            self.statable.append(implies(given[0], on_it))
        self.statable.append(negated(same(task, text(""))))
        return entity(kind, name)

    @cached_property
    def resource_attributes(self) -> Record:
        types = {name: declarations()[name] for name in RESOURCE_TYPES}
        fields = {name: field for declared in types.values() for name, field in declared.fields.items()}

        def field(name: str) -> tuple[Term, Value]:
            holders = {kind: self.is_on(kind) for kind, declared in types.items() if name in declared.fields}
            if any_of(*holders.values()) == FALSE:
                return FALSE, Members([]) if fields[name].element else Scalar("String", "0")
            value = self.fact(("resource", name), fields[name])
            cases = (
                all_of(is_on, TRUE if name in types[kind].required else self.flag("resource", name))
                for kind, is_on in holders.items()
            )
            return any_of(*cases), value

        return Record("Record", fields, field)
