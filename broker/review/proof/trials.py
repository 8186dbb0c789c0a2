"""Has Cedar decide an example, through the plain twin and just as a policy test would."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from broker.arguments.schemas import Arguments
from broker.config.models import validate
from broker.domain.errors import BrokerError, Refusal
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.patterns import BUILT_IN_KINDS
from broker.policy.plain import Plain
from broker.policy.request import Answer, CedarRequest
from broker.policy.rules import SourceRule
from broker.policy.schema import Actions, TallyTypes
from broker.policy.slices import situation_of
from broker.review.imagined import ImaginedCall
from broker.review.proof.examples import Example, Writer
from broker.review.rehearsal import Rehearsal, rehearse

NO_EXAMPLE = "the solver cannot rule it out, and found no example that Cedar confirms"


class Trial(NamedTuple):
    example: Example
    outcomes: list[Rehearsal]
    """One for each set of rules."""


class _PlainByTool:
    """Hands the plain twin the rules whose head names the tool, since it reads all of them each time."""

    def __init__(self, rules: Sequence[SourceRule], actions: Actions, tallies: TallyTypes) -> None:
        self._rules, self._actions, self._tallies = rules, actions, tallies
        self._twin = cache(self._make_twin)

    def _make_twin(self, action: str, tool: str | None) -> Plain:
        situation = situation_of(self._actions, action, tool or "")
        rules = [rule for rule in self._rules if rule.covers(situation)]
        named = {situation.action}.union(*(rule.actions for rule in rules)) & self._actions.keys()
        return Plain(rules, {name: self._actions[name] for name in sorted(named)}, self._tallies)

    def ask(self, request: CedarRequest) -> Answer:
        facts = request.facts
        return self._twin(facts.action, facts.tool if facts.action == "call" else None).ask(request)


def as_written(policy: Policy) -> Policy:
    return Policy(policy.files, policy.actions, _PlainByTool)


def trials(writer: Writer, tool: ToolSpec, policies: Sequence[Policy]) -> Iterator[Trial]:
    """Each way to write the solver's values that a policy test takes."""
    for example in (writer.example(), writer.example(as_written=True)):
        if found := trial(example, tool, policies):
            yield found


def trial(example: Example, tool: ToolSpec, policies: Sequence[Policy]) -> Trial | None:
    catalog = Catalog(tools=(tool,))
    with suppress(BrokerError):
        call = validate(ImaginedCall, example | {"lenient": True})
        outcomes = [rehearse(policy, catalog, call) for policy in policies]
        lenient = "text" in call.unreadable or any(
            call.tally.keys() - policy.tallies.keys()
            or set(call.found) - {*BUILT_IN_KINDS, *policy.patterns}
            or set(outcome.verdict.errors) - set(outcome.tally_faults)
            for policy, outcome in zip(policies, outcomes, strict=True)
        )
        return Trial(example | {"lenient": True} if lenient else example, outcomes)
    return None


def caveat(example: Example, tool: ToolSpec) -> str | None:
    """The proof does not read every keyword of a schema, such as `pattern`."""
    try:
        if "action" not in example:
            Arguments(tool.input_schema).parse(example.get("arguments", {}))
    except Refusal as refusal:
        return f"the tool's schema refuses these very arguments: {refusal.message}"
    return None
