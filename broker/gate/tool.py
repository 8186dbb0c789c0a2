"""The one definition from which a tool's schema, Cedar action, MCP tool and reference follow."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, Self

import msgspec

from broker.domain.decoding import convert
from broker.domain.digests import digest
from broker.domain.errors import Failure, invalid, quoted
from broker.domain.facts import Contents, Resource
from broker.domain.grants import Usage
from broker.domain.tools import Band, ToolSpec
from broker.gate.call import Call, Work

ONE_CALL = Usage(tool_calls=1)
_FIRST_KEYS = ToolSpec.__struct_fields__[: ToolSpec.__struct_fields__.index("redact") + 1]
"""Those of release 0.1.0."""


class Marker(Enum):
    LATER = "from `begin`: the result comes from `work`, or from a person"
    TOO_LARGE = "from `work`: it was done, but the result passed `result_bytes` and was dropped"


@dataclass(frozen=True)
class Stopped:
    """From `work` that ended early because it was asked to, with what it has to show."""

    value: object


class WithResult:
    """An outcome other than success that still has a result to pass on."""

    result: object = None

    def carrying(self, result: object) -> Self:
        self.result = result
        return self


class ToolError(WithResult, Failure):
    """A tool's own report of failure, which is passed on whole as the operation's result."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__("tool_error", message)
        self.result = result


class Parsed(NamedTuple):
    """One validated value, in the forms that the tool, Cedar and the receipt take."""

    value: Any
    input: dict[str, Any]
    """As JSON, with defaults and redacted arguments."""
    paths: tuple[str, ...] = ()
    contents: Contents = Contents()


def _nothing_named(call: Call, arguments: Any) -> Iterable[Resource]:
    return ()


def _one_call(call: Call, arguments: Any) -> Usage:
    return ONE_CALL


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A handler reports failure by raising `Failure`; `work` may also raise `OutcomeUnknown`."""

    spec: ToolSpec
    parse: Callable[[dict[str, Any]], Parsed]
    """Raises a Refusal for bad arguments."""
    names: Callable[[Call, Any], Iterable[Resource]] = _nothing_named
    """What the call is about, for Cedar. A Failure raised here is reported only if the call is allowed."""
    cost: Callable[[Call, Any], Usage] = _one_call
    begin: Callable[[Call, Any], object] | None = None
    """Runs in the admitting transaction, and returns the result or `Marker.LATER`, as None does."""
    work: Callable[[Work, Any], Awaitable[object]] | None = None
    """Starts once the admission is on disk."""
    finish: Callable[[Call, Any, Any], object] | None = None
    """Makes the result from what `work` returned, in the outcome's transaction. None keeps it as it is."""
    effect: Literal["none", "resumable", "outside"] = "outside"
    """What `work` does. `none`: it may be dropped or repeated. `resumable`: it watches `stop`, and carries on
    after a restart. `outside`: it is never repeated, and if interrupted its outcome is unknown."""
    answer_within_s: float = 25
    """How long `execute` waits for `work` before it answers `running`."""
    report_within_s: float = 3600
    """For an external tool: how long its caller has to report, after which the outcome is unknown."""
    origin: object = field(default=None)
    """Whatever else, as JSON, makes this the tool that a person approved: an upstream's address, say."""
    shown: dict[str, Any] = field(default_factory=dict)
    """Further fields of its `ToolDescription`. No rule reads them, and no approval rests on them."""
    first_schemas: dict[str, Any] = field(default_factory=dict)
    """For a built-in that has only gained optional fields: those of 0.1.0, so that approvals outlast that."""

    @cached_property
    def definition(self) -> str:
        """Waiting calls and standing approvals store it, so a key that a tool does not use is left out."""
        fields = msgspec.structs.asdict(self.spec) | self.first_schemas
        used = {key: value for key, value in fields.items() if value or key in _FIRST_KEYS}
        return digest([used, self.origin])


def define(
    tool_id: str,
    description: str,
    arguments: type[msgspec.Struct],
    result: type[msgspec.Struct],
    *,
    writes: bool = False,
    discloses: bool = False,
    band: Band | None = None,
    labels: tuple[str, ...] = (),
    camel_case: bool = False,
    **handlers: Any,
) -> Tool:
    """A tool whose arguments and result are msgspec Structs. `handlers` are fields of `Tool`."""
    spellings = {_camel(name): name for name in arguments.__struct_fields__ if camel_case and "_" in name}

    def parse(sent: dict[str, Any]) -> Parsed:
        for other, name in spellings.items():
            if other in sent and name in sent:
                raise invalid(f"{quoted(name)} and {quoted(other)} are one argument", "send only one")
        if spellings:
            sent = {spellings.get(name, name): value for name, value in sent.items()}
        value = convert(sent, arguments, "arguments")
        return Parsed(value, msgspec.json.decode(msgspec.json.encode(value)))

    spec = ToolSpec(
        id=tool_id,
        description=" ".join(inspect.cleandoc(description).split()),
        input_schema=object_schema(arguments),
        output_schema=object_schema(result),
        band=band or ("standard" if writes else "read_only"),
        writes=writes,
        discloses=discloses,
        labels=labels,
    )
    return Tool(spec=spec, parse=parse, **handlers)


@cache
def object_schema(kind: type[msgspec.Struct]) -> dict[str, Any]:
    """The JSON Schema with the object at its root, as MCP clients need, and not behind a `$ref`."""
    whole = msgspec.json.schema(kind)
    definitions = whole["$defs"]
    _state_defaults(msgspec.inspect.type_info(kind), definitions, set())
    schema: dict[str, Any] = definitions.pop(whole["$ref"].rpartition("/")[2])
    return {**schema, "$defs": definitions} if definitions else schema


def _state_defaults(kind: msgspec.inspect.Type, definitions: dict[str, Any], done: set[type]) -> None:
    """msgspec leaves out a default that a factory makes, but agents and rules rely on knowing it."""
    inner = [getattr(kind, name) for name in ("type", "item_type") if hasattr(kind, name)]
    inner += getattr(kind, "types", ())
    if isinstance(kind, msgspec.inspect.StructType) and kind.cls not in done:
        done.add(kind.cls)
        properties = definitions.get(kind.cls.__name__, {}).get("properties", {})
        for member in kind.fields:
            inner.append(member.type)
            if isinstance(member.default_factory, msgspec.StructMeta) and member.encode_name in properties:
                properties[member.encode_name]["default"] = msgspec.to_builtins(member.default_factory())
    for part in inner:
        _state_defaults(part, definitions, done)


def _camel(name: str) -> str:
    return re.sub(r"_(\w)", lambda letter: letter[1].upper(), name)
