"""Turns each kind of snapshot into one table of promises, so that one function finds what was broken."""

import json
import re
from dataclasses import dataclass, field

_UPPER_LIMITS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


@dataclass
class Promise:
    sent: bool = False
    """The user gives it. Otherwise the user reads it."""
    required: bool = False
    types: frozenset = frozenset()
    values: frozenset | None = None
    limits: dict = field(default_factory=dict)
    fixed: dict = field(default_factory=dict)
    """What must stay exactly as it is."""


def broken(name, then, now):
    """What worked against the snapshot `then` and would not against `now`. Both are the file's text."""
    old, new = (dict(_promises(name, text)) for text in (then, now))
    faults = []
    for path in sorted(old.keys() | new.keys()):
        parent_stands = len(path) == 1 or (path[:-1] in old and path[:-1] in new)
        if path in old and path in new:
            changes = list(_changes(old[path], new[path]))
        elif path in old:
            changes = ["was removed"] * parent_stands
        else:
            changes = ["is newly required"] * (parent_stands and new[path].sent and new[path].required)
        faults += [f"{' > '.join(path)} {change}" for change in changes]
    return faults


def _changes(old, new):
    if old.values is not None and new.values is not None and (lost := old.values - new.values):
        yield f"lost {', '.join(sorted(lost))}"
    for name, value in old.fixed.items():
        if new.fixed.get(name) != value:
            yield f"changed its {name}"
    if not old.sent:
        if old.required and not new.required:
            yield "may now be missing"
        if added := new.types - old.types:
            yield f"may now be {', '.join(sorted(added))}"
        return
    if new.required and not old.required:
        yield "is newly required"
    if lost := old.types - new.types:
        yield f"can no longer be {', '.join(sorted(lost))}"
    if old.values is None and new.values is not None:
        yield "now takes only listed values"
    for name, limit in new.limits.items():
        if name not in old.limits or limit < old.limits[name]:
            yield f"has a tighter {name}"


def _promises(name, text):
    if name.endswith(".cedarschema"):
        return _Cedar(text).promises()
    readers = {
        "openapi.json": _openapi,
        "tools.json": _callables,
        "actions.json": _callables,
        "rule-tests.json": _callables,
        "config.json": lambda schema: _schema(("broker.toml",), [schema], schema, sent=True),
        "cli.json": _cli,
        "python.json": _python,
        "names.json": _names,
    }
    return readers[name](json.loads(text))


def _openapi(document):
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            path = (f"{method.upper()} {route}",)
            yield path, Promise(fixed={key: operation.get(key) for key in ("operationId", "security")})
            request = {"request": operation["requestBody"]} if "requestBody" in operation else {}
            for part, body in (request | operation["responses"]).items():
                schema = body["content"]["application/json"]["schema"]
                yield from _schema((*path, part), [schema], document, sent=part == "request")


def _callables(entries):
    for name, entry in entries.items():
        yield (
            (name,),
            Promise(fixed={key: entry[key] for key in ("mcp_name", "for_people") if entry.get(key)}),
        )
        for part in ("input_schema", "output_schema"):
            if schema := entry.get(part):
                yield from _schema((name, part), [schema], schema, sent=part == "input_schema")


def _variants(schema, root):
    if "$ref" in schema:
        target = root
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _variants(target, root)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return [variant for choice in choices for variant in _variants(choice, root)]
    return [schema]


def _types(variant):
    declared = variant.get("type", _JSON_TYPES)
    types = {declared} if isinstance(declared, str) else set(declared)
    return types | {"integer"} if "number" in types else types


def _schema(path, schemas, root, sent, required=False):
    """The alternatives of a union are merged: a member is required only if every object requires it."""
    variants = [variant for schema in schemas for variant in _variants(schema, root)]
    promise = Promise(sent, required, frozenset().union(*map(_types, variants)))
    not_null = [variant for variant in variants if variant.get("type") != "null"]
    if not_null and all("enum" in variant or "const" in variant for variant in not_null):
        promise.values = frozenset(json.dumps(v) for c in not_null for v in c.get("enum", [c.get("const")]))
    for name in (*_UPPER_LIMITS, *_LOWER_LIMITS):
        if not_null and all(name in variant for variant in not_null):
            sign = 1 if name in _UPPER_LIMITS else -1
            promise.limits[name] = max(sign * variant[name] for variant in not_null)
    # An object's default is its members' defaults, and gains a member whenever the object does.
    if sent and isinstance(default := schemas[0].get("default"), str | int | float):
        promise.fixed["default"] = default
    yield path, promise

    objects = [variant for variant in variants if "properties" in variant]
    for name in {name for variant in objects for name in variant["properties"]}:
        members = [variant["properties"][name] for variant in objects if name in variant["properties"]]
        always = all(name in variant.get("required", ()) for variant in objects)
        yield from _schema((*path, name), members, root, sent, always)
    for keyword, label in (("items", "[]"), ("additionalProperties", "*")):
        if members := [variant[keyword] for variant in variants if isinstance(variant.get(keyword), dict)]:
            yield from _schema((*path, label), members, root, sent)


def _cli(commands):
    for command, parameters in commands.items():
        yield (command,), Promise()
        for name, parameter in parameters.items():
            choices = frozenset(parameter["choices"]) if "choices" in parameter else None
            fixed = {"use of a value": parameter["takes_value"]}
            types = frozenset({"repeated"} if parameter["repeats"] else ())
            yield (command, name), Promise(True, parameter["required"], types, choices, fixed=fixed)


def _python(names):
    for name, parameters in names.items():
        yield (name,), Promise()
        for parameter, entry in (parameters or {}).items():
            fixed = {key: entry[key] for key in ("position", "default") if key in entry}
            yield (name, parameter), Promise(True, entry["required"], fixed=fixed)


def _names(kinds):
    return [((kind,), Promise(values=frozenset(names))) for kind, names in kinds.items()]


class _Cedar:
    """Reads the part of Cedar's schema syntax that we write, since cedarpy gives no tree of a schema."""

    def __init__(self, text):
        tokens = re.findall(r'//.*|"(?:[^"\\]|\\.)*"|\w+|\S', text)
        self._left = [token.strip('"') for token in reversed(tokens) if not token.startswith("//")]
        self._types = {}

    def promises(self):
        while self._left:
            kind, names = self._left.pop(), [self._left.pop()]
            while self._skip(","):
                names.append(self._left.pop())
            listed = self._list() if self._skip("in") or self._skip("enum") else frozenset()
            self._skip("=") or self._skip("appliesTo")
            shape = {} if self._left[-1] == ";" else self._type()
            assert self._skip(";"), f"cannot read the declaration of {names}"
            for name in names:
                if kind == "type":
                    self._types[name] = shape
                elif name != "(no tool)":
                    yield (f"{kind} {name}",), Promise(values=listed)
                    yield from self._attributes((f"{kind} {name}",), shape)

    def _attributes(self, path, record):
        for name, (required, shape) in record.items():
            if isinstance(shape, frozenset):
                yield (*path, name), Promise(values=shape)
            elif isinstance(shape, str):
                yield (*path, name), Promise(required=required, fixed={"type": shape})
            else:
                yield (*path, name), Promise(required=required)
                yield from self._attributes((*path, name), shape)

    def _type(self):
        if self._left[-1] == "[":
            return self._list()
        if self._skip("Set"):
            self._skip("<")
            element = self._type()
            self._skip(">")
            return {"Set<>": (True, element)}
        if not self._skip("{"):
            name = self._left.pop()
            return self._types.get(name, name)
        record = {}
        while not self._skip("}"):
            name, required = self._left.pop(), not self._skip("?")
            assert self._skip(":"), f"cannot read the attribute {name}"
            record[name] = required, self._type()
            self._skip(",")
        return record

    def _list(self):
        self._skip("[")
        return frozenset(iter(self._left.pop, "]")) - {","}

    def _skip(self, token):
        return self._left[-1] == token and bool(self._left.pop())
