import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import msgspec
from msgspec.structs import replace

from broker.domain.receipts import Detail, Receipt
from broker.domain.tools import Catalog
from broker.policy.engine import Policy
from broker.policy.schema import actions_of
from broker.review import replay as replaying
from broker.review.explain import imagined_facts
from broker.review.replay import replay
from tests.policy.helpers import SHIPPED, TEXT, facts, forbid, gate, policy_with, tool

START = '== Action::"simulation.start"'


def recorded(policy, *calls, **more):
    bodies = []
    for seq, call in enumerate(calls):
        verdict = policy.decide(call)
        answer = {"decision" if call.action == "call" else "release": verdict.decision}
        receipt = Receipt(
            version=1,
            seq=seq,
            recorded_at=call.now,
            kind="call",
            facts=call,
            rules=verdict.rule_ids,
            **answer,
        )
        bodies.append(msgspec.json.encode(replace(receipt, **more)).decode())
    return bodies


def start(runs):
    return facts("simulation.start", arguments={"runs": runs})


def test_changes_are_grouped_by_rule_and_tool_with_examples():
    before = policy_with(forbid("context.input.runs == 1", START, "old"))
    history = recorded(before, *map(start, (1, 2, 10, 11, 12, 13, 99)), facts("files.read", action="release"))
    after = policy_with(
        gate("context.input.runs >= 10", "many", action=START)
        + forbid("context.input.runs > 50", START, "huge")
        + forbid("true", '== Action::"release"', "hold")
        + forbid("true", START, "watch", "@shadow")
    )
    report = replay(after, [history])
    assert (report.calls, report.releases, report.unjudged) == (7, 1, {})
    assert report.changed == {"denied": 2, "allowed": 1, "gated": 4}
    assert [(g.change, g.rule, g.tool, g.count, [e.seq for e in g.examples]) for g in report.groups] == [
        ("allowed", "old", "simulation.start", 1, [0]),
        ("denied", "hold", "files.read", 1, [7]),
        ("denied", "huge", "simulation.start", 1, [6]),
        ("gated", "many", "simulation.start", 4, [2, 3, 4]),
    ]
    assert report.shadow == {"watch": 7}
    assert replay(before, [history]).groups == []


def test_calls_whose_facts_no_longer_fit_are_counted_and_not_judged():
    policy, refund = policy_with(), facts("shop.refund")
    history = [
        *recorded(policy, refund, facts=replace(refund, tool="shop.gone")),
        *recorded(policy, refund, facts=replace(refund, input={"amount": "ten"})),
        *recorded(policy, refund, detail=Detail(redacted={"note": "00"})),
        *recorded(policy, replace(facts("files.read", arguments={"path": "/a"}), paths=())),
        *recorded(policy, refund, version=99),
        *recorded(policy, refund, kind="owner", facts=None, decision=None),
        "{",
    ]
    report = replay(policy, [history], paths={"files.read": ("path",)})
    assert (report.calls, report.groups) == (0, [])
    assert list(report.unjudged.values()) == [1] * 6


def test_worker_processes_give_the_report_that_one_process_gives(monkeypatch):
    monkeypatch.setattr(replaying, "CHUNK", 3)
    history = recorded(policy_with(), *map(start, range(1, 41)))
    policy, read = policy_with(forbid("context.input.runs > 4", START)), []
    report = replay(policy, [history[:25], history[25:]], workers=2, progress=read.append)
    assert report == replay(policy, [history], workers=1)
    assert (report.changed["denied"], sum(read)) == (36, 40)


def test_a_worker_leaves_ctrl_c_to_its_parent(monkeypatch, capfd):
    """A terminal sends it to every process, and each worker would print a traceback."""
    monkeypatch.setattr(replaying, "CHUNK", 1)
    monkeypatch.setattr(replaying, "ProcessPoolExecutor", lambda _, *rest: ProcessPoolExecutor(1, *rest))
    policy, others = policy_with(), set(multiprocessing.active_children())

    def interrupt(_):
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGINT)

    bodies = recorded(policy, *map(start, range(1, 30)))
    assert replay(policy, [bodies], workers=2, progress=interrupt).calls == 29
    assert "KeyboardInterrupt" not in capfd.readouterr().err


def test_a_url_that_was_never_parsed_is_left_unjudged():
    def catalog(**declared):
        return Catalog(tools=(tool("web.get", {"url": TEXT}, ["url"], **declared),))

    before = Policy(SHIPPED, actions_of(catalog()))
    history = recorded(
        before, imagined_facts({"tool": "web.get", "arguments": {"url": "http://a"}}, catalog())
    )
    rule = forbid('!(context has url && context.url.host == "a")', '== Action::"web.get"')
    report = replay(Policy(SHIPPED | {"a.cedar": rule}, actions_of(catalog(urls=("url",)))), [history])
    assert report.groups == []
    assert report.unjudged == {"the `urls` of `web.get` were not parsed as they are now declared": 1}
