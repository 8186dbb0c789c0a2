"""The plain way to ask Cedar: the rules' own text, the whole context, and the schema.

It is slow, and shares none of the rewriting in slices.py, so `verify --deep` and the tests use it to check
that file. Old receipts are asked under today's schema: a fact that is added to the context must have a
default in `Facts`, or be optional in the schema.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

import cedarpy

from broker.policy.request import (
    Answer,
    CedarRequest,
    Diagnostics,
    client_entity,
    extension,
    resource_entity,
    uid,
    whole_context,
)
from broker.policy.rules import SourceRule
from broker.policy.schema import RELEASE, Actions, TallyTypes, schema_text

MAX_ENTITY_SETS = 256

_schema = lru_cache(maxsize=8)(cedarpy.Schema.from_str)
_entities = lru_cache(maxsize=MAX_ENTITY_SETS)(cedarpy.Entities.from_json_str)


class Plain:
    def __init__(self, rules: Sequence[SourceRule], actions: Actions, tallies: TallyTypes) -> None:
        self._rules = cedarpy.PolicySet.from_str("\n".join(rule.source for rule in rules))
        # Cedar names the rules of a text by their position.
        self._ids = {f"policy{index}": rule.id for index, rule in enumerate(rules)}
        self._schema = _schema(schema_text(actions, tallies))
        # The schema wants every tally, and the facts hold only those that the tool's rules read.
        self._unread = {
            name: 0 if kind == "Long" else extension("decimal", "0.0") for name, kind in tallies.items()
        }

    def ask(self, request: CedarRequest) -> Answer:
        client, resource = client_entity(request.link.grant), resource_entity(request.resource)
        context = whole_context(request)
        asked = {
            "principal": client["uid"],
            "action": uid("Action", RELEASE if request.facts.action == RELEASE else request.facts.tool),
            "resource": resource["uid"],
            "context": context | {"tally": self._unread | context["tally"]},
        }
        entities = _entities(json.dumps([client, resource]), self._schema)
        result = cedarpy.is_authorized(asked, self._rules, entities, self._schema)
        reasons = [self._ids[name] for name in result.diagnostics.reasons]
        errors = [
            re.sub(r"(?<=policy `)policy\d+", lambda name: self._ids[name[0]], error, count=1)
            for error in result.diagnostics.errors
        ]
        return Answer(result.decision.value, Diagnostics(reasons, errors))
