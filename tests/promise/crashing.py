"""Kills a host again and again under concurrent calls, and then holds it to everything that it said.

Four witnesses must agree: the replies that clients got, the effects that the world saw, the grants'
counters and tallies, and the record.
"""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from uuid import UUID

from broker.client import Client, Operation, OutcomeUnknown, Refusal, result_of
from tests.harness import GOAL, eventually, prepared, terms
from tests.policy.helpers import forbid
from tests.promise.hosts import ForkedHost, archived, command

CALLERS = 8
CALLS_PER_CALLER = 20
KILLS_PER_TREE = 3
TOOLS = ["world.send", "experiments.*", "grants.delegate"]
LASTING = {"duration_seconds": 86_400}
"""Every request is sent again at the end, which on a slow machine is more than an hour later."""
CONFIG = "[bounds]\nrefusal_burst = 1000000\n[simulation]\nworkers = 1\n"
MOST_SENT, PROBE = Decimal("2.5"), 1000
RULE = forbid(
    f'context.tally.sent.greaterThan(decimal("{MOST_SENT}"))', '== Action::"world.send"', "too-much"
)
TALLIES = """
sent = {{ tools = ["world.send"], per = ["grant"], window = "{hours}h", sum = "input.amount" }}
done = {{ tools = ["world.send"], per = ["grant"], window = "{hours}h", counts = "succeeded" }}
"""


def define_tallies(host, edition):
    """At its next start, the host counts a new edition from the record."""
    (host.workspace.policies / "tallies.toml").write_text(TALLIES.format(hours=24 + edition))


@dataclass
class Request:
    client: Client
    body: dict
    replies: list[Operation] = field(default_factory=list)

    @property
    def is_settled(self):
        return bool(self.replies) and self.replies[-1].finished

    def send(self):
        reply = self.client.connection.post("/v1/execute", self.body, Operation)
        self.replies.append(reply)
        return reply


@dataclass
class Report:
    seen: Counter = field(default_factory=Counter)
    """What the trial went through."""
    broken: dict[str, list] = field(default_factory=dict)
    """For each promise, the cases that broke it."""

    def add(self, other):
        self.seen.update(other.seen)
        for promise, cases in other.broken.items():
            self.broken.setdefault(promise, []).extend(cases)


class Trial:
    def __init__(self, host, seed, runs=768):
        self.host, self.random, self.report, self.runs = host, random.Random(seed), Report(), runs
        self.clients = [host.agent(name=name, **LASTING) for name in ("parent", "child", "other child")]
        self.sent, self.unsettled = {}, []
        self.parents, self.holders = {}, {}
        self.simulations = []
        self.preparation = prepared(self.clients[0])["preparation"]

    @property
    def requests(self):
        return list(self.sent.values())

    def send(self, request):
        return self.sent.setdefault(request.body["request_id"], request).send()

    def request(self, client, grant_id, tool, arguments=None):
        key = str(UUID(int=self.random.getrandbits(128), version=4))
        if tool == "world.send":
            arguments = {"key": key, "delay_ms": self.random.randrange(20)}
            arguments["amount"] = self.random.choice([0.1, 0.1, 0.2, 0.3, 1.3])
        return Request(
            client, {"request_id": key, "grant_id": grant_id, "tool": tool, "arguments": arguments}
        )

    def new_tree(self):
        """A grant and two sub-grants, each of which could spend the whole budget alone."""
        parent, *children = self.clients
        budget = {"calls": self.random.randint(10, 70), "size": self.random.randint(200, 2500), "runs": 0}
        budget |= LASTING
        policy = terms(TOOLS, delegates=[child.client_id for child in children], **budget)
        root = self.host.act("delegate", client_id=parent.client_id, policy=policy)["grant_id"]
        self.holders[root], self.parents[root] = parent, None
        holders = [(parent, root)]
        for child in children:
            arguments = {"client_id": child.client_id, "policy": terms(TOOLS, **budget)}
            delegated = self.send(self.request(parent, root, "grants.delegate", arguments))
            grant_id = result_of(delegated)["grant_id"]
            self.holders[grant_id], self.parents[grant_id] = child, root
            holders.append((child, grant_id))
        return holders

    def plans(self):
        """For each caller: requests whose replies were lost, then new ones, with repeats among them."""
        for client in self.clients:
            client.presence()
        if self.report.seen["kills under load"] % KILLS_PER_TREE == 0:
            self.tree = self.new_tree()
        plans = [self.unsettled[caller::CALLERS] for caller in range(CALLERS)]
        known = list(islice(reversed(self.sent.values()), 200))[::-1]
        for _ in range(CALLS_PER_CALLER):
            for plan in plans:
                if self.random.random() < 0.2:
                    plan.append(self.random.choice(self.random.choice([known, known[-CALLERS:]])))
                    continue
                tool = self.random.choice(["world.send", "experiments.save"])
                known.append(self.request(*self.random.choice(self.tree), tool, GOAL))
                plan.append(known[-1])
        return plans

    def kill_under_load(self, after=(1, 40)):
        plans, lost = self.plans(), []
        tried = {request.body["request_id"]: request for request in self.unsettled}
        replies, killed = threading.Semaphore(0), threading.Event()

        def call(plan):
            for request in plan:
                if killed.is_set():
                    return
                tried[request.body["request_id"]] = request
                try:
                    self.send(request)
                except OutcomeUnknown:
                    lost.append(request)
                except Refusal as refusal:
                    if not (killed.is_set() and refusal.code in ("unavailable", "untrusted_host")):
                        raise
                replies.release()

        with ThreadPoolExecutor(CALLERS) as pool:
            callers = [pool.submit(call, plan) for plan in plans]
            # Counted in replies, so that the moment is as good on a slow machine as on a fast one.
            for _ in range(self.random.randint(*after)):
                if not replies.acquire(timeout=60):
                    break
            time.sleep(self.random.uniform(0, 0.01))
            killed.set()
            self.host.kill()
        for caller in callers:
            caller.result()
        self.unsettled = [r for r in tried.values() if not r.is_settled]
        self.report.seen.update({"kills under load": 1, "replies lost": len(lost)})

    def kill_while_starting(self, start_s):
        self.host.launch()
        time.sleep(self.random.uniform(0, start_s))
        self.host.kill()
        self.report.seen["kills during start-up"] += 1

    def begin_simulation(self):
        client = self.clients[0]
        arguments = {"preparation": self.preparation, "runs": self.runs, "seed": 1}
        client.presence()
        self.simulations.append(
            request := self.request(client, client.grant_id, "simulation.start", arguments)
        )
        operation = request.send()
        eventually(lambda: (p := client.inspect(operation.operation_id).progress) is None or p.done, 300)

    def run(self, kills, simulate_every):
        """The first simulation is left in peace, and gives the digest that the others must have."""
        if simulate_every:
            self.begin_simulation()
        start_s = None
        for kill in range(1, kills + 1):
            if start_s and kill % 7 == 0:
                define_tallies(self.host, kill)
                self.kill_while_starting(start_s)
                continue
            if not self.host.runs:
                began = time.monotonic()
                self.host.start()
                start_s = time.monotonic() - began
            self.finish_simulation()
            if simulate_every and kill % simulate_every == 0:
                self.begin_simulation()
            self.kill_under_load()
        self.host.start()
        self.finish_simulation()

    def finish_simulation(self):
        for request in self.simulations[-1:]:
            if not request.is_settled:
                request.client.presence()
                request.replies.append(request.client.wait(request.send()))

    def judge(self):
        for client in self.clients:
            client.presence()
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(Request.send, self.requests))
        probes = {grant_id: self._probe(grant_id) for grant_id in self.parents}
        listed = self.host.act("list", limit=100_000)
        assert self.host.stop() == 0
        receipts = archived(self.host.root)
        self._judge_replies(receipts)
        self._judge_effects(receipts, experiments=len(listed["records"]) - 1)
        self._judge_budgets({grant["grant_id"]: grant for grant in listed["grants"]})
        self._judge_tallies({i: receipts[seq]["facts"]["chain"][0]["tally"] for i, seq in probes.items()})
        self._judge_simulations(receipts, listed["grants"])
        verified = command("audit", "verify", "--deep", "--root", self.host.root)
        self.report.broken |= {
            "operations left unfinished": listed["operations"],
            "gaps or duplicates in the record": [n for n, r in enumerate(receipts) if r["seq"] != n],
            "failed verifications": [verified.output] if verified.exit_code else [],
        }
        self.report.seen.update(
            {"requests": len(self.requests), "receipts": len(receipts)},
            **Counter(f"requests that ended {r.replies[-1].status}" for r in self.requests),
        )
        return self.report

    def _judge_replies(self, receipts):
        recorded = {(r["seq"], r["hash"], r.get("operation_id"), r.get("status")) for r in receipts}
        replies = [reply for request in self.requests + self.simulations for reply in request.replies]
        self.report.seen["acknowledged replies"] = len(replies)
        self.report.broken |= {
            "acknowledged receipts lost": [
                r
                for r in replies
                if (r.receipt.seq, r.receipt.hash, r.operation_id, r.status) not in recorded
            ],
            "outcomes that changed": [
                request
                for request in self.requests
                if len({repr((r.status, r.result, r.receipt)) for r in request.replies if r.finished}) != 1
            ],
        }

    def _judge_effects(self, receipts, experiments):
        effects = self.host.world.effects
        admitted = Counter(r["operation_id"] for r in receipts if r.get("decision") == "allow")
        endings = [request.replies[-1] for request in self.requests]
        saves = sum(end.tool == "experiments.save" and end.status == "succeeded" for end in endings)
        possible = {"succeeded": {1}, "denied": {0}, "unknown": {0, 1}}
        self.report.seen["outside effects"] = effects.total()
        self.report.broken |= {
            "effects that happened twice": [key for key, n in (effects | admitted).items() if n > 1],
            "effects with no receipt": [key for key in effects if key not in admitted],
            "outcomes untrue to their effect": [
                end
                for end in endings
                if end.tool == "world.send" and effects[end.operation_id] not in possible.get(end.status, ())
            ]
            + ([f"{saves} saves made {experiments} experiments"] if saves != experiments else []),
        }

    def _judge_budgets(self, grants):
        spent = {grant_id: Counter(tool_calls=0, transmission_bytes=0) for grant_id in self.parents}
        for request in self.requests:
            end, grant_id = request.replies[-1], request.body["grant_id"]
            disclosed = end.tool == "world.send" and end.result
            size = len(json.dumps(end.result, separators=(",", ":"))) if disclosed else 0
            while grant_id and end.status != "denied":
                spent[grant_id].update(tool_calls=1, transmission_bytes=size)
                grant_id = self.parents[grant_id]
        figures = [(grants[i], name, amount) for i in spent for name, amount in spent[i].items()]
        self.report.seen["grants spent to their last call"] = sum(
            amount == grant["limits"][name] for grant, name, amount in figures if name == "tool_calls"
        )
        self.report.broken |= {
            "limits passed": [(g, name, amount) for g, name, amount in figures if amount > g["limits"][name]],
            "counters that differ from the replies": [
                (g, name, amount) for g, name, amount in figures if amount != g["used"][name]
            ],
        }

    def _probe(self, grant_id):
        """The `seq` of a call that is too much by itself. Its receipt shows the tallies."""
        request = self.request(self.holders[grant_id], grant_id, "world.send")
        request.body["arguments"]["amount"] = PROBE
        return request.send().receipt.seq

    def _judge_tallies(self, probed):
        true = {grant_id: {"sent": 0, "done": 0} for grant_id in self.parents}
        for request in self.requests:
            end, grant_id = request.replies[-1], request.body["grant_id"]
            self.report.seen["calls denied by a tally"] += bool(end.error and "too-much" in end.error.rules)
            while grant_id and end.tool == "world.send" and end.status != "denied":
                true[grant_id]["sent"] += Decimal(str(request.body["arguments"]["amount"]))
                true[grant_id]["done"] += end.status == "succeeded"
                grant_id = self.parents[grant_id]
        self.report.broken["limits passed"] += [own for own in true.values() if own["sent"] > MOST_SENT]
        self.report.broken["tallies that differ from the replies"] = [
            (told, true[grant_id])
            for grant_id, told in probed.items()
            if told | {"sent": Decimal(told["sent"]) - PROBE} != true[grant_id]
        ]

    def _judge_simulations(self, receipts, grants):
        details = [receipt.get("detail", {}) for receipt in receipts]
        digests = [detail["evidence"]["digest"] for detail in details if "evidence" in detail]
        runs = sum(grant["used"]["simulation_runs"] for grant in grants)
        self.report.seen["simulations resumed"] = len(
            {r["operation_id"] for r in receipts if r.get("detail", {}).get("event") == "resumed"}
        )
        once_each = (len(digests), runs) == (len(self.simulations), len(self.simulations) * self.runs)
        self.report.broken["simulations with another digest or charge"] = [
            digest for digest in digests if digest != digests[0]
        ] + ([] if once_each else [f"{len(digests)} pieces of evidence for {runs} runs"])


def crash_trial(folder, *, kills, seed, simulate_every=0):
    define_tallies(host := ForkedHost(folder, config=CONFIG, rules=RULE), 0)
    with host:
        trial = Trial(host, seed)
        trial.run(kills, simulate_every)
        return trial.judge()
