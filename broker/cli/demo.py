"""`broker demo`: the main job, on a real host in a scratch workspace."""

import gc
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from broker.client import Client, Operation, Owner, result_of
from broker.domain.errors import SetupError
from broker.workspace import Workspace

_BROKER = [sys.executable, "-P", "-m", "broker"]
_RUNS = 100
_START_S = 120
_RULES = """\
@id("big-batch")
@approval("owner")
@message("more than 50 runs need approval")
forbid (principal, action == Action::"simulation.start", resource)
when { context.input.runs > 50 }
unless { context.approvals.contains("big-batch") };

@id("daily-runs")
@message("that would make {tally.simulated} runs in 24 hours, over the 120 allowed")
forbid (principal, action == Action::"simulation.start", resource)
when { context.tally.simulated > 120 };
"""
_TALLY = '[simulated]\ntools = ["simulation.start"]\nsum = "cost.simulation_runs"\nwindow = "24h"\n'
_CALLS = "SELECT seq, tool, decision, rules FROM receipts WHERE kind = 'call' ORDER BY seq"
_RESULTS = "SELECT success, count(*) AS runs FROM simulation_runs GROUP BY ALL"


def _step(title: str) -> None:
    click.secho(f"\n{title}", bold=True)


def _show(operation: Operation) -> Operation:
    colour = {"succeeded": "green", "denied": "red"}.get(operation.status, "yellow")
    left = f"{operation.remaining.tool_calls} calls left" if operation.remaining else ""
    status = click.style(f"{operation.status:<17}", fg=colour)
    click.echo(f"  {operation.tool:<21}{status}receipt {operation.receipt.seq:<4}{left}")
    if reason := operation.error or operation.waiting:
        click.echo(f"    rules:  {', '.join(reason.rules)}\n    why:    {reason.message}")
        click.echo(f"    next:   {reason.hint}")
    return operation


@contextmanager
def _host(workspace: Workspace, log: Path, meanwhile: Callable[[], None]) -> Iterator[None]:
    with log.open("wb") as output:
        host = subprocess.Popen([*_BROKER, "serve", "--root", workspace.root], stdout=output, stderr=output)
    try:
        meanwhile()
        deadline = time.monotonic() + _START_S
        while not workspace.host_file.exists():
            if host.poll() is not None or time.monotonic() > deadline:
                raise SetupError("demo", f"the host did not start: {log.read_text().strip()}")
            time.sleep(0.02)
        yield
    finally:
        host.terminate()
        host.wait()


def _prove(workspace: Workspace) -> None:
    _step("1. While the host starts, a reviewer proves what its rules never allow, for every possible call")
    with tempfile.TemporaryDirectory() as elsewhere:  # The workspace's state is still being made.
        _run(Path(elsewhere), "policy", "prove", "--shipped", "--policies", str(workspace.policies))
    gc.freeze()  # Else the exit would walk all that the proof loaded.


def _grant(owner: Owner, client_id: str, tools: list[str], runs: int, resources: list[str]) -> str:
    policy = {
        "capabilities": tools,
        "resources": resources,
        "tasks": ["so101-reach"],
        "duration_seconds": 900,
        "transmission": True,
        "limits": {"tool_calls": 12, "transmission_bytes": 1 << 20, "simulation_runs": runs},
    }
    return str(
        result_of(_show(owner.act("delegate", {"client_id": client_id, "policy": policy})))["grant_id"]
    )


def _author(agent: Client) -> dict[str, Any]:
    result_of(_show(agent.call("tasks.discover")))
    experiment = {"task": "so101-reach", "name": "first reach", "goal": {"x": 0.28, "y": 0.05, "z": 0.15}}
    saved = result_of(_show(agent.call("experiments.save", experiment)))
    prepared = result_of(_show(agent.call("experiments.prepare", {"revision": saved["revision"]})))
    return {"preparation": prepared["preparation"], "runs": _RUNS, "seed": 7}


def _simulate(agent: Client, operation: Operation) -> None:
    with Progress("  simulating", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=_RUNS)
        operation = agent.wait(
            operation, lambda o: bar.update(task, completed=o.progress.done if o.progress else 0)
        )
        evidence = result_of(operation)
        bar.update(task, completed=_RUNS)
    _show(operation)
    found = result_of(_show(agent.call("evidence.read", evidence)))
    interval, error = found["success_interval"], found["final_error_m"]
    click.echo(
        f"    {found['successes']} of {found['runs']} runs reached the goal: {found['success_rate']:.1%}"
        f" (95% interval {interval['low']:.1%} to {interval['high']:.1%})\n"
        f"    final error: median {error['p50'] * 1000:.1f} mm, worst {error['max'] * 1000:.1f} mm\n"
        f"    seed {found['seed']}, MuJoCo {found['versions']['mujoco']}, digest {found['digest'][:16]}…"
    )


def _govern(workspace: Workspace, owner: Owner, credential: Path) -> None:
    _step("2. The owner enrolls an agent and grants it 12 calls, 15 minutes and no simulations")
    enrolled = _show(owner.act("enroll", {"name": "demo agent", "credential_file": str(credential)}))
    client_id = result_of(enrolled)["client_id"]
    first = _grant(owner, client_id, ["tasks.discover", "experiments.*"], 0, [])
    with Client(credential, first, root=workspace.root) as agent:
        _step("3. The agent writes and prepares an SO-101 Reach experiment")
        start = _author(agent)
        _step("4. It tries to simulate, and Cedar denies the call")
        _show(agent.call("simulation.start", start))

    _step("5. The owner gives a second grant, for 1,000 runs on the records of the first")
    second = _grant(owner, client_id, ["simulation.start", "evidence.*"], 1000, [f"grant:{first}"])
    with Client(credential, second, root=workspace.root) as agent:
        _step("6. A workspace rule holds large batches for a person, and the owner approves this one")
        operation = _show(agent.call("simulation.start", start))
        decision = {"client_id": client_id, "operation_id": operation.operation_id, "decision": "approve"}
        result_of(_show(owner.act("resolve", decision)))
        _step("7. MuJoCo runs the batch, and the agent reads the evidence")
        _simulate(agent, agent.inspect(operation.operation_id))
        _step("8. The grant has runs left, but a rule remembers today's, and denies a second batch")
        _show(agent.call("simulation.start", start | {"runs": 50}))


def _run(root: Path, *arguments: str) -> None:
    """In this process, since a command's start would take longer than its work."""
    click.echo(f"$ broker {_quoted(arguments)}")
    broker = click.get_current_context().find_root().command
    try:
        broker.main([*arguments, "--root", str(root)], "broker")
    except SystemExit as ending:
        if ending.code:
            raise SetupError("demo", f"`broker {arguments[0]} {arguments[1]}` failed") from None


def _quoted(arguments: tuple[str, ...]) -> str:
    return " ".join(f'"{argument}"' if " " in argument else argument for argument in arguments)


@click.command()
@click.option(
    "--root", type=click.Path(path_type=Path), help="A new folder to use. Default: a temporary one."
)
def demo(root: Path | None) -> None:
    """Show a governed simulation from grant to audit, on a real host in a scratch workspace."""
    if root and root.exists() and not (root.is_dir() and not any(root.iterdir())):
        raise SetupError("not_empty", f"{root} is not empty", "the demo needs a new folder")
    workspace = Workspace.locate(root or tempfile.mkdtemp(prefix="broker-demo-"))
    for folder in (workspace.root, workspace.policies, workspace.credentials):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (workspace.policies / "batches.cedar").write_text(_RULES)
    (workspace.policies / "tallies.toml").write_text(_TALLY)
    with (
        _host(workspace, workspace.root / "host.log", lambda: _prove(workspace)),
        Owner(root=workspace.root) as owner,
    ):
        _govern(workspace, owner, workspace.credentials / "demo.json")

    _step("9. The host has stopped. An auditor queries the record, and verifies it")
    _run(workspace.root, "audit", "sql", _CALLS)
    _run(workspace.root, "audit", "verify", "--deep")

    _step(f"The workspace is {workspace.root}")
    click.echo("Try next:")
    for line in (
        f"export BROKER_ROOT={shlex.quote(str(workspace.root))}",
        f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
        f"broker {_quoted(('audit', 'sql', _RESULTS))}",
        "broker policy show",
        "broker serve &",
        "broker open",
        "broker connect my-agent --allow 'tasks.*,experiments.*,simulation.*,evidence.*' --for 1h",
    ):
        click.echo(f"  {line}")
