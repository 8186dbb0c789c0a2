"""Tools that run in the agent: `[external."DOMAIN.NAME"]` and `[coding_agent]` in broker.toml."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from broker.config.models import StrictModel
from broker.config.upstreams import FieldType, Seconds, UpstreamTool
from broker.domain.errors import nearest, quoted
from broker.domain.tools import BUILTIN_DOMAINS


class CodingAgent(StrictModel):
    timeout_s: Seconds = 3600
    """A call that is not reported by then has an unknown outcome."""


class ExternalTool(UpstreamTool):
    description: str = ""
    arguments: dict[str, FieldType | Literal["object"]] = {}
    """The type of each argument."""
    optional: tuple[str, ...] = ()
    """The arguments that may be left out, or be null."""
    input_schema: dict[str, Any] | None = Field(None, alias="schema")
    """A JSON Schema, in place of `arguments`."""
    timeout_s: Seconds = 3600
    """A call that is not reported by then has an unknown outcome."""

    @model_validator(mode="after")
    def _one_declaration(self) -> Self:
        if self.arguments and self.input_schema:
            raise ValueError("give either `arguments` or `schema`")
        for name in set(self.optional) - self.arguments.keys():
            hint = nearest(name, self.arguments)
            raise ValueError(f"`optional` names {quoted(name)}, which is not in `arguments` ({hint})")
        return self


def _by_id(tables: Any) -> Any:
    """To TOML, `[external.billing.refund]` is a table inside a table."""
    if not isinstance(tables, dict):
        return tables
    flat: dict[str, Any] = {}
    for name, table in tables.items():
        nested = "." not in name and isinstance(table, dict) and all(type(t) is dict for t in table.values())
        found = (
            {f"{name}.{tool}": part for tool, part in table.items()} if nested and table else {name: table}
        )
        for tool_id in found:
            if not re.fullmatch(r"[a-z0-9-]{1,40}\.[A-Za-z0-9_.-]{1,128}", tool_id):
                raise ValueError(f"{quoted(tool_id)} is not an id such as `billing.refund`")
            if tool_id.partition(".")[0] in BUILTIN_DOMAINS:
                raise ValueError(f"{quoted(tool_id)} is in a built-in domain")
            if tool_id in flat:
                raise ValueError(f"{quoted(tool_id)} is given twice")
        flat |= found
    return flat


ExternalTools = Annotated[dict[str, ExternalTool], BeforeValidator(_by_id)]
