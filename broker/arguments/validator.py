"""JSON Schema validation whose time an agent cannot stretch. It runs while every other call waits.

jsonschema-rs validates, but a native call cannot be interrupted. So it is given a copy of the schema in which
every subschema first asks whether time is left, and in which the keywords that it can spend minutes on
(patterns and `uniqueItems`) call back to this file.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from time import thread_time
from typing import Any, NamedTuple, NoReturn

import jsonschema_rs as native

from broker.arguments.regexes import Pattern
from broker.domain.errors import invalid, quoted

Schema = dict[str, Any]

MAX_VALUES = 20_000
MAX_LEVELS = 128
CHECK_S = 1.0
"""The CPU time for a call's whole check. A recursive `anyOf` can double the work at each level."""
PATTERNS_S = 0.05
"""The part of that for all patterns, beyond what a plain match takes."""
_PLAIN_MATCH_S = 20e-6

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_HOLD_SCHEMAS = {
    *IN_PLACE,
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
}
_COPIED = {
    *("type", "enum", "const", "format", "required", "dependentRequired", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")),
}
_DRAFTS = {
    native.Draft4: "http://json-schema.org/draft-04/schema#",
    native.Draft6: "http://json-schema.org/draft-06/schema#",
    native.Draft7: "http://json-schema.org/draft-07/schema#",
    native.Draft201909: "https://json-schema.org/draft/2019-09/schema",
    native.Draft202012: "https://json-schema.org/draft/2020-12/schema",
}
_URI = "https://schema.invalid/root"


class Mismatch(NamedTuple):
    steps: tuple[str | int, ...]
    message: str

    @property
    def place(self) -> str:
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.steps)


@dataclass
class _Allowance:
    deadline: float
    patterns_s: float
    failure: Exception | None = None


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def one_allowance(value: Any, most_values: int = MAX_VALUES) -> Iterator[None]:
    """Validation of `value` goes in here. It raises a Refusal if that is too big or the time is spent."""
    level = [value]
    for _ in range(MAX_LEVELS):
        level = [member for each in level if isinstance(each, dict | list) for member in _within(each)]
        if len(level) > most_values:
            raise invalid(
                f"the arguments may hold at most {MAX_VALUES} values", "split the call into several"
            )
        if not level:
            break
        most_values -= len(level)
    else:
        raise invalid(f"the arguments may nest at most {MAX_LEVELS} levels deep")
    token = _allowance.set(_Allowance(thread_time() + CHECK_S, PATTERNS_S))
    try:
        yield
    except (RecursionError, OverflowError, ValueError):
        raise invalid("the tool's schema cannot be applied to these arguments") from None
    finally:
        _allowance.get().failure = None
        _allowance.reset(token)


def _within(holder: Schema | list[Any]) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder


def _require_time(_value: Any = None) -> None:
    if (left := _allowance.get()).failure:
        raise left.failure.with_traceback(None)
    if thread_time() > left.deadline:
        message = "checking the arguments against the tool's schema takes too long"
        raise invalid(message, "send fewer values, or nest them less deeply")


class _Failed(Exception):
    """A callback's verdict. Its argument gives the Mismatch, which only an error that is shown needs."""


class _Callback:
    """The library takes any exception for a mismatch, which `not` would turn into a match. So it is kept."""

    checks: list[Callable[[Any], None]]

    def __init__(self, _parent: Any, index: int, _path: Any) -> None:
        self._check = self.checks[index]

    def validate(self, instance: Any) -> None:
        try:
            self._check(instance)
        except _Failed:
            raise
        except Exception as error:
            _allowance.get().failure = error
            raise


def _fail(message: str) -> NoReturn:
    raise _Failed(partial(Mismatch, (), message))


def _never_fetch(uri: str) -> NoReturn:
    raise LookupError(uri)


def draft_of(schema: Schema) -> int:
    named = str(schema.get("$schema")).partition(":")[2].rstrip("#")
    known = (draft for draft, uri in _DRAFTS.items() if uri.rstrip("#").endswith(f":{named}"))
    return next(known, native.Draft202012)


@cache
def _meta(uri: str) -> native.Validator:
    """The library's own would hold an older draft's patterns to the `u` flag."""
    return native.validator_for({"$schema": uri, "$ref": uri}, offline=True, validate_formats=False)


def require_valid(schema: Any, draft: int | None = None) -> None:
    """Raises ValueError if its draft does not allow the schema. No pattern is compiled."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("a schema is an object, and its $schema a string")
    try:
        _meta(_DRAFTS[draft_of(schema) if draft is None else draft]).validate(schema)
    except native.ValidationError as error:
        raise ValueError(f"${Mismatch(tuple(error.instance_path), '').place}: {error.message}") from None


class Validator:
    """Raises ReferencingError or ValueError for a `$ref` to anything outside the schema.

    A `strict` one checks `format`, and does not know OpenAPI's `nullable`.
    """

    def __init__(self, schema: Schema, strict: bool = False) -> None:
        self._draft, self._strict = draft_of(schema), strict
        self._checks: list[Callable[[Any], None]] = [_require_time]
        self._targets: dict[tuple[str, str], tuple[Any, native.Resolver]] = {}
        self._references: dict[int, list[Any]] = {}
        self._compiled: dict[int, native.Validator] = {}
        self.pattern = cache(Pattern)
        self.nodes: dict[int, Schema] = {}
        """Every subschema that can apply, by its `id`."""
        named = {key: value for key, value in schema.items() if key != "$schema"}
        whole = native.Registry([(_URI, named)], draft=self._draft, retriever=_never_fetch)
        copies, unread = {}, [(schema, whole.resolver(_URI).lookup("#").resolver)]
        for node, resolver in unread:
            if id(node) not in self.nodes:
                self.nodes[id(node)] = node
                copies[str(id(node))] = self._guarded(node, resolver, unread)
        self._draft = max(self._draft, native.Draft7)  # The copy needs `if`.
        self._registry = native.Registry(
            [(_URI, {"definitions": copies})], draft=self._draft, retriever=_never_fetch
        )

    def targets(self, node: Schema) -> list[Any]:
        """What a subschema refers to."""
        return self._references.get(id(node), [])

    def _guarded(self, node: Schema, resolver: native.Resolver, unread: list[Any]) -> Schema:
        def link(child: Any, base: native.Resolver | None = None) -> Any:
            if isinstance(child, list):
                return [link(each) for each in child]
            if not isinstance(child, dict):
                return child
            if not base and isinstance(uri := child.get("$id"), str) and uri[:1] != "#":
                base = (
                    None
                    if "$ref" in child and self._draft <= native.Draft7
                    else resolver.lookup(uri).resolver
                )
            unread.append((child, base or resolver))
            return _reference(child)

        copy: Schema = {key: node[key] for key in node.keys() & _COPIED}
        for key in node.keys() & _HOLD_SCHEMAS:
            held = node[key]
            copy[key] = {name: link(held[name]) for name in held} if key in _BY_NAME else link(held)
        parts = copy.pop("allOf", [])
        for key in ("anyOf", "oneOf"):
            if key in copy:  # The library would gather every error of every variant, each with its value.
                parts.append({"if": {key: copy.pop(key)}, "else": self._call(self._no_variant, node[key])})
        if "not" in copy:  # The library's message would quote the copy.
            parts.append({"if": copy.pop("not"), "then": self._call(_ruled_out, node["not"])})
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(copy.get(exclusive), bool) and copy.pop(exclusive) and bound in copy:  # Draft 4
                copy[exclusive] = copy.pop(bound)
        if "pattern" in node:
            parts.append(self._call(self._text, node["pattern"]))
        if copy.pop("patternProperties", None):
            copy.pop("additionalProperties", None)
            parts.append(self._call(self._members, node))
        if node.get("uniqueItems"):
            parts.append(self._call(_unique))
        if "$ref" in node and self._draft <= native.Draft7:  # These drafts ignore what stands beside it.
            copy, parts = {}, []
        for reference in (node[key] for key in REFERENCES if key in node):
            if (place := (resolver.base_uri, reference)) not in self._targets:
                found = resolver.lookup(reference)
                require_valid(found.contents, self._draft)  # It may lie where no draft expects a schema.
                self._targets[place] = (found.contents, found.resolver)
            self._references.setdefault(id(node), []).append(self._targets[place][0])
            parts.append(link(*self._targets[place]))
        copy |= {"allOf": parts} if parts else {}
        if node.get("nullable") is True and not self._strict:
            copy = {"if": {"type": "null"}, "else": copy}
        return {"if": {"callback": 0}, "then": copy}

    def _call(self, check: Callable[..., None], *arguments: Any) -> Schema:
        self._checks.append(partial(check, *arguments))
        return {"callback": len(self._checks) - 1}

    def _native(self, node: Any) -> native.Validator:
        if id(node) not in self._compiled:
            self._compiled[id(node)] = native.validator_for(
                {"$schema": _DRAFTS[self._draft], "allOf": [_reference(node)]},
                registry=self._registry,
                offline=True,
                validate_formats=self._strict,
                keywords={"callback": type("Callback", (_Callback,), {"checks": self._checks})},
            )
        return self._compiled[id(node)]

    def fits(self, node: Any, value: Any) -> bool:
        verdict = self._native(node).is_valid(value)
        _require_time()
        return verdict

    def mismatch(self, node: Any, value: Any, *steps: str | int) -> Mismatch | None:
        """The first thing that is wrong with `value`, which lies at `steps`."""
        try:
            self._native(node).validate(value)
        except native.ValidationError as error:
            _require_time()
            # Its traceback leads back to this frame, and that cycle would keep the whole request.
            cause = error.__cause__ and error.__cause__.with_traceback(None)
            inner = cause.args[0]() if isinstance(cause, _Failed) else Mismatch((), _said(error))
            return Mismatch((*steps, *error.instance_path, *inner.steps), inner.message)
        _require_time()
        return None

    def matches(self, source: str, text: str) -> bool:
        _require_time()
        left, pattern = _allowance.get(), self.pattern(source)
        if not pattern.usable:
            message = f"the tool's schema has a pattern that cannot be used: {quoted(source)}"
            raise invalid(message, "leave out the argument that it is for, or tell the owner")
        began = thread_time()
        try:
            if left.patterns_s <= 0:
                raise TimeoutError
            return pattern.search(text, left.patterns_s)
        except TimeoutError:
            message = f"matching {quoted(text)} against the tool's pattern {quoted(source)} takes too long"
            raise invalid(message, "send a shorter text, in the form that the pattern describes") from None
        finally:
            left.patterns_s -= thread_time() - began - _PLAIN_MATCH_S

    def _text(self, source: str, value: Any) -> None:
        if isinstance(value, str) and not self.matches(source, value):
            _fail(f"{value!r} does not match {source!r}")

    def _members(self, node: Schema, value: Any) -> None:
        for name, member in value.items() if isinstance(value, dict) else ():
            schemas = [
                each for source, each in node["patternProperties"].items() if self.matches(source, name)
            ]
            if not schemas and name not in node.get("properties", ()):
                schemas = [node.get("additionalProperties", True)]
            for schema in schemas:
                if not self.fits(schema, member):
                    raise _Failed(partial(self.mismatch, schema, member, name))

    def _no_variant(self, options: list[Any], value: Any) -> None:
        def nearest() -> Mismatch:
            found = [self.mismatch(option, value) for option in options if option != {"type": "null"}]
            if None in found or not found:
                return Mismatch((), "it must fit exactly one of the schema's variants")
            deepest = max(len(each.steps) for each in found if each)
            best = [each for each in found if each and len(each.steps) == deepest]
            alike = dict.fromkeys(each.message[-300:] for each in best if each.steps == best[0].steps)
            return Mismatch(best[0].steps, ", and ".join(alike)) if len(alike) > 1 else best[0]

        raise _Failed(nearest)


def _reference(node: Any) -> Any:
    return {"$ref": f"{_URI}#/definitions/{id(node)}"} if isinstance(node, dict) else node


def _said(error: native.ValidationError) -> str:
    if isinstance(error.kind, native.ValidationErrorKind.Enum):  # The library names only three choices.
        return f"{error.instance!r} is not one of {error.kind.options!r}"
    return error.message


def _ruled_out(schema: Any, value: Any) -> None:
    raise _Failed(lambda: Mismatch((), f"{value!r} must not fit {schema!r}"))


def _unique(value: Any) -> None:
    """The library compares each big integer with every other."""
    if isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        _fail("the list has non-unique elements")


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    # As text, since `true` is not 1, and numbers can be chosen so that their hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
