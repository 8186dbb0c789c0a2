"""A whole `broker hook`, from its start to its exit, against a Python that only imports what TLS needs."""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.report import Figure, main
from tests.harness import HostProcess

STARTER = Path(__file__).parents[1] / "examples/coding-agent"
BASELINE = [sys.executable, "-c", "import ssl, json, http.client"]


def _milliseconds(command: list[str] | str, event: object = None) -> float:
    began = perf_counter()
    done = subprocess.run(
        command, shell=isinstance(command, str), input=json.dumps(event).encode(), capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b""), done
    return (perf_counter() - began) * 1e3


def measure(quick: bool) -> list[Figure]:
    times: dict[str, list[float]] = defaultdict(list)
    with TemporaryDirectory() as folder:
        shutil.copytree(STARTER, Path(folder, "workspace"))
        (project := Path(folder, "project")).mkdir()
        (project / "app.py").write_text(text := "print('hello')\n" * 300)
        calls = {
            "a shell line": ("Bash", {"command": "git status --short && grep -n hello *.py | head -20"}),
            "a read": ("Read", {"file_path": str(project / "app.py")}),
        }
        with HostProcess(folder) as host:
            flags = ["--client", "claude-code", "--hooks", "--allow", "coding_agent.*", "--yes"]
            settings = json.loads(host.cli("connect", "coder", *flags).stdout)
            hook = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]  # With the shell around it.
            for number in range(5 if quick else 60):
                for name, (tool, given) in calls.items():
                    event = {"session_id": "s", "cwd": str(project), "tool_use_id": f"{tool}{number}"}
                    event |= {"tool_name": tool, "tool_input": given, "hook_event_name": "PreToolUse"}
                    times["baseline"].append(_milliseconds(BASELINE))
                    times[f"before {name}"].append(_milliseconds(hook, event))
                    event |= {"hook_event_name": "PostToolUse", "tool_response": {"stdout": text}}
                    times[f"after {name}"].append(_milliseconds(hook, event))
    baseline = median(times.pop("baseline"))
    return [
        Figure(f"A hook {name}, median", median(each), "ms", baseline, "Python's imports", at_most=2.5)
        for name, each in times.items()
    ]


if __name__ == "__main__":
    main(measure)
