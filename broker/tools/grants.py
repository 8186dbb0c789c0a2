"""grants.delegate: an agent hands part of its grant to another client.

Every later call under the sub-grant is decided, and charged, for each ancestor too. So the checks here do
not guard anything alone: they tell the agent now what would otherwise be denied later.
"""

from typing import Annotated
from uuid import UUID, uuid4

from msgspec import Meta, Struct

from broker.domain.bounds import MAX_GRANT_S
from broker.domain.errors import Failure, quoted
from broker.domain.facts import Resource
from broker.domain.grants import MAX_COUNT, Grant, Limits
from broker.domain.times import from_text, to_text
from broker.gate.call import Call
from broker.gate.tool import define
from broker.tools.experiments import Arguments, Handle

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Names = Annotated[tuple[Annotated[str, Meta(max_length=256)], ...], Meta(max_length=2000)]


class SubLimits(Arguments, kw_only=True):
    """What the sub-grant spends also comes out of this grant's budget."""

    tool_calls: Count
    transmission_bytes: Count = 0
    simulation_runs: Count = 0


class SubTerms(Arguments, kw_only=True):
    capabilities: Names = ()
    resources: Annotated[tuple[Handle, ...], Meta(max_length=100)] = ()
    tasks: Names = ()
    duration_seconds: Annotated[
        int, Meta(ge=1, le=MAX_GRANT_S, description="It ends with this grant at latest")
    ]
    transmission: bool = False
    limits: SubLimits
    delegates: Annotated[tuple[UUID, ...], Meta(max_length=2000)] = ()


class Delegate(Arguments, kw_only=True):
    client_id: UUID
    policy: SubTerms


class Delegated(Struct):
    grant_id: str
    expires_at: str
    handles: Annotated[dict[str, str], Meta(description="The recipient's handle for each of `resources`")]


def _names(call: Call, arguments: Delegate) -> list[Resource]:
    return [call.record(handle).resource for handle in dict.fromkeys(arguments.policy.resources)]


def _tools(patterns: Names, parent: Grant) -> tuple[str, ...]:
    """`git.*` is the parent's tools of that domain. What matches none is kept, and reported as wider."""
    tools: list[str] = []
    for pattern in dict.fromkeys(patterns):
        domain = parent.capabilities if pattern.endswith(".*") else ()
        tools += [tool for tool in domain if tool.startswith(pattern[:-1])] or [pattern]
    return tuple(dict.fromkeys(tools))


def _require_narrower(child: Grant, parent: Grant, duration_s: int) -> None:
    wider = [
        f"{quoted(name)} in `{field}`"
        for field in ("capabilities", "tasks", "delegates")
        for name in getattr(child, field)
        if name not in getattr(parent, field)
    ]
    if child.transmission and not parent.transmission:
        wider.append("`transmission`")
    if duration_s * 1000 > from_text(parent.expires_at) - from_text(parent.created_at):
        wider.append(f"a `duration_seconds` of {duration_s}")
    if wider:
        message = f"a sub-grant can only narrow, and this grant does not have {', '.join(wider[:10])}"
        raise Failure("not_narrower", message, f"ask for less; this grant ends at {parent.expires_at}")


def _delegate(call: Call, arguments: Delegate) -> Delegated:
    parent, terms, records = call.grant, arguments.policy, call.store.records
    recipient = call.store.clients.get(str(arguments.client_id))
    if recipient is None or recipient.revoked:
        raise Failure("unknown_client", f"{quoted(arguments.client_id)} is not an enrolled client")
    if len(call.chain) > (depth := call.bounds.delegation_depth):
        raise Failure("too_deep", f"sub-grants go {depth} levels deep at most", "ask the owner for a grant")
    shared = {handle: call.record(handle) for handle in terms.resources}
    child = Grant(
        grant_id=str(uuid4()),
        client_id=recipient.client_id,
        parent_id=parent.grant_id,
        capabilities=_tools(terms.capabilities, parent),
        tasks=tuple(dict.fromkeys(terms.tasks)),
        resources=tuple(record.record_id for record in shared.values()),
        transmission=terms.transmission,
        limits=Limits(terms.limits.tool_calls, terms.limits.transmission_bytes, terms.limits.simulation_runs),
        delegates=tuple(dict.fromkeys(map(str, terms.delegates))),
        on_behalf_of=parent.on_behalf_of,
        require_user=parent.require_user,
        created_at=call.now,
        expires_at=min(parent.expires_at, to_text(from_text(call.now) + terms.duration_seconds * 1000)),
    )
    _require_narrower(child, parent, terms.duration_seconds)
    call.store.grants.add(child)
    call.detail.grant = child
    handles = {h: records.handle(recipient.client_id, r.record_id, r.kind) for h, r in shared.items()}
    return Delegated(child.grant_id, child.expires_at, handles)


DELEGATE = define(
    "grants.delegate",
    """Hand part of this grant to a client that the owner listed in its `delegates`. The sub-grant can only be
    narrower, spends from this grant's budget, and ends with it.""",
    Delegate,
    Delegated,
    writes=True,
    names=_names,
    begin=_delegate,
)
