"""One set of rules on a call of variables: what engine.py and counting.py do, as terms."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import product, takewhile
from typing import NamedTuple

from msgspec import json

from broker.arguments.cedar_types import Type
from broker.domain.grants import MAX_COUNT
from broker.policy import expressions
from broker.policy.engine import Policy
from broker.policy.expressions import Expr, Situation, may_fail, path_of, reads, simplify
from broker.policy.patterns import BUILT_IN_KINDS
from broker.policy.rules import SourceRule
from broker.policy.schema import RELEASE
from broker.policy.tallies import BYTES, Tally, covers, field_type
from broker.review.proof.calls import INPUT, SymbolicCall
from broker.review.proof.declarations import declarations
from broker.review.proof.items import Item, Items
from broker.review.proof.terms import (
    FALSE,
    LONG_MAX,
    TRUE,
    Term,
    all_of,
    any_of,
    choice,
    implies,
    negated,
    same,
    truth,
)
from broker.review.proof.translation import Outcome, SymbolicRequest, outcome
from broker.review.proof.values import (
    Members,
    Record,
    Scalar,
    Unknowns,
    Untranslatable,
    Value,
    contains,
    entity,
    packed,
)

MAX_COMBINATIONS = 64

Residue = tuple[SourceRule, Expr]
"""A rule, and what is left of its condition for one tool."""

_OF_THE_WHOLE_CALL = frozenset(
    {"input", "tool", "now", "present", "cost", "found", "unreadable", "labels", "approvals", "seen", "user"}
)
_APPROVALS: Expr = {".": {"left": {"Var": "context"}, "attr": "approvals"}}


class SymbolicVerdict(NamedTuple):
    allowed: Term
    held: Term
    """A call waits for approval, or a result is masked."""
    denied: Term
    held_for: dict[tuple[str, int], Term]
    """Each approver with their quorum, or each kind of text."""


def residues(rules: Sequence[SourceRule], situation: Situation) -> list[Residue]:
    covering = (
        rule for rule in rules if rule.covers(situation) and only_tool(rule) in (None, situation.tool)
    )
    left = ((rule, simplify(rule.condition, situation.oracle)) for rule in covering)
    return [(rule, condition) for rule, condition in left if condition != expressions.FALSE]


@lru_cache(maxsize=8192)
def only_tool(rule: SourceRule) -> str | None:
    """Rules on releases all have one head, and mostly start by naming their tool."""
    for part in takewhile(lambda each: not may_fail(each), expressions.terms("&&", rule.condition)):
        if "==" in part and path_of(part["=="]["left"]) == ("context", "tool"):
            return name if isinstance(name := part["=="]["right"].get("Value"), str) else None
    return None


def approval_test(rule: SourceRule) -> Expr:
    return {"contains": {"left": _APPROVALS, "right": {"Value": rule.id}}}


class Judge:
    def __init__(
        self, call: SymbolicCall, items: Items, policy: Policy, redefined: Collection[str] = ()
    ) -> None:
        """Of the `redefined` tallies nothing is assumed."""
        self.call, self._items, self._script, self._policy = call, items, call.script, policy
        self._redefined = redefined
        self._action = RELEASE if call.is_release else "call"
        self.situation = policy.situation(self._action, call.tool.id)
        self._labelling = residues(
            [r for r in policy.rules if r.label], policy.situation("call", call.tool.id)
        )

    def outcome(self, rule: SourceRule, condition: Expr, approvals: Value | None = None) -> Outcome:
        """Whether the rule applies, or fails, for any of the call's items."""
        each = [
            (real, self._on(rule, condition, chosen, approvals))
            for real, chosen in self._requests([condition])
        ]
        applies = any_of(*(all_of(real, found.applies) for real, found in each))
        return Outcome(
            self._script.shared(applies), any_of(*(all_of(real, found.fails) for real, found in each))
        )

    def allows(self, rules: Sequence[SourceRule]) -> Term:
        """Whether the call goes ahead at once."""
        left, denials = self._start(rules)
        raised = self._round(left, self.call.context("approvals"), denials)
        return self._script.shared(negated(any_of(*denials, *raised.values())))

    def _start(self, rules: Sequence[SourceRule]) -> tuple[list[Residue], list[Term]]:
        """The rules that decide, and what denies before they are asked."""
        denials = [*self.faults.values()]
        if not self.call.is_release:
            denials += (self.outcome(*residue).fails for residue in self._labelling)
        return residues([rule for rule in rules if not (rule.shadow or rule.label)], self.situation), denials

    def verdict(self, rules: Sequence[SourceRule]) -> SymbolicVerdict:
        left, denials = self._start(rules)
        # The engine asks again with the approvals that a call would wait for, until no more are wanted.
        tangled = [rule for rule, condition in left if _is_tangled(rule, condition)]
        rounds = (
            2 + sum(bool(rule.approver) for rule in tangled) if tangled and not self.call.is_release else 1
        )
        approvals = self.call.context("approvals")
        held_for: dict[tuple[str, int], Term] = {}
        for turn in range(rounds):
            raised = self._round(left, approvals, denials)
            if rounds > 1:
                raised = self._with_other_items(raised, left, approvals, turn)
            for rule, term in raised.items() if turn == 0 else ():
                keys = [(kind, 0) for kind in rule.masks] if self.call.is_release else []
                for key in keys or [(rule.approver or "", rule.quorum)]:
                    held_for[key] = any_of(held_for.get(key, FALSE), term)
            if isinstance(approvals, Unknowns) and rounds > 1:
                more = Members([(term, self._text(rule.id)) for rule, term in raised.items()])
                union = f"(set.union {approvals.term} {packed(more, Type('Set', element=approvals.element))})"
                approvals = Unknowns(self._script.shared(union, "(Set Int)"), approvals.element)
        denied, holds = self._script.shared(any_of(*denials)), self._script.shared(any_of(*held_for.values()))
        return SymbolicVerdict(
            negated(any_of(denied, holds)), all_of(holds, negated(denied)), denied, held_for
        )

    def _round(self, left: list[Residue], approvals: Value, denials: list[Term]) -> dict[SourceRule, Term]:
        """Adds what denies to `denials`, and returns the rules that only hold the call or its result."""
        raised = {}
        for rule, condition in left:
            applies, fails = self.outcome(rule, condition, approvals)
            denials.append(fails)
            self._script.assume(implies(fails, self.call.may_fail))
            if rule.effect == "permit":
                continue
            liftable = truth(self.call.is_release and rule.masks)
            if rule.approver and not self.call.is_release:
                liftable = negated(self._is_approved(rule, approvals))
            denials.append(all_of(applies, negated(liftable)))
            if liftable != FALSE:
                raised[rule] = all_of(applies, liftable)
        permits = [residue for residue in left if residue[0].effect == "permit"]
        for real, chosen in self._requests([condition for _, condition in permits]):
            permitted = any_of(*(self._on(*permit, chosen, approvals).applies for permit in permits))
            denials.append(all_of(real, negated(permitted)))
        return raised

    def _with_other_items(
        self, raised: dict[SourceRule, Term], left: list[Residue], approvals: Value, turn: int
    ) -> dict[SourceRule, Term]:
        """Another item, or a grant further up, may want an approval that then bears on this one."""
        for rule, condition in left:
            if rule in raised and _is_by_item(condition) and (turn == 0 or _is_tangled(rule, condition)):
                whose = f"{turn} {id(self)}" if turn else json.encode(condition).decode()
                other = self.call.flag("another item wants", rule.id, whose)
                self.call.statable.append(negated(other))
                raised[rule] = any_of(
                    raised[rule], all_of(other, negated(self._is_approved(rule, approvals)))
                )
        return raised

    def _is_approved(self, rule: SourceRule, approvals: Value) -> Term:
        assert isinstance(approvals, Members | Unknowns)
        return contains(approvals, self._text(rule.id))

    def _text(self, text: str) -> Scalar:
        return Scalar("String", self._script.text(text))

    def _requests(self, conditions: list[Expr]) -> Iterator[tuple[Term, dict[str, Item | None]]]:
        names = {path[1] for each in conditions for path in reads(each) if path[0] == "context" and path[1:]}
        kinds = [
            kind for kind in self._items.by_kind if any(name.partition("_")[0] == kind for name in names)
        ]
        if {"path", "command"} <= set(kinds) and len(self._items.by_kind["command"]) > 1:
            raise Untranslatable("the tool has several shell lines, and each meets only its own files")
        for count, combination in enumerate(product(*map(self._items.choices, kinds))):
            if count == MAX_COMBINATIONS:
                raise Untranslatable(f"the tool's arguments make over {MAX_COMBINATIONS} combinations")
            chosen = {kind: item for kind, (_, item) in zip(kinds, combination, strict=True)}
            yield all_of(*(real for real, _ in combination)), chosen

    def _on(
        self, rule: SourceRule, condition: Expr, chosen: Mapping[str, Item | None], approvals: Value | None
    ) -> Outcome:
        if condition == expressions.TRUE:
            return Outcome(TRUE, FALSE)
        call, text, actions = self.call, self._script.text, self._policy.actions
        declared = declarations()["Context"]
        shared = call.fact(("context",), declared)
        assert isinstance(shared, Record)
        own: dict[str, Callable[[], Value]] = {
            "labels": lambda: Members([(term, self._text(name)) for name, term in self.labels.items()]),
            "approvals": lambda: approvals or call.context("approvals"),
            "found": self._found,
            "unreadable": self._unreadable,
            "tally": lambda: Record("Record", self._policy.tallies, lambda name: (TRUE, self._tally(name))),
        }
        if not call.is_release:
            own["input"] = lambda: call.fact(INPUT, actions[call.tool.id].input)

        def field(name: str) -> tuple[Term, Value]:
            if (kind := name.partition("_")[0]) in chosen:
                return self._items.read(chosen[kind], name)
            return (TRUE, own[name]()) if name in own else shared.field(name)

        def action(name: str) -> Record:
            return entity(text("Action"), text(name))

        variables: dict[str, Value] = {"context": Record("Record", {*declared.fields, *own}, field)}
        variables |= {"principal": call.principal, "resource": call.resource}
        client = call.fact(("principal",), declarations()["Client"])
        assert isinstance(client, Record)
        parents = []
        if any("in" in node or "in" in node.get("is", ()) for node in expressions.walk(condition)):
            has_task, task = call.resource_attributes.field("task")
            parents = [(has_task, call.resource, entity(text("Task"), packed(task, Type("String"))))]
        if ("action",) in reads(condition) or expressions.named_actions(condition):
            variables["action"] = action(self.situation.action)
            for name in sorted({self.situation.action, *rule.actions} & actions.keys()):
                parents += [(TRUE, action(name), action(group)) for group in actions[name].groups]
        attributes = [(call.principal, client), (call.resource, call.resource_attributes)]
        try:
            return outcome(self._script, SymbolicRequest(variables, attributes, parents), condition)
        except Untranslatable as error:
            raise Untranslatable(f"in the rule `{rule.id}`, {error}") from None

    def _found(self) -> Members:
        kinds, is_read = (
            (*BUILT_IN_KINDS, *self._policy.patterns),
            negated(self.call.flag("unreadable", "text")),
        )
        return Members([(all_of(is_read, self.call.flag("found", kind)), self._text(kind)) for kind in kinds])

    def _unreadable(self) -> Members:
        kinds = {kind: term for kind, term in self._items.unreadable.items() if term != FALSE}
        if self._policy.refuses_unscannable(self._action, self.call.tool.id):
            kinds["text"] = self.call.flag("unreadable", "text")
        return Members([(term, self._text(kind)) for kind, term in kinds.items()])

    @cached_property
    def added_labels(self) -> dict[str, Term]:
        """Those that rules add for the items in view."""
        found: dict[str, Term] = {}
        for rule, condition in self._labelling:
            if not self.call.is_release:
                applies = self.outcome(rule, condition).applies
            else:
                applies = truth(condition == expressions.TRUE)
            found[rule.label or ""] = any_of(found.get(rule.label or "", FALSE), applies)
        return found

    @cached_property
    def labels(self) -> dict[str, Term]:
        found = dict(self.added_labels)
        for rule, condition in self._labelling:
            if rule.label and (self.call.is_release or _is_by_item(condition)):
                found[rule.label] = any_of(found[rule.label], self.call.flag("labels", rule.label))
        return found | dict.fromkeys(self.call.tool.labels, TRUE)

    def _is_among(self, selectors: tuple[str, ...]) -> Term:
        tool = self.call.tool.id
        if covers(selectors, tool, self._policy.actions[tool].groups):
            return TRUE
        named = [name.removeprefix("label:") for name in selectors if name.startswith("label:")]
        return any_of(*(self.labels.get(label, FALSE) for label in named))

    def _counts(self, tally: Tally) -> Term:
        return FALSE if self.call.is_release and tally.sum != BYTES else self._is_among(tally.tools)

    def _resets(self, tally: Tally) -> Term:
        return FALSE if self.call.is_release else self._is_among(tally.reset_by)

    @cached_property
    def faults(self) -> dict[str, Term]:
        """For each tally, when the call lacks its key or its summand."""
        found = {}
        for name, tally in () if self.call.is_release else self._policy.tallies.items():
            is_read = truth(name in self._policy.needs("call", self.call.tool.id).tallies)
            counts = self._counts(tally)
            if (takes_part := any_of(counts, self._resets(tally), is_read)) != FALSE:
                fields = tally.key_fields(self.call.tool.id)
                lacks_key = negated(all_of(*(self._argument(field)[0] for field in fields)))
                lacks_summand = negated(self._summand(tally)[0]) if counts != FALSE else FALSE
                found[name] = any_of(all_of(takes_part, lacks_key), all_of(counts, lacks_summand))
        return found

    def _argument(self, field: str | None) -> tuple[Term, Scalar | None]:
        """Whether the call gives a string, a number or a boolean there."""
        if field is None:
            return FALSE, None
        found = self.call.argument(tuple(field.split(".")[1:]))
        if found and field_type(self._policy.actions, self.call.tool.id, field):
            return (found[0], found[1]) if isinstance(found[1], Scalar) else (FALSE, None)
        given = self.call.flag("gives what rules cannot see", field)
        self.call.statable.append(negated(given))
        return given, None

    def _summand(self, tally: Tally) -> tuple[Term, Scalar]:
        """Whether the call has one, and no more than it adds."""
        if tally.sum is None:
            return TRUE, Scalar("Long", "1")
        if tally.sum.startswith("cost."):
            return TRUE, Scalar("Long", packed(self.call.context(*tally.sum.split(".")), Type("Long")))
        given, value = self._argument(tally.sum)
        if value and value.kind in ("Long", "decimal"):
            return all_of(given, f"(>= {value.term} 0)"), value
        if value is None:  # A key need not be a number, so this is a question of its own.
            given = all_of(given, self.call.flag("gives a number", tally.sum))
        return FALSE if value else given, Scalar("unknown", "0")

    def _tally(self, name: str) -> Value:
        call, path, tally = self.call, ("context", "tally", name), self._policy.tallies[name]
        declared = Type(tally.kind(self._policy.actions))
        if path in call.facts:
            if call.facts[path][1] != declared:
                raise Untranslatable(f"the tally `{name}` has another type than it had")
            return call.facts[path][0]
        own, is_exact = "0", True
        if (counts := self._counts(tally)) != FALSE and tally.counts != "succeeded":
            has, summand = self._summand(tally)
            own, is_exact = summand.term, summand.kind != "unknown"
            if declared.kind == "decimal" and summand.kind == "Long":
                own = choice(f"(< (* 10000 {own}) {LONG_MAX})", f"(* 10000 {own})", str(LONG_MAX))
            own = self._script.shared(choice(all_of(counts, has), own, "0"), "Int")
        value = call.fact(path, declared, own)
        term, scale = packed(value, declared), 10_000 if declared.kind == "decimal" else 1
        self._script.assume(f"(>= {term} 0)")
        call.statable.append(any_of(same(term, own), f"(<= {term} {MAX_COUNT // 10 * scale})"))
        if name not in self._redefined:
            self._script.assume(f"(>= {term} {own})")
            self._script.assume(implies(all_of(self._resets(tally), truth(is_exact)), same(term, own)))
            if not (tally.sum or "").startswith("input."):
                self._script.assume(f"(<= {term} {2 * MAX_COUNT})")
        return value


def _is_tangled(rule: SourceRule, condition: Expr) -> bool:
    """Whether an approval can do anything to the rule but lift it."""
    tests = sum(path[:2] == ("context", "approvals") for path in reads(condition))
    if not (rule.approver and tests == 1):
        return bool(rule.approver or tests)
    test = approval_test(rule)
    lifted = simplify(condition, lambda expr: expr == test or None) == expressions.FALSE
    return not (lifted or {"!": {"arg": test}} in expressions.terms("&&", condition))


def _is_by_item(condition: Expr) -> bool:
    return any(
        path[0] != "context" or not _OF_THE_WHOLE_CALL.issuperset(path[1:2]) for path in reads(condition)
    )
