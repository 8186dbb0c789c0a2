"""The real gate and the model take the same steps, and must agree after each."""

import asyncio
from contextlib import AsyncExitStack, closing
from fractions import Fraction
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from broker.domain.errors import Refusal
from broker.gate import running
from broker.state import database
from tests.harness import LocalAgent, Time, local_host, terms
from tests.policy.helpers import forbid, write
from tests.promise.hosts import verify
from tests.promise.model import (
    DELEGATE,
    DEPTH,
    INSTANT,
    MOST_TENTHS,
    OUTSIDE,
    RESULT_BYTES,
    RISKY,
    TALLIES,
    WINDOWS_S,
    Grant,
    Model,
)
from tests.promise.support import set_writable
from tests.promise.world import World

CLIENTS = range(3)
TOOLS = frozenset({INSTANT, OUTSIDE, RISKY, DELEGATE})
CONFIG = f"[bounds]\ndelegation_depth = {DEPTH}\nrefusal_burst = 1000000\n"
RULE = forbid(
    f'context.tally.sent.greaterThan(decimal("{MOST_TENTHS / 10}"))', 'in Action::"domain:world"', "too-much"
)

picks = st.integers(0, 5)
tools = st.sampled_from([OUTSIDE, RISKY, INSTANT])
tenths = st.sampled_from([2, 1, 3, 0])
# Time passes in tens of seconds and no grant lasts a multiple of ten, so milliseconds never matter.
grants = st.builds(
    Grant,
    client=st.sampled_from(CLIENTS),
    tools=st.sampled_from([TOOLS] * 6 + [TOOLS - {tool} for tool in sorted(TOOLS)]),
    delegates=st.sampled_from([frozenset(CLIENTS)] * 5 + [frozenset({0})]),
    calls=st.sampled_from([12, 6, 3, 1]),
    size=st.sampled_from([10 * RESULT_BYTES, 2 * RESULT_BYTES, 2 * RESULT_BYTES - 1]),
    seconds=st.sampled_from([35, 95, 15]),
)


def pick(candidates, number):
    return candidates[-1 - number % len(candidates)]


class Bench:
    """One workspace for all examples, since making one takes longer than an example."""

    def __init__(self, folder):
        self.folder, self.world, self.time = folder, World(folder), Time()
        write(folder / "workspace" / "policies", {"tallies.toml": TALLIES, "local.cedar": RULE})
        self._runner, self._stack = asyncio.Runner(), AsyncExitStack()
        self.run = self._runner.get_loop().run_until_complete
        self.restart()
        self.clients = [self.run(self.host.enroll()) for _ in CLIENTS]

    def restart(self):
        self.run(self._stack.aclose())
        opening = local_host(self.folder, config=CONFIG, tools=self.world.tools, clock_time=self.time)
        self.host = self.run(self._stack.enter_async_context(opening))

    def close(self):
        self.run(self._stack.aclose())
        self._runner.close()


class GateAndModel(RuleBasedStateMachine):
    def __init__(self, bench, reached):
        super().__init__()
        self.bench, self.run, self.reached = bench, bench.run, reached
        self.model = Model()
        self.grant_ids, self.requests, self.replies, self.compared = {}, {}, {}, {}
        self.restarted = False

    def agent(self, grant):
        return LocalAgent(self.bench.host, self.bench.clients[grant.client], self.grant_ids[grant])

    def policy(self, grant):
        return terms(
            sorted(grant.tools),
            calls=grant.calls,
            size=grant.size,
            duration_seconds=grant.seconds,
            delegates=[self.bench.clients[number] for number in grant.delegates],
        )

    def likely(self, number):
        """Mostly a grant that can still be used."""
        usable = [g for g in self.model.grants if self.model.live(g) and g.used_calls < g.calls]
        return pick(usable if usable and number < 5 else self.model.grants, number)

    def request(self, grant, tool, tenths=0, arguments=None):
        key = str(uuid4())
        usual = {} if tool == INSTANT else {"key": key, "held": True, "amount": tenths / 10}
        return grant, tool, arguments or usual, key

    async def send(self, grant, tool, arguments, key):
        return await self.agent(grant).call(tool, arguments, request_id=key, wait_s=0)

    def be_present(self):
        for client_id in self.bench.clients:
            self.run(LocalAgent(self.bench.host, client_id, None).presence())

    @initialize(
        grant=grants, child=grants, numbers=st.tuples(picks, picks), first=st.sampled_from([None, 0, 2])
    )
    def begin(self, grant, child, numbers, first):
        """Starts with a tree and with work under way, which short examples would seldom reach."""
        self.run(self.bench.host.pass_time(50))  # The last example's charges leave their windows.
        self.be_present()
        self.give(grant)
        self.delegate(0, child)
        self.race(zip(numbers, (OUTSIDE, RISKY), (2, 3), strict=True))
        if first is not None and self.model.having("pending_approval"):
            self.race([(0, OUTSIDE, first + 1)])  # It may take the room that the waiting call needs.
            self.resolve(0, "approve")

    @precondition(lambda self: sum(map(self.model.live, self.model.grants)) < 2)
    @rule(grant=grants)
    def give(self, grant):
        client_id = self.bench.clients[grant.client]
        given = self.run(self.bench.host.act("delegate", client_id=client_id, policy=self.policy(grant)))
        self.grant_ids[self.model.give(grant)] = given["grant_id"]

    @rule(number=picks, child=grants)
    def delegate(self, number, child):
        child.parent = self.likely(number)
        child.seconds -= len(child.parent.chain)
        arguments = {"client_id": self.bench.clients[child.client], "policy": self.policy(child)}
        operation = self.model.delegate(child)
        self.requests[operation] = self.request(child.parent, DELEGATE, arguments=arguments)
        self.replies[operation] = reply = self.run(self.send(*self.requests[operation]))
        assert reply.status == operation.status, reply
        if reply.result:
            self.grant_ids[child] = reply.result["grant_id"]

    @rule(calls=st.lists(st.tuples(picks, tools, tenths), min_size=1, max_size=4))
    def race(self, calls):
        self.send_together([(self.likely(number), *call) for number, *call in calls])

    def send_together(self, chosen):
        """All in one transaction, and each of them twice."""
        requests = {self.model.call(*call): self.request(*call) for call in chosen}

        async def together():
            return await asyncio.gather(*(self.send(*request) for request in [*requests.values()] * 2))

        self.requests |= requests
        for operation, reply in zip([*requests] * 2, self.run(together()), strict=True):
            assert reply.status == operation.status, reply
            self.replies[operation] = reply

    @rule(number=st.integers(0, 30))
    def retry(self, number):
        operation = pick(self.model.operations, number)
        grant, tool, arguments, key = self.requests[operation]
        self.compare(operation, self.run(self.send(grant, tool, arguments, key)))
        with pytest.raises(Refusal, match="was used for a different request"):
            self.run(self.send(grant, tool, arguments | {"delay_ms": 1}, key))

    @rule(number=picks, tool=tools)
    def call_with_the_state_unwritable(self, number, tool):
        set_writable(self.bench.host.store, False)
        try:
            with pytest.raises(Refusal, match="cannot write its record"):
                self.run(self.send(*self.request(self.likely(number), tool)))
        finally:
            set_writable(self.bench.host.store, True)

    @precondition(lambda self: self.model.having("running"))
    @rule(numbers=st.lists(picks, min_size=1, max_size=3))
    def answer(self, numbers):
        for number in numbers[: len(self.model.having("running"))]:
            operation = pick(self.model.having("running"), number)
            self.model.answer(operation)
            self.bench.world.answer(self.replies[operation].operation_id)
            self.compare(operation, self.inspect(operation))

    @precondition(lambda self: self.model.having("pending_approval"))
    @rule(number=picks, decision=st.sampled_from(["approve", "approve", "deny"]))
    def resolve(self, number, decision):
        operation = pick(self.model.having("pending_approval"), number)
        self.model.resolve(operation, decision == "approve")
        self.reached.update(f"{name} once approved" for name in [operation.status, *operation.rules])
        target = (self.agent(operation.grant), self.replies[operation])
        assert self.run(self.bench.host.resolve(*target, decision)).status == "succeeded"
        assert self.run(self.bench.host.resolve(*target, "approve")).error.code == "not_waiting"
        if operation.status == "running":  # It resets `done`, so a call that overlaps it must not count.
            self.send_together([(operation.grant, OUTSIDE, 0)])
            self.answer([0])

    @rule(number=picks)
    def cancel(self, number):
        operation = pick([*self.model.operations[-2:], *self.model.unfinished], number)
        self.model.cancel(operation)
        self.run(self.agent(operation.grant).cancel(self.replies[operation]))

    @rule(number=picks)
    def revoke(self, number):
        grant = pick(self.model.grants, number)
        self.model.revoke(grant)
        self.run(self.bench.host.act("revoke", grant_id=self.grant_ids[grant]))

    @rule(number=picks)
    def renew(self, number):
        old = pick(self.model.grants, number)
        reply = self.run(self.bench.host.perform("renew", {"grant_id": self.grant_ids[old]}))
        assert (reply.status == "succeeded") == (not old.revoked and old.parent is None), reply
        if reply.result:
            self.grant_ids[self.model.renew(old)] = reply.result["grant_id"]

    @rule(seconds=st.sampled_from([10, 20, 40]), set_back=st.booleans())
    def pass_time(self, seconds, set_back):
        self.model.pass_time(seconds)
        self.run(self.bench.host.pass_time(seconds))
        self.be_present()
        self.bench.time.wall -= 1000 * set_back

    @precondition(lambda self: len(self.requests) > 6 and self.model.unfinished and not self.restarted)
    @rule(clean=st.booleans())
    def restart(self, clean):
        if not clean:  # As in a crash, the host records nothing more.
            set_writable(self.bench.host.store, False)
        self.restarted = True
        self.model.restart()
        self.bench.restart()
        self.compared.clear()

    def inspect(self, operation):
        wait_s = 0 if operation in self.model.unfinished else 5
        return self.run(self.agent(operation.grant).inspect(self.replies[operation], wait_s))

    def compare(self, operation, reply):
        assert reply.status == operation.status, reply
        assert (reply.result is not None) == self.model.shows_result(operation), reply
        if operation.rules:
            assert set(reply.error.rules) - {"band-elevated"} == operation.rules, reply
        chain = operation.grant.chain
        assert reply.remaining.tool_calls == min(g.calls - g.used_calls for g in chain)
        assert reply.remaining.transmission_bytes == min(g.size - g.used_size for g in chain)

    @invariant()
    def agree(self):
        for operation in self.model.operations:
            expected = (operation.status, self.model.shows_result(operation))
            if operation in self.model.unfinished or self.compared.get(operation) != expected:
                self.compare(operation, self.inspect(operation))
                self.compared[operation] = expected
                self.reached.update([operation.status, *operation.rules])
        effects = self.bench.world.effects
        for operation, reply in self.replies.items():
            assert effects[reply.operation_id] == operation.effects
        for grant, grant_id in self.grant_ids.items():
            used = self.bench.host.store.grants.used(grant_id)
            assert used.tool_calls == grant.used_calls <= grant.calls
            assert used.transmission_bytes == grant.used_size <= grant.size

    @invariant()
    def tallies_agree(self):
        host = self.bench.host
        counters, tallies = host.store.tallies.in_force(), host.registry.policy.tallies
        for name in WINDOWS_S:
            counter = counters[tallies[name].definition]
            keys = self.grant_ids if tallies[name].per == ("grant",) else dict(enumerate(self.bench.clients))
            for key, key_id in keys.items():
                expected = Fraction(self.model.tally(name, key), 10 if name == "sent" else 1)
                assert counter.value(counter.slot((key_id,)), host.clock.now()) == expected, name
                self.reached.update([name] if expected else [])

    def teardown(self):
        for grant, grant_id in self.grant_ids.items():
            if grant.parent is None:
                self.run(self.bench.host.act("revoke", grant_id=grant_id))


def test_the_gate_agrees_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_SHUTDOWN_GRACE_S", 0)
    monkeypatch.setattr(database, "_UNSHARED_S", 0)  # Or the faults would keep calls from sharing a commit.
    reached = set()
    with closing(Bench(tmp_path)) as bench:
        run_state_machine_as_test(
            lambda: GateAndModel(bench, reached),
            settings=settings(
                max_examples=40, stateful_step_count=25, suppress_health_check=list(HealthCheck)
            ),
        )
    assert reached >= {"pending_approval", "running", "succeeded", "failed", "cancelled", "unknown", "denied"}
    assert reached >= {*WINDOWS_S, "too-much", "too-much once approved", "running once approved"}
    verify(bench.host.workspace.root)
