"""Calls under the ten example rules of policies/examples/company, against the same calls under none."""

import json
import random
import shutil
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.call import Reads, drained
from benchmarks.report import Figure, main
from tests.harness import HostProcess

REPOSITORY = Path(__file__).parents[1]
EXAMPLE = REPOSITORY / "examples" / "company"

# The example's server would be the slowest part, and hide the difference. So it only lists the tools.
QUICK = """
import json, subprocess, sys

acme = subprocess.Popen([sys.executable, sys.argv[1]], stdin=subprocess.PIPE, bufsize=0)
for line in sys.stdin.buffer:
    if (request := json.loads(line)).get("method") == "tools/call":
        result = {"resultType": "complete", "content": [{"type": "text", "text": "the order is paid"}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
    else:
        acme.stdin.write(line)
"""
_LIMITS = {"pace.cedar": "calls > 20", "daily-disclosure.cedar": "disclosed > 10000000"}
"""These two would stop the load, so they are raised."""


class LookUps(Reads):
    """Each looks up another order, so it counts in three tallies, and under a new key in one."""

    def body(self) -> bytes:
        call = {"tool": "acme.get_order", "arguments": {"id": str(random.getrandbits(40))}}
        ids = {"grant_id": self.agent.grant_id, "request_id": f"{random.getrandbits(128):032x}"}
        return json.dumps(call | ids).encode()


def _company(stack: ExitStack, *, with_rules: bool) -> dict[str, Reads]:
    command = json.dumps([sys.executable, "-c", QUICK, str(EXAMPLE / "acme.py")])
    config = (EXAMPLE / "broker.toml").read_text().replace('["python", "/srv/company/acme.py"]', command)
    host = stack.enter_context(HostProcess(Path(stack.enter_context(TemporaryDirectory())), config=config))
    host.cli("upstream", "accept", "acme", "--yes").check_returncode()
    if with_rules:
        shutil.copytree(REPOSITORY / "policies/examples/company", host.workspace.policies, dirs_exist_ok=True)
        for name, limit in _LIMITS.items():
            file = host.workspace.policies / name
            file.write_text(file.read_text().replace(limit, limit + "0" * 8))
        host.act("reload_policy")
    agent = host.agent(["acme.*", "experiments.*"], calls=10**9, size=10**13)
    return {"governed reads": Reads(host, agent), "an upstream's look-ups": LookUps(host, agent)}


def _rate(calls: Reads, seconds: float) -> float:
    calls.agent.presence()
    rate = calls.load(32, seconds).rate
    drained(calls.host)
    return rate


def measure(quick: bool) -> list[Figure]:
    seconds, rounds = (1, 1) if quick else (4, 5)
    with ExitStack() as stack:
        ten, none = _company(stack, with_rules=True), _company(stack, with_rules=False)
        figures = []
        for name in ten:
            rates = [[_rate(side[name], seconds) for side in (ten, none)] for _ in range(rounds)]
            ruled, free = map(statistics.median, zip(*rates, strict=True))
            figures.append(Figure(f"Ten rules: {name}", ruled, "calls/s", free, "none", at_least=0.7))
    return figures


if __name__ == "__main__":
    main(measure)
