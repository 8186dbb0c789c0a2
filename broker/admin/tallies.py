"""The present values of tallies, and the owner's reset of one key."""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import msgspec
from msgspec import Struct
from pydantic import StrictBool, StrictFloat, StrictInt, StrictStr

from broker.admin import targets
from broker.admin.actions import Act, Action
from broker.audit import reading
from broker.config.models import StrictModel
from broker.config.state import read_state
from broker.domain.errors import Failure, nearest, quoted
from broker.domain.facts import Facts
from broker.domain.grants import Person, User
from broker.domain.tallies import Amount, Key, KeyReset
from broker.gate.clock import Clock
from broker.gate.registry import Registry
from broker.policy.counting import argument, input_part, tenant_part, user_part
from broker.policy.engine import Policy
from broker.policy.tallies import PARTIES, PerItem, Tally, covers, field_type
from broker.state.store import Store
from broker.state.tallies import StoredCounter
from broker.workspace import Workspace

USER_TENANT = "user.tenant"
"""With `user`, it names a user who is no person of the workspace."""
_JSON_TYPES: dict[str, Any] = {"Long": int, "decimal": int | float, "Bool": bool}

Written = Mapping[str, Any]
"""A key as people read and write it, such as {"user": "ada"}."""


class KeyValue(Struct):
    key: dict[str, Any] | None
    """None if the record does not say which key it is."""
    value: int | float
    seq: int
    """The receipt that last charged it."""


class TallyValues(Struct):
    name: str
    per: tuple[str, ...]
    window: int | str | None
    keys: int
    """How many are not at zero."""
    values: list[KeyValue]


def present_values(workspace: Workspace, name: str | None, key: Written, limit: int) -> list[TallyValues]:
    """The largest values of each tally in force, whether a host runs or not."""
    with read_state(workspace) as store:
        counters, now = store.tallies.in_force(), Clock().now()
        # The state comes first, so that the record has every receipt that it names.
        values = {definition: counter.values(now) for definition, counter in counters.items()}
        with reading.read_record(workspace, None) as record:
            document = reading.last_policy_document(record.connection)
            policy = Policy.from_document(document) if document else Policy({}, {})
            tallies = [_named(policy, name)] if name else policy.tallies.values()
            shown = []
            for tally in (tally for tally in tallies if tally.definition in counters):
                counter, rows = counters[tally.definition], values[tally.definition]
                if key:
                    slots = set(map(counter.slot, _keys(store, policy, tally, key)))
                    rows = [row for row in rows if row[0] in slots]
                largest = heapq.nlargest(limit, rows, key=lambda row: row[1:])
                calls = reading.admitted_facts(record.connection, [seq for *_, seq in largest])
                written = dict(each for facts in calls for each in _written(store, tally, counter, facts))
                listed = [KeyValue(written.get(slot), _number(value), seq) for slot, value, seq in largest]
                shown.append(TallyValues(tally.name, tally.per_names, tally.window, len(rows), listed))
            return shown


def values_of_grant(
    store: Store, registry: Registry, grant_id: str, now: str
) -> list[tuple[Tally, int | float]]:
    """The tallies that can count the grant's calls, and whose key no call can vary."""
    if not (policy := registry.policy).tallies:
        return []
    chain, counters, found = store.grants.chain(grant_id), store.tallies.in_force(), []
    grant, (link,) = chain[0], store.grants.links(chain[:1])
    user = store.people.as_user(grant.on_behalf_of) if grant.on_behalf_of else None
    groups = {tool: policy.actions[tool].groups for tool in grant.capabilities if tool in policy.actions}
    added = [rule.label for rule in policy.rules if rule.label]
    for tally in policy.tallies.values():
        varies = tally.reads_input_key or (not user and {"user", "tenant"} & set(tally.per_names))
        if not varies and any(covers(tally.tools, tool, groups[tool], added) for tool in groups):
            counter, key = counters[tally.definition], registry.counting.key(tally, link, user, [])
            found.append((tally, _number(counter.value(counter.slot(key), now))))
    return found


def _number(amount: Amount) -> int | float:
    return int(amount) if amount == int(amount) else float(amount)


def _named(policy: Policy, name: str) -> Tally:
    if name not in policy.tallies:
        hint = "define it in policies/tallies.toml, and run `broker policy reload`"
        message = f"no tally {quoted(name)} is in force"
        raise Failure("unknown_tally", message, nearest(name, policy.tallies) if policy.tallies else hint)
    return policy.tallies[name]


def _written(
    store: Store, tally: Tally, counter: StoredCounter, facts: Facts
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each slot that the call may have charged, with its key. People may have come and gone since."""
    user = facts.user
    users: list[tuple[str, dict[str, Any]]] = [("", {"user": ""})]
    if user:
        person = store.people.matching(user) or Person(name=user.id)
        stranger = {"user": user.id} | ({USER_TENANT: user.tenant} if user.tenant else {})
        users = [(user_part(person), {"user": person.name}), (user_part(user), stranger)]
    for link, as_user in product(facts.chain, users):
        grant, fields = link.grant, iter(tally.key_fields(facts.tool))
        parties = {
            "client": (grant.client_id, {"client": _client_name(store, grant.client_id)}),
            "grant": (grant.grant_id, {"grant": grant.grant_id}),
            "user": as_user,
            "tenant": (tenant_part(user.tenant if user else None), {"tenant": user.tenant if user else ""}),
        }
        key: list[str] = []
        written: dict[str, Any] = {}
        for name in tally.per_names:
            value = None if name in PARTIES else argument(facts, next(fields))
            part, words = parties.get(name) or (input_part(value), {name: value})
            key.append(part)
            written |= words
        yield counter.slot(tuple(key)), written


def _client_name(store: Store, client_id: str) -> str:
    """Its id, if the name is another's too."""
    name = store.clients[client_id].name
    return name if sum(client.name == name for client in store.clients.all()) == 1 else client_id


def _keys(store: Store, policy: Policy, tally: Tally, written: Written) -> list[Key]:
    """Each key that `written` can mean."""
    left = dict(written)
    tenant = str(left.pop(USER_TENANT, "")) if "user" in tally.per_names else ""
    form = " ".join(f"--key {name}=…" for name in tally.per_names) or "no --key"
    hint = f"the tally {quoted(tally.name)} takes {form}"
    given = {}
    for item, name in zip(tally.per, tally.per_names, strict=True):
        if not (spellings := [each for each in _spellings(item) if each in left]):
            raise Failure("invalid_key", f"the key lacks {quoted(name)}", hint)
        given[name] = left.pop(spellings[0])
    for name in left:
        raise Failure("invalid_key", f"the key has no part {quoted(name)}", hint)
    choices = [
        _party_parts(store, name, str(given[name]), tenant)
        if name in PARTIES
        else _input_parts(policy, item, given[name])
        for item, name in zip(tally.per, tally.per_names, strict=True)
    ]
    return list(product(*choices))


def _spellings(item: PerItem) -> list[str]:
    return [item] if isinstance(item, str) else sorted(set(item.values()))


def _party_parts(store: Store, party: str, text: str, tenant: str) -> list[str]:
    if party == "client":
        clients = store.clients.all()
        if not (ids := [c.client_id for c in clients if text == c.name or text.lower() == c.client_id]):
            hint = nearest(text, {client.name for client in clients})
            raise Failure("unknown_client", f"there is no client {quoted(text)}", hint)
        return ids
    if party == "grant":
        return [text.lower()]
    if party == "tenant":
        return [tenant_part(text), tenant_part(None)] if not text else [tenant_part(text)]
    if not text:
        return [user_part(None)]
    stranger = user_part(User(id=text, tenant=tenant))
    return [stranger] if tenant else [user_part(store.people.find(text) or Person(name=text)), stranger]


def _input_parts(policy: Policy, item: PerItem, value: object) -> list[str]:
    """Text is read as the type that the tools declare for the argument."""
    if not isinstance(value, str):
        return [input_part(value)]
    fields = dict.fromkeys(policy.actions, item) if isinstance(item, str) else item
    kinds = {
        found.kind for tool, field in fields.items() if (found := field_type(policy.actions, tool, field))
    }
    values: list[object] = [value] if "String" in kinds else []
    for kind in sorted(kinds & _JSON_TYPES.keys()):
        with suppress(msgspec.DecodeError):
            values.append(msgspec.json.decode(value, type=_JSON_TYPES[kind]))
    if not values:
        message = f"{quoted(value)} is not of the type of {quoted(_spellings(item)[0])}"
        raise Failure("invalid_key", message, "write it as `broker policy tallies` shows it")
    return list(dict.fromkeys(map(input_part, values)))


class ResetTally(StrictModel):
    tally: str
    key: dict[str, StrictStr | StrictBool | StrictInt | StrictFloat] = {}
    """A value for each item of the tally's `per`, such as {"user": "ada", "input.order_id": 7}."""


def reset_tally(act: Act, arguments: ResetTally) -> object:
    """Set one key of a tally back to zero."""
    policy = act.gate.registry.policy
    tally = _named(policy, arguments.tally)
    counter = act.store.tallies.in_force()[tally.definition]
    keys = _keys(act.store, policy, tally, arguments.key)
    charged = {key: value for key in keys if (value := counter.value(counter.slot(key), act.now))}
    if not charged:
        hint = f"`broker policy tallies {tally.name}` lists the keys that are not"
        raise Failure("nothing_to_reset", f"this key of {quoted(tally.name)} is at zero", hint)
    if "client" in tally.per_names and len({key[tally.per_names.index("client")] for key in charged}) > 1:
        raise Failure("invalid_key", "several clients have that name", "name one by its id")
    key, value = next(iter(charged.items()))
    act.detail.key_reset = KeyReset(tally.name, tally.per_names, key)
    return {"tally": tally.name, "key": arguments.key, "was": _number(value)}


RESET_TALLY = Action("reset_tally", ResetTally, reset_tally, target=targets.tally)
