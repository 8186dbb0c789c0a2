"""A rule's `@message` and `@hint`, with the figures of one call filled in."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from broker.domain.errors import quoted
from broker.domain.facts import Rule
from broker.domain.grants import Limits, Usage, remaining
from broker.policy.request import CedarRequest
from broker.policy.rules import SourceRule

PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.-]*)\}")
NAMES = (
    *("tool", "path", "task", "client", "now", "expires_at", "user.id", "user.tenant"),
    *("url.scheme", "url.host", "url.port", "url.path", "email.address", "email.domain"),
    *("sql.kinds", "sql.tables", "sql.functions", "command.program", "command.line"),
    *("found", "unreadable", "labels"),
    *(f"{whole}.{figure}" for whole in ("used", "cost") for figure in Usage.__struct_fields__),
    *(f"{whole}.{figure}" for whole in ("limits", "remaining") for figure in Limits.__struct_fields__),
)
"""Every placeholder but `input.ARGUMENT` and `tally.NAME`. None gives a record's id."""


def describe(rule: SourceRule, request: CedarRequest, mask: Callable[[Any, Iterable[str]], Any]) -> Rule:
    """What was found in the arguments is masked before it is cut short, since messages are recorded."""
    facts, link, resource = request.facts, request.link, request.resource
    values = {
        "tool": facts.tool,
        "path": request.path,
        "task": resource.id if resource.type == "Task" else resource.task,
        "client": link.grant.client_name,
        "now": facts.now,
        "expires_at": link.grant.expires_at,
        "user": facts.user,
        "used": link.used,
        "cost": facts.cost,
        "limits": link.grant.limits,
        "remaining": remaining([(link.grant.limits, link.used)]),
        "input": facts.input,
        "url": request.url,
        "email": request.email,
        "sql": request.sql,
        "command": request.command,
        "found": facts.found,
        "unreadable": facts.unreadable,
        "labels": facts.labels,
        "tally": {name: _plain_number(value) for name, value in link.tally.items()},
    }

    def fill(placeholder: re.Match[str]) -> str:
        value: Any = values
        for step in placeholder[1].split("."):
            value = value.get(step) if isinstance(value, dict) else getattr(value, step, None)
        if value is None:
            return "none"
        if isinstance(value, tuple):
            value = ", ".join(value) or "none"
        if facts.found:
            value = mask(value, facts.found)
        return quoted(value if isinstance(value, str) else msgspec.json.encode(value).decode(), 200)[1:-1]

    verb = "needs approval under" if rule.approver else "is forbidden by"
    message = PLACEHOLDER.sub(fill, rule.message or "") or f"this {facts.action} {verb} the rule `{rule.id}`"
    if link is not facts.chain[0]:
        message += f" (for the ancestor grant {link.grant.grant_id})"
    return Rule(rule.id, message, rule.hint and PLACEHOLDER.sub(fill, rule.hint), rule.approver, rule.quorum)


def _plain_number(value: int | str) -> int | str:
    return value.rstrip("0").rstrip(".") if isinstance(value, str) else value
