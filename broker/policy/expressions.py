"""Cedar expressions in Cedar's JSON form: reading them, and simplifying them with what is known."""

import glob
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

Expr = dict[str, Any]
"""One key, the operator, whose value holds the operands."""
Oracle = Callable[[Expr], bool | None]
"""Gives a test's value where that is known."""

TRUE: Expr = {"Value": True}
FALSE: Expr = {"Value": False}

RESOURCE_ATTRIBUTES = {
    "Workspace": (),
    "Task": ("task",),
    "Record": ("task", "kind", "scopes"),
    "Session": ("user",),
}

_OPERANDS = ("left", "right", "arg", "in", "if", "then", "else")
_TOTAL = frozenset(
    {"Value", "Var", "Set", "Record", "has", "is", "in", "like", "!", "&&", "||", "if-then-else"}
    | {"==", "!=", "<", "<=", ">", ">=", "contains", "containsAll", "containsAny", "isEmpty"}
    | {"lessThan", "lessThanOrEqual", "greaterThan", "greaterThanOrEqual"}
)
"""Operators that cannot fail in a rule that has been validated."""


def split(expr: Expr) -> tuple[str, Any]:
    return next(iter(expr.items()))


def operands(expr: Expr) -> list[Expr]:
    operator, body = split(expr)
    if operator in ("Value", "Var"):
        return []
    if isinstance(body, list):
        return body
    return list(body.values()) if operator == "Record" else [body[key] for key in _OPERANDS if key in body]


def rebuilt(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to each operand."""
    operator, body = split(expr)
    if operator in ("Value", "Var"):
        return expr
    if isinstance(body, list):
        return {operator: [change(item) for item in body]}
    everything = operator == "Record"
    return {
        operator: {
            key: change(item) if everything or key in _OPERANDS else item for key, item in body.items()
        }
    }


def walk(expr: Expr) -> Iterator[Expr]:
    stack = [expr]
    while stack:
        yield (node := stack.pop())
        stack += reversed(operands(node))


def depth(expr: Expr) -> int:
    return 1 + max(map(depth, operands(expr)), default=0)


def path_of(expr: Expr) -> tuple[str, ...] | None:
    """`("context", "input", "runs")` for `context.input.runs`; None for anything but such a chain."""
    if "Var" in expr:
        return (expr["Var"],)
    if "." in expr and (parent := path_of(expr["."]["left"])):
        return (*parent, expr["."]["attr"])
    return None


def reads(expr: Expr) -> Iterator[tuple[str, ...]]:
    """The longest chains that `expr` reads, or tests with `has`."""
    if path := path_of({".": expr["has"]} if "has" in expr else expr):
        yield path
    else:
        for operand in operands(expr):
            yield from reads(operand)


def entity_of(expr: Expr) -> tuple[str, str] | None:
    value = expr.get("Value")
    uid = value.get("__entity") if isinstance(value, dict) else None
    return (uid["type"], uid["id"]) if uid else None


def named_actions(expr: Expr) -> frozenset[str]:
    return frozenset(name for kind, name in filter(None, map(entity_of, walk(expr))) if kind == "Action")


def strings_of(expr: Expr) -> list[str] | None:
    """A literal string, or the members of a literal set of strings."""
    values = [member.get("Value") for member in expr.get("Set", [expr])]
    return values if all(isinstance(value, str) for value in values) else None


def terms(operator: str, expr: Expr) -> list[Expr]:
    """The operands of a chain of `&&` or of `||`, in order."""
    found, stack = [], [expr]
    while stack:
        if operator in (node := stack.pop()):
            stack += node[operator]["right"], node[operator]["left"]
        else:
            found.append(node)
    return found


def joined(operator: str, parts: list[Expr]) -> Expr:
    """A balanced tree, since Cedar reads JSON only to a limited depth. The order of evaluation is kept."""
    if len(parts) < 2:
        return parts[0] if parts else {"Value": operator == "&&"}
    half = len(parts) // 2
    return {operator: {"left": joined(operator, parts[:half]), "right": joined(operator, parts[half:])}}


def may_fail(expr: Expr) -> bool:
    """Whether evaluation can end in an error, such as an overflow."""
    if path_of(expr) or ("decimal" in expr and "Value" in expr["decimal"][0]):
        return False
    return split(expr)[0] not in _TOTAL or any(map(may_fail, operands(expr)))


def simplify(expr: Expr, oracle: Oracle, *, keep_errors: bool = True) -> Expr:
    """`expr` without the parts that `oracle` settles. It has the same value, and fails in the same cases."""

    def visit(node: Expr) -> Expr:
        operator, body = split(node)
        if operator in ("&&", "||"):
            return chain(operator, terms(operator, node))
        if operator == "!":
            inner = visit(body["arg"])
            return FALSE if inner == TRUE else TRUE if inner == FALSE else {"!": {"arg": inner}}
        if operator == "if-then-else" and (test := visit(body["if"])) in (TRUE, FALSE):
            return visit(body["then" if test == TRUE else "else"])
        known = oracle(node)
        return rebuilt(node, visit) if known is None else {"Value": known}

    def chain(operator: str, parts: list[Expr]) -> Expr:
        neutral, decisive = (TRUE, FALSE) if operator == "&&" else (FALSE, TRUE)
        kept: list[Expr] = []
        for part in map(visit, parts):
            if part == decisive:
                return joined(operator, [*kept, part]) if keep_errors and any(map(may_fail, kept)) else part
            if part != neutral:
                kept.append(part)
        return joined(operator, kept)

    return visit(expr)


class Situation(Struct, frozen=True):
    """What is known of a request from its kind alone. None is unknown."""

    action: str
    groups: tuple[str, ...] | None
    tool: str | None = None
    resource_type: str | None = None
    has_path: bool | None = None

    def oracle(self, expr: Expr) -> bool | None:
        operator, body = split(expr)
        if operator not in ("==", "!=", "in", "contains", "like", "is", "has"):
            return None
        left, right = body["left"], body.get("right", {})
        if operator == "contains" or (operator in ("==", "!=") and "Value" in left):
            left, right = right, left
        subject = path_of(left)
        if subject == ("action",) and self.groups is not None and operator in ("==", "!=", "in", "contains"):
            named = [entity_of(member) for member in right.get("Set", [right])]
            own = (self.action, *self.groups) if operator == "in" else (self.action,)
            found = any(("Action", name) in named for name in own)
            return None if None in named else found != (operator == "!=")
        if subject == ("context", "tool") and self.tool is not None:
            if operator == "like":
                return matches(body["pattern"], self.tool)
            names = strings_of(right)
            return None if names is None else (self.tool in names) != (operator == "!=")
        if subject == ("resource",) and self.resource_type:
            if operator == "is" and "in" not in body:
                return bool(body["entity_type"] == self.resource_type)
            if operator == "has" and body["attr"] not in RESOURCE_ATTRIBUTES[self.resource_type]:
                return False
        if subject == ("context",) and operator == "has" and body["attr"] == "path":
            return self.has_path
        return None


def matches(pattern: list[Any], text: str) -> bool:
    """Cedar's `like`. A plain regular expression would take exponential time on many wildcards."""
    parts = ("*" if part == "Wildcard" else glob.escape(part["Literal"]) for part in pattern)
    return fnmatchcase(text, "".join(parts))
