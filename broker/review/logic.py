"""Whether a condition can be true at all. It errs only towards yes."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from math import inf

import msgspec

from broker.policy.expressions import FALSE, TRUE, Expr, entity_of, matches, path_of, split, strings_of

MAX_STEPS = 20_000

_Test = tuple[Expr, bool]
"""An expression, and the value that it has to have."""

_DECIMAL = {"lessThan": "<", "lessThanOrEqual": "<=", "greaterThan": ">", "greaterThanOrEqual": ">="}
_UNIT_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_SWAPPED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


def satisfiable(condition: Expr) -> bool:
    """Looks for one way through the `&&`, `||` and `if` whose tests do not contradict each other."""
    steps = list(islice(_search(condition), MAX_STEPS))
    return len(steps) == MAX_STEPS or any(steps)


def _search(condition: Expr) -> Iterator[bool]:
    """One item for each step; the last is True if a way was found."""
    ways: list[tuple[list[_Test], list[_Test]]] = [([(condition, True)], [])]
    while ways:
        wanted, chosen = ways.pop()
        if not wanted:
            yield (found := _consistent(chosen))
            if found:
                return
            continue
        yield False
        *rest, (expr, value) = wanted
        operator, body = split(expr)
        if operator == "!":
            ways.append(([*rest, (body["arg"], not value)], chosen))
        elif operator in ("&&", "||"):
            sides = [(body["left"], value), (body["right"], value)]
            both = (operator == "&&") == value
            ways += [([*rest, *sides], chosen)] if both else [([*rest, side], chosen) for side in sides]
        elif operator == "if-then-else":
            for test, branch in ((True, "then"), (False, "else")):
                ways.append(([*rest, (body["if"], test), (body[branch], value)], chosen))
        elif expr != (FALSE if value else TRUE):
            ways.append((rest, [*chosen, (expr, value)]))


def _consistent(tests: list[_Test]) -> bool:
    values: dict[bytes, bool] = {}
    ranges: dict[bytes, tuple[float, float]] = {}
    allowed: dict[bytes, set[object]] = {}
    excluded: dict[bytes, set[object]] = {}
    patterns = []
    for expr, value in tests:
        if values.setdefault(_key(expr), value) != value:
            return False
        if "like" in expr:
            patterns.append((_key(expr["like"]["left"]), expr["like"]["pattern"], value))
        if not (comparison := _comparison(expr, value)):
            continue
        subject, operator, constants = comparison
        key = _key(subject)
        if operator == "==":
            allowed[key] = allowed.get(key, constants) & constants
        elif operator == "!=":
            excluded.setdefault(key, set()).update(constants)
        if len(constants) == 1 and type(bound := next(iter(constants))) is int and operator != "!=":
            if type(fixed := _constant(subject)) is int:
                ranges.setdefault(key, (fixed, fixed))
            counted = (path_of(subject) or ())[:2] in (("context", "used"), ("context", "cost"))
            low, high = ranges.get(key, (0 if counted else -inf, inf))
            low = max(low, {">": bound + 1, ">=": bound, "==": bound}.get(operator, -inf))
            high = min(high, {"<": bound - 1, "<=": bound, "==": bound}.get(operator, inf))
            ranges[key] = low, high
        if (fixed := _constant(subject)) is not None:
            allowed[key] = allowed.get(key, {fixed}) & {fixed}
    for key, pattern, value in patterns:
        if key in allowed:
            allowed[key] = {text for text in allowed[key] if matches(pattern, str(text)) == value}
    some_value_left = all(options - excluded.get(key, set()) for key, options in allowed.items())
    return some_value_left and all(low <= high for low, high in ranges.values())


def _key(expr: Expr) -> bytes:
    return msgspec.json.encode(expr)


def _comparison(expr: Expr, value: bool) -> tuple[Expr, str, set[object]] | None:
    """The test as `subject OPERATOR constant`; for `==` and `!=`, any of several constants."""
    operator, body = split(expr)
    if operator == "contains" and "Set" in body["left"] and (members := strings_of(body["left"])) is not None:
        return body["right"], "==" if value else "!=", set(members)
    if operator in _DECIMAL:
        operator, (left, right) = _DECIMAL[operator], body
    elif operator in _NEGATED:
        left, right = body["left"], body["right"]
    else:
        return None
    if _constant(right) is None:
        operator, left, right = _SWAPPED[operator], right, left
    constant = _constant(right)
    return None if constant is None else (left, operator if value else _NEGATED[operator], {constant})


def _constant(expr: Expr) -> object:
    """A literal's value, with a decimal or a duration counted in its smallest unit."""
    if "decimal" in expr:
        return int(Decimal(expr["decimal"][0]["Value"]).scaleb(4))
    if "duration" in expr:
        text = expr["duration"][0]["Value"]
        size = sum(int(count) * _UNIT_MS[unit] for count, unit in re.findall(r"(\d+)(ms|[dhms])", text))
        return -size if text.startswith("-") else size
    return entity_of(expr) or expr.get("Value")
