"""Asks the solver's process, which starts with the first question, under limits of time and memory."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

from msgspec import json

from broker.review.proof.problem import Answer, Problem, Query
from broker.review.proof.terms import FALSE

QUERY_S = 30.0
TOTAL_S = 300.0
MEMORY_BYTES = 2 * 2**30


class Solver:
    """Use it with `contextlib.closing`."""

    def __init__(self, total_s: float = TOTAL_S, memory_bytes: int = MEMORY_BYTES) -> None:
        self._deadline, self._memory_bytes = time.monotonic() + total_s, memory_bytes
        self._process: subprocess.Popen[bytes] | None = None
        self._answers: dict[tuple[Problem, str, bool], Answer] = {}

    def ask(self, problem: Problem, goal: str, *, example: bool = False) -> Answer:
        if goal == FALSE:
            return Answer("impossible")
        if (key := (problem, goal, example)) not in self._answers:
            self._answers[key] = self._put(problem, goal, example)
        return self._answers[key]

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def _put(self, problem: Problem, goal: str, example: bool) -> Answer:
        if (timeout_s := min(QUERY_S, self.left_s)) <= 0:
            return Answer("unknown", "the solver ran out of time")
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(json.encode(Query(problem, goal, example, timeout_s)) + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            return json.decode(line, type=Answer)
        is_late = process.wait() == -signal.SIGALRM
        self.close()
        return Answer(
            "unknown", f"the solver {'ran out of time' if is_late else 'ran out of memory, or failed'}"
        )

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            # `-P`, so that it imports nothing from the working folder.
            [sys.executable, "-P", "-m", "broker.review.proof.worker", str(self._memory_bytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()
