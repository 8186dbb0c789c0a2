"""Evaluates a Cedar expression on a request of variables: to its value, and to when it ends in an error."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from ipaddress import ip_interface
from typing import Any, NamedTuple

from broker.domain.times import from_text
from broker.policy.expressions import Expr, entity_of, operands, split, terms
from broker.review.proof.patterns import Glob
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
    negated,
    number,
    same,
    truth,
)
from broker.review.proof.values import (
    Members,
    Record,
    Scalar,
    Set,
    Untranslatable,
    Value,
    contains,
    either,
    entity,
    equal,
    is_empty,
    overlap,
    record_of,
    subset,
)

DAY_MS = 86_400_000
ORDERS = {"<": "<", "<=": "<=", ">": ">", ">=": ">="}
ORDERS |= {"lessThan": "<", "lessThanOrEqual": "<=", "greaterThan": ">", "greaterThanOrEqual": ">="}

_UNIT_MS = {"d": DAY_MS, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_IN_UNITS = {"toDays": "d", "toHours": "h", "toMinutes": "m", "toSeconds": "s", "toMilliseconds": "ms"}
_ARITHMETIC = {
    "+": ("(+ {} {})", "Long", "Long", "Long"),
    "-": ("(- {} {})", "Long", "Long", "Long"),
    "*": ("(* {} {})", "Long", "Long", "Long"),
    "neg": ("(- {})", "Long", "Long"),
    "offset": ("(+ {} {})", "datetime", "datetime", "duration"),
    "durationSince": ("(- {} {})", "duration", "datetime", "datetime"),
    "toDate": (f"(* {DAY_MS} (div {{}} {DAY_MS}))", "datetime", "datetime"),
    "toTime": (f"(mod {{}} {DAY_MS})", "duration", "datetime"),
}
"""The term, the type of the result, and those of the operands. A result beyond 64 bits is an error."""
_RANGES = {
    "isIpv4": ("0.0.0.0/0",),
    "isIpv6": ("::/0",),
    "isLoopback": ("127.0.0.0/8", "::1"),
    "isMulticast": ("224.0.0.0/4", "ff00::/8"),
}


class SymbolicRequest(NamedTuple):
    variables: Mapping[str, Value]
    attributes: Sequence[tuple[Record, Record]]
    """Each entity that exists, with its attributes."""
    parents: Sequence[tuple[Term, Record, Record]]
    """When it holds, an entity, and one that it is in."""


class Outcome(NamedTuple):
    applies: Term
    fails: Term


class _Error(Exception):
    """The expression fails whenever it is reached. Validation lets that pass where it never is."""


def outcome(script: Script, request: SymbolicRequest, condition: Expr) -> Outcome:
    """Raises Untranslatable."""
    evaluation = _Evaluation(script, request)
    holds = evaluation.test(condition, TRUE)
    fails = script.shared(any_of(*evaluation.failures))
    return Outcome(script.shared(all_of(holds, negated(fails))), fails)


def constant(script: Script, expr: Expr) -> Value | None:
    operator, body = split(expr)
    if uid := entity_of(expr):
        return entity(*map(script.text, uid))
    if operator == "Value" and isinstance(body, bool):
        return Scalar("Bool", truth(body))
    if operator == "Value" and isinstance(body, int | str):
        return Scalar("Long", number(body)) if isinstance(body, int) else Scalar("String", script.text(body))
    if operator not in ("decimal", "datetime", "duration", "ip"):
        return None
    try:
        text = body[0]["Value"]
        return address(text) if operator == "ip" else Scalar(operator, number(_units(operator, text)))
    except (KeyError, ValueError):
        raise Untranslatable(f"a `{operator}` is not one that the proof can read") from None


def _units(kind: str, text: str) -> int:
    if kind == "decimal":
        return int(Decimal(text).scaleb(4))
    if kind == "datetime":
        return from_text(text if "T" in text else f"{text}T00:00:00Z")
    size = sum(int(count) * _UNIT_MS[unit] for count, unit in re.findall(r"(\d+)(ms|[dhms])", text))
    return -size if text.startswith("-") else size


def address(text: str) -> Record:
    written = ip_interface(text)
    low, high = written.network.network_address, written.network.broadcast_address
    return address_of(truth(written.version == 6), *(str(int(each)) for each in (written.ip, low, high)))


def address_of(is_v6: Term, written: Term, low: Term, high: Term) -> Record:
    fields: dict[str, Value] = {"v6": Scalar("Bool", is_v6), "written": Scalar("Long", written)}
    return record_of("ipaddr", fields | {"low": Scalar("Long", low), "high": Scalar("Long", high)})


def glob_of(pattern: list[Any]) -> Glob:
    pieces = [""]
    for part in pattern:
        pieces[-1:] = [pieces[-1], ""] if part == "Wildcard" else [pieces[-1] + part["Literal"]]
    return Glob(tuple(pieces))


class _Evaluation:
    """`reached` says when Cedar comes to an expression, which it may skip after `&&`, `||` and `if`."""

    def __init__(self, script: Script, request: SymbolicRequest) -> None:
        self._script, self._request = script, request
        self.failures: list[Term] = []

    def test(self, expr: Expr, reached: Term) -> Term:
        try:
            return self._script.shared(_term(self._value(expr, reached), "Bool"))
        except _Error:
            self.failures.append(reached)
            return FALSE

    def _value(self, expr: Expr, reached: Term) -> Value:
        operator, body = split(expr)
        if known := constant(self._script, expr):
            return known
        if operator == "Var":
            return self._request.variables[body]
        if operator in ("&&", "||"):
            return Scalar("Bool", self._chain(operator, expr, reached))
        if operator == "if-then-else":
            return self._branches(body, reached)
        if operator == "is" and "in" in body:
            parts = {"is": {"left": body["left"], "entity_type": body["entity_type"]}}
            within = {"in": {"left": body["left"], "right": body["in"]}}
            return self._value({"&&": {"left": parts, "right": within}}, reached)
        values = [self._value(operand, reached) for operand in operands(expr)]
        if operator == "Set":
            return Members([(TRUE, value) for value in values])
        if operator == "Record":
            return record_of("Record", dict(zip(body, values, strict=True)))
        if operator == ".":
            has, value = self._attribute(values[0], body["attr"])
            if value is None:
                raise _Error
            self.failures.append(all_of(reached, negated(has)))
            return value
        if operator in _ARITHMETIC:
            shape, kind, *kinds = _ARITHMETIC[operator]
            result = self._script.shared(shape.format(*map(_term, values, kinds)), "Int")
            self.failures.append(all_of(reached, negated(between(LONG_MIN, result, LONG_MAX))))
            return Scalar(kind, result)
        if operator in _IN_UNITS:
            span, unit = _term(values[0], "duration"), _UNIT_MS[_IN_UNITS[operator]]
            towards_zero = f"(ite (< {span} 0) (- (div (- {span}) {unit})) (div {span} {unit}))"
            return Scalar("Long", self._script.shared(towards_zero, "Int"))
        return Scalar("Bool", self._predicate(operator, body, *values))

    def _chain(self, operator: str, expr: Expr, reached: Term) -> Term:
        tests = []
        for part in terms(operator, expr):
            tests.append(test := self.test(part, reached))
            reached = self._script.shared(all_of(reached, test if operator == "&&" else negated(test)))
            if reached == FALSE:
                break
        return all_of(*tests) if operator == "&&" else any_of(*tests)

    def _branches(self, body: dict[str, Expr], reached: Term) -> Value:
        test, values = self.test(body["if"], reached), []
        for name, taken in (("then", test), ("else", negated(test))):
            try:
                if taken != FALSE:
                    values.append(self._value(body[name], self._script.shared(all_of(reached, taken))))
            except _Error:
                self.failures.append(all_of(reached, taken))
        if not values:
            raise _Error
        return either(self._script, test, *values) if values[1:] else values[0]

    def _predicate(self, operator: str, body: Any, left: Value, *rest: Value) -> Term:
        match operator:
            case "!":
                return negated(_term(left, "Bool"))
            case "==":
                return equal(left, *rest)
            case "!=":
                return negated(equal(left, *rest))
            case _ if operator in ORDERS:
                kinds = ("Long", "datetime", "duration") if ORDERS[operator] == operator else ("decimal",)
                return f"({ORDERS[operator]} {_term(left, *kinds)} {_term(rest[0], left.kind)})"
            case "like":
                return self._script.matches(_term(left, "String"), glob_of(body["pattern"]))
            case "has" if isinstance(body["attr"], str):
                return self._attribute(left, body["attr"])[0]
            case "is":
                return same(_record(left, "entity").term("type"), self._script.text(body["entity_type"]))
            case "in":
                return self._is_in(_record(left, "entity"), *rest)
            case "contains":
                return contains(_set(left), *rest)
            case "containsAll":
                return subset(_set(rest[0]), _set(left))
            case "containsAny":
                return overlap(_set(left), _set(rest[0]))
            case "isEmpty":
                return is_empty(_set(left))
            case _ if operator == "isInRange" or operator in _RANGES:
                ranges = rest or map(address, _RANGES[operator])
                return any_of(*(_within(_record(left, "ipaddr"), _record(each, "ipaddr")) for each in ranges))
        raise Untranslatable(f"the proof does not know the operator `{operator}`")

    def _attribute(self, holder: Value, name: str) -> tuple[Term, Value | None]:
        if holder.kind != "entity":
            record = _record(holder, "Record")
            return record.field(name) if name in record.names else (FALSE, None)
        holders = [each for each in self._request.attributes if name in each[1].names]
        if holders[1:]:
            raise Untranslatable(f"both the principal and the resource have `{name}`")
        for existing, attributes in holders:
            has, value = attributes.field(name)
            return all_of(equal(holder, existing), has), value
        return FALSE, None

    def _is_in(self, member: Record, groups: Value) -> Term:
        above = [(all_of(holds, equal(member, one)), parent) for holds, one, parent in self._request.parents]
        own = Members([(TRUE, member), *above])
        return contains(own, groups) if groups.kind == "entity" else overlap(own, _set(groups))


def _within(inner: Record, outer: Record) -> Term:
    ends = (outer.term("low"), inner.term("low"), inner.term("high"), outer.term("high"))
    return all_of(same(inner.term("v6"), outer.term("v6")), f"(<= {' '.join(ends)})")


def _term(value: Value, *kinds: str) -> Term:
    if not isinstance(value, Scalar) or value.kind not in kinds:
        raise _Error
    return value.term


def _record(value: Value, kind: str) -> Record:
    if not isinstance(value, Record) or value.kind != kind:
        raise _Error
    return value


def _set(value: Value) -> Set:
    if not isinstance(value, Set):
        raise _Error
    return value
