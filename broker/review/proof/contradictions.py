"""Whether a condition is false on its face, taking each thing that it compares with a literal as unrelated.

Release 0.1.0 failed a check for these, so they are still errors. What only the whole translation finds is a
note: rules that passed must go on passing.
"""

from msgspec import json

from broker.arguments.cedar_types import Type
from broker.domain.errors import quoted
from broker.domain.tools import ToolSpec
from broker.policy.expressions import Expr, operands, path_of, split, strings_of
from broker.review.proof.arguments import ArgumentBounds
from broker.review.proof.patterns import Glob, fits
from broker.review.proof.solver import Solver
from broker.review.proof.terms import (
    TRUE,
    Script,
    Term,
    all_of,
    any_of,
    choice,
    implies,
    negated,
    same,
    truth,
)
from broker.review.proof.translation import ORDERS, constant, glob_of
from broker.review.proof.values import Scalar, Value, sort_of

_COUNTED = (("context", "used"), ("context", "cost"))


class FaceValue:
    def __init__(self, condition: Expr, solver: Solver) -> None:
        self._script, self._solver = Script(""), solver
        self._subjects: dict[tuple[bytes, str], tuple[Expr, Scalar]] = {}
        self._patterns: list[tuple[Term, Glob, Term]] = []
        self._holds = self._test(condition)
        self.limits: dict[str, str] = {}
        """What the schema says of each argument, once `is_possible` was given a tool."""

    def is_possible(self, tool: ToolSpec | None = None, arguments: Type | None = None) -> bool:
        """With any arguments, or with those that the tool's schema allows. It errs only towards yes."""
        bounds = [
            self._bound(*each, tool, arguments) for each in self._subjects.values() if tool and arguments
        ]
        for text, pattern, matches in self._patterns:
            for literal, code in self._script.codes.items():
                bounds.append(implies(same(text, str(code)), same(matches, truth(fits(pattern, literal)))))
        goal = all_of(self._holds, *bounds)
        return goal == TRUE or self._solver.ask(self._script.problem(), goal).status != "impossible"

    def _bound(self, subject: Expr, value: Scalar, tool: ToolSpec, arguments: Type) -> Term:
        path, declared = path_of(subject) or (), arguments
        for step in path[2:]:
            declared = declared.fields.get(step) or Type("null")
        if path[:2] != ("context", "input") or declared.kind != value.kind or value.kind == "Bool":
            return TRUE
        bounds = ArgumentBounds(self._script, tool, arguments, path[2:], value, lengths=False)
        if bounds.term != TRUE:
            keywords = ", ".join(map(quoted, list(bounds.keywords)[:4]))
            self.limits[path[-1]] = f"for {quoted('.'.join(path[2:]))} {keywords}"
        return bounds.term

    def _test(self, expr: Expr) -> Term:
        operator, body = split(expr)
        parts = operands(expr)
        if operator in ("&&", "||", "!", "if-then-else"):
            tests = list(map(self._test, parts))
            if operator in ("&&", "||"):
                return all_of(*tests) if operator == "&&" else any_of(*tests)
            return negated(*tests) if operator == "!" else choice(*tests)
        if operator == "contains" and "Set" in parts[0] and (members := strings_of(parts[0])) is not None:
            subject = self._subject(parts[1], "String")
            return any_of(*(same(subject, self._script.text(member)) for member in members))
        if operator in (*ORDERS, "==", "!=") and (
            known := next(filter(None, map(self._literal, parts)), None)
        ):
            left, right = (self._subject(part, known.kind) for part in parts)
            compared = f"({ORDERS.get(operator, '=')} {left} {right})"
            return negated(compared) if operator == "!=" else compared
        atom = self._subject(expr, "Bool")
        if operator == "like":
            self._patterns.append((self._subject(parts[0], "String"), glob_of(body["pattern"]), atom))
        return atom

    def _literal(self, expr: Expr) -> Scalar | None:
        known: Value | None = None if {"datetime", "ip"} & expr.keys() else constant(self._script, expr)
        if known and known.kind == "entity":
            return Scalar("entity", self._script.text(json.encode(expr).decode()))
        return known if isinstance(known, Scalar) else None

    def _subject(self, expr: Expr, kind: str) -> Term:
        if (known := self._literal(expr)) and known.kind == kind:
            return known.term
        if (key := (json.encode(expr), kind)) not in self._subjects:
            name = self._script.declare(sort_of(Type("Bool" if kind == "Bool" else "Long")), None)
            self._subjects[key] = expr, Scalar(kind, name)
            if kind == "Long" and (path_of(expr) or ())[:2] in _COUNTED:
                self._script.assume(f"(>= {name} 0)")
        return self._subjects[key][1].term
