"""Why a call got its decision, and what a grant can do. Data, for the command line and the pages alike."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

import cedarpy
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from broker.arguments.cedar_types import InvalidFact
from broker.config.models import validate
from broker.domain.errors import invalid, quoted
from broker.domain.facts import WORKSPACE, ChainedGrant, Decision, Facts, GrantFacts, Resource, Rule, Verdict
from broker.domain.grants import User
from broker.domain.receipts import Detail
from broker.domain.tools import BUILTIN_DOMAINS, Catalog, ToolSpec
from broker.policy.engine import NO_PERMIT, Policy
from broker.policy.expressions import FALSE, TRUE, Expr, reads, simplify
from broker.policy.messages import describe
from broker.policy.request import (
    CedarRequest,
    Json,
    client_entity,
    requests,
    resource_entity,
    uid,
    whole_context,
)
from broker.policy.rules import OVERRIDES, SHIPPED, SourceRule
from broker.policy.schema import RELEASE, literal
from broker.policy.tallies import covers
from broker.review.assumptions import assumptions, looked_up, misfit
from broker.review.imagined import ImaginedCall, imagine, least_cost, tool_named
from broker.review.recorded import DECLARED_BY
from broker.review.rehearsal import Live, counting_for, rehearse

MAX_REQUESTS = 50


class AppliedRule(Struct, frozen=True, kw_only=True):
    id: str
    message: str
    hint: str | None = None
    approver: str | None = None
    quorum: int = 0
    shadow: bool = False
    file: str | None = None
    line: int | None = None
    source: str | None = None


class ShownRequest(Struct, frozen=True, kw_only=True):
    """One question put to Cedar. `facts` has each name that a rule can read, and its value as text."""

    facts: dict[str, str]
    decision: Decision
    rules: tuple[str, ...]


class Explanation(Struct, frozen=True, kw_only=True):
    action: str
    tool: str
    decision: Decision
    rules: list[AppliedRule]
    errors: tuple[str, ...]
    requests: list[ShownRequest]
    """One for each grant, resource, path, URL, address, text of SQL and command, up to MAX_REQUESTS."""
    facts: Facts
    remarks: tuple[str, ...] = ()
    """In words: the tallies, labels and findings of the scan, what was masked, and when to try again."""
    assumed: tuple[str, ...] = ()
    """For an imagined call: where the gate could decide otherwise."""


class Outlook(Struct, frozen=True, kw_only=True):
    tool: str
    outlook: Literal["allowed", "denied", "gated", "depends"]
    rules: tuple[str, ...]
    """The rules that apply whatever the arguments."""
    depends_on: tuple[str, ...]
    """The rules that apply to some calls, or to some results."""
    tally: dict[str, int | str] = {}
    """The present values of the tallies that rules read, but for those kept by an argument."""


def effect_in_words(rule: SourceRule) -> str:
    if rule.approver:
        return f"approval by {f'{rule.quorum} of ' if rule.quorum else ''}{rule.approver}"
    if rule.masks:
        return f"masks {', '.join(rule.masks)}"
    return f"adds the label {rule.label}" if rule.label else rule.effect


def imagined_facts(
    table: Mapping[str, Any], catalog: Catalog, chain: tuple[ChainedGrant, ...] | None = None
) -> Facts:
    """The facts of a call written as in a policy test, before any rule completes them. Raises Refusal."""
    return imagine(validate(ImaginedCall, table), catalog, chain).facts


def explain_imagined(
    policy: Policy,
    catalog: Catalog,
    table: Mapping[str, Any],
    live: Live | None = None,
    most_requests: int | None = None,
) -> Explanation:
    """A call written as in a policy test, under a real grant if one is given. Raises Refusal."""
    call = validate(ImaginedCall, table)
    tool = tool_named(call.tool, catalog)
    if call.action == "call":
        facts = imagine(call, catalog, live.chain if live else None).facts
        if most_requests and len(_each_request(facts)) > most_requests:
            raise invalid("this call names too many grants and paths", "use `broker policy explain`")
        if why := misfit(call, tool):
            return Explanation(
                action="call",
                tool=tool.id,
                decision="deny",
                rules=[],
                errors=(why,),
                requests=[],
                facts=facts,
            )
    if live:
        call, live = looked_up(call, tool, live)
    played = rehearse(policy, catalog, call, live=live)
    explanation = explain(policy, played.facts, Detail(masked=played.masked, masked_by=played.masked_by))
    remarks = [*explanation.remarks, *(uncounted(policy, live) if live else ())]
    if played.masked and played.result and explanation.decision == "allow":
        remarks.append(f"the agent would get {quoted(played.result.decode(), 400)}")
    if played.retry_at:
        remarks.append(f"the same call could pass at {played.retry_at}")
    return replace(explanation, remarks=tuple(remarks), assumed=tuple(assumptions(call, tool, live)))


def uncounted(policy: Policy, live: Live) -> Iterator[str]:
    for name, tally in policy.tallies.items():
        if tally.definition not in live.counters:
            yield f"the tally {name} is not in force as it is defined here, so earlier calls are not counted"


def _remarks(policy: Policy, facts: Facts, detail: Detail | None) -> Iterator[str]:
    for level, link in enumerate(facts.chain):
        if values := ", ".join(f"{name} = {value}" for name, value in link.tally.items()):
            yield f"tallies{f' of the ancestor grant {link.grant.grant_id}' if level else ''}: {values}"
    if facts.labels:
        added = "".join(f"; {rule.id} adds {rule.label}" for rule in policy.label_rules(facts)[0])
        yield f"labels: {', '.join(facts.labels)}{added}"
    if detail and detail.masked and facts.action == "call":
        yield f"masked in the record, but not when the call was decided: {', '.join(detail.masked)}"
    elif detail and detail.masked:
        yield f"masked by {', '.join(detail.masked_by)}, and then decided again: {', '.join(detail.masked)}"
    if facts.found is not None:
        yield f"found by the scan: {', '.join(facts.found) or 'nothing'}"
    if facts.unreadable:
        yield f"unreadable: {', '.join(facts.unreadable)}"


def _each_request(facts: Facts) -> list[CedarRequest]:
    try:
        return list(requests(facts, None))
    except InvalidFact:
        return []  # There are too many, and the verdict's errors say so.


def explain(policy: Policy, facts: Facts, detail: Detail | None = None) -> Explanation:
    """`detail` is that of the decision's receipt."""
    verdict = policy.decide(facts)
    shown: list[ShownRequest] = []
    shadowed: dict[str, Rule] = {}
    for asked in _each_request(facts):
        items: dict[str, Any] = {"urls": asked.url, "emails": asked.email, "sql": asked.sql}
        file = asked.file and replace(asked.file, command=None)
        items |= {"paths": None if file else asked.path, "commands": asked.command, "files": file}
        alone: dict[str, Any] = {name: (item,) if item else () for name, item in items.items()}
        one = replace(facts, chain=(asked.link,), resources=(asked.resource,), **alone)
        answer = policy.decide(one)
        for rule in filter(None, map(policy.rule, answer.shadow)):
            shadowed.setdefault(rule.id, describe(rule, asked, policy.masked))
        if len(shown) < MAX_REQUESTS:
            shown += _request(policy, one, answer)
    return Explanation(
        action=facts.action,
        tool=facts.tool,
        decision=verdict.decision,
        rules=[_applied(policy, rule) for rule in (*verdict.rules, *shadowed.values())],
        errors=verdict.errors,
        requests=shown,
        facts=facts,
        remarks=tuple(_remarks(policy, facts, detail)),
    )


def _applied(policy: Policy, rule: Rule) -> AppliedRule:
    applied = AppliedRule(
        id=rule.id, message=rule.message, hint=rule.hint, approver=rule.approver, quorum=rule.quorum
    )
    if found := policy.rule(rule.id):
        return replace(applied, shadow=found.shadow, file=found.file, line=found.line, source=found.source)
    return applied


def _request(policy: Policy, facts: Facts, verdict: Verdict) -> Iterator[ShownRequest]:
    (link,), (resource,) = facts.chain, facts.resources
    try:
        context = whole_context(next(requests(facts, policy.arguments(facts))))
    except InvalidFact:
        return  # Cedar was never asked, and the verdict's errors say why.
    action = facts.tool if facts.action == "call" else RELEASE
    groups = ", ".join(
        f"Action::{literal(group)}" for group in policy.situation(facts.action, facts.tool).groups or ()
    )
    seen = {
        "principal": f"Client::{literal(link.grant.client_id)}",
        **_flattened("principal", client_entity(link.grant)["attrs"]),
        "action": f"Action::{literal(action)}" + (f" in [{groups}]" if groups else ""),
        "resource": f"{resource.type}::{literal(resource.id)}",
        **_flattened("resource", resource_entity(resource)["attrs"]),
        **_flattened("context", context),
    }
    yield ShownRequest(facts=seen, decision=verdict.decision, rules=verdict.rule_ids)


def _flattened(prefix: str, record: Json) -> dict[str, str]:
    lines: dict[str, str] = {}
    for name, value in record.items():
        if (
            isinstance(value, dict)
            and "__extn" not in value
            and any(type(item) is not int for item in value.values())
        ):
            lines |= _flattened(f"{prefix}.{name}", value)
        else:
            lines[f"{prefix}.{name}"] = _cedar_text(value)
    return lines


def _cedar_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_cedar_text, value)) + "]"
    if not isinstance(value, dict):
        return msgspec.json.encode(value).decode()
    if "__extn" in value:
        return '{fn}("{arg}")'.format(**value["__extn"])
    return "{" + ", ".join(f"{name}: {_cedar_text(item)}" for name, item in value.items()) + "}"


def explain_grant(
    policy: Policy,
    catalog: Catalog,
    chain: tuple[ChainedGrant, ...],
    now: str,
    *,
    user: User | None = None,
    seen: tuple[str, ...] = (),
    live: Live | None = None,
) -> list[Outlook]:
    """Each tool's outlook at `now`, for a client that is present and stays within the grant's own scope."""
    counting, counters = counting_for(policy, live or Live(chain))
    present = {
        name: counting.rounded(tally, counters[name].value(counters[name].slot(key), now))
        for name, tally in policy.tallies.items()
        if not tally.reads_input_key
        for key in [counting.key(tally, chain[0], user, [])]
    }
    outlooks = []
    for tool in sorted(catalog.tools, key=lambda tool: tool.id):
        facts = Facts(
            action="call",
            tool=tool.id,
            now=now,
            chain=chain,
            present=True,
            cost=least_cost(tool, {}),
            user=user,
            seen=seen,
            labels=tool.labels,
        )
        read = policy.needs("call", tool.id).tallies | policy.needs(RELEASE, tool.id).tallies
        values = {name: value for name, value in present.items() if name in read}
        outlooks.append(replace(_outlook(policy, tool, counting.read(facts)), tally=values))
    return outlooks


def _open_facts(policy: Policy, tool: ToolSpec, facts: Facts) -> Iterator[str]:
    """The parsed, scanned and counted facts that cannot be known without the call."""
    action, at_call = policy.actions[tool.id], facts.action == "call"
    for fact, key in DECLARED_BY.items():
        if at_call and key in action.parsed:
            yield from (f"context.{fact}", "context.unreadable")
    if policy.needs(facts.action, tool.id).scan:
        yield from ("context.found", "context.unreadable")
    situation = policy.situation("call", tool.id)
    if added := [rule.label for rule in policy.rules if rule.label and rule.covers(situation)]:
        yield "context.labels"
    for name, tally in policy.tallies.items():
        by_label = any(f"label:{label}" in tally.tools + tally.reset_by for label in added)
        sums = tally.sum and covers(tally.tools, tool.id, action.groups)
        by_user = facts.chain[0].grant.require_user and {"user", "tenant"} & set(tally.per_names)
        if not at_call or tally.reads_input_key or by_label or sums or by_user:
            yield f"context.tally.{name}"


def _outlook(policy: Policy, tool: ToolSpec, facts: Facts) -> Outlook:
    certain: dict[str, SourceRule] = {}
    possible: dict[str, SourceRule] = {}
    unpermitted = False
    for link in facts.chain:
        permitted = False
        for rule, left in _remainders(policy, tool, facts, link):
            if rule.effect == "permit":
                permitted = True
            else:
                (certain if left == TRUE else possible)[rule.id] = rule
        unpermitted |= not permitted
        release = replace(facts, action="release", cost=least_cost(tool, None))
        for rule, _ in _remainders(policy, tool, release, link):
            if rule.effect == "forbid":
                possible[rule.id] = rule
    names = tuple(certain) + (NO_PERMIT.id,) * unpermitted
    if unpermitted or not all(rule.approver for rule in certain.values()):
        return Outlook(tool=tool.id, outlook="denied", rules=names, depends_on=())
    return Outlook(
        tool=tool.id,
        outlook="gated" if certain else "depends" if possible else "allowed",
        rules=names,
        depends_on=tuple(name for name in possible if name not in certain),
    )


def _remainders(
    policy: Policy, tool: ToolSpec, facts: Facts, link: ChainedGrant
) -> Iterator[tuple[SourceRule, Expr]]:
    """Each live rule that may apply, less every test that Cedar can already answer."""
    has_path = None if (tool.paths or tool.commands) and facts.action == "call" else False
    builtin = tool.domain in BUILTIN_DOMAINS
    unknown = {"action", "context.input", *_open_facts(policy, tool, facts)}
    if has_path is None:
        unknown |= {"context.path", "context.path_in_workspace", "context.path_above_workspace"}
    if has_path is None and tool.commands:
        unknown.add("context.path_written")
    if link.grant.require_user:
        unknown.add("context.user")
    # The shipped guards are judged on the least call, in a task of the grant if it has one.
    # For the reviewer's own rules, the resource and the cost stay open.
    open_to_own_rules = {"resource"} if builtin else set()
    if facts.action == RELEASE or tool.domain == "simulation":
        open_to_own_rules.add("context.cost")
    tasks = set(link.grant.tasks).intersection(*(other.grant.tasks for other in facts.chain))
    names_task = builtin and "task" in policy.actions[tool.id].input.required
    resource = Resource("Task", min(tasks, default="")) if names_task else WORKSPACE
    context = whole_context(CedarRequest(facts, None, link))
    any_resource = policy.situation(facts.action, tool.id, None, has_path)
    for rule in policy.rules:
        if rule.shadow or rule.label or not rule.covers(any_resource):
            continue
        hidden = unknown if rule.file.startswith((SHIPPED, OVERRIDES)) else unknown | open_to_own_rules
        situation = replace(any_resource, resource_type=None if "resource" in hidden else resource.type)
        left = simplify(rule.condition, situation.oracle, keep_errors=False)
        left = simplify(left, partial(_known, hidden, context, link.grant, resource), keep_errors=False)
        if left != FALSE:
            yield rule, left


def _known(hidden: set[str], context: Json, grant: GrantFacts, resource: Resource, test: Expr) -> bool | None:
    paths = list(reads(test))
    if not paths or any(".".join(path[:steps]) in hidden for path in paths for steps in (1, 2, 3)):
        return None
    # Given only what it reads, a test is the same question for most tools.
    read = {
        name: value for name, value in context.items() if any(path[:2] == ("context", name) for path in paths)
    }
    return _ask_cedar(msgspec.json.encode(test), msgspec.json.encode(read), grant, resource)


@lru_cache(maxsize=4096)
def _ask_cedar(test: bytes, context: bytes, grant: GrantFacts, resource: Resource) -> bool | None:
    """None if `test` is not true or false, such as a number."""
    head = {variable: {"op": "All"} for variable in ("principal", "action", "resource")}
    permit = {"effect": "permit", **head, "conditions": [{"kind": "when", "body": msgspec.Raw(test)}]}
    document = {"staticPolicies": {"test": permit}, "templates": {}, "templateLinks": []}
    principal, target = client_entity(grant), resource_entity(resource)
    answer = cedarpy.is_authorized(
        {
            "principal": principal["uid"],
            "action": uid("Action", RELEASE),
            "resource": target["uid"],
            "context": context.decode(),
        },
        cedarpy.PolicySet.from_json_str(msgspec.json.encode(document).decode()),
        [principal, target],
    )
    return None if answer.diagnostics.errors else answer.allowed
