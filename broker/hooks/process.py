"""`broker hook` as a process. Clients run the tool after any exit code but 2, so every failure is a 2."""

import json
import signal
import sys
from typing import Any, NoReturn

from broker.hooks.protocol import ANSWER_S, CLIENTS, TURN_ENDS, WAIT_S, Blocked, explained

MAX_EVENT_BYTES = 32 << 20
_FLAGS = {"--credential", "--client", "--server", "--grant", "--root", "--url", "--ca"}


def run_if_plain(words: list[str]) -> None:
    """Returns if they are anything but `--flag value` pairs. Click then reads them, or explains."""
    pairs = list(zip(words[::2], words[1::2], strict=False))
    given = dict(pairs) | {"--url": ",".join(value for flag, value in pairs if flag == "--url")}
    wait = given.pop("--wait", str(WAIT_S))
    is_known = given.keys() <= _FLAGS and given.get("--client", CLIENTS[0]) in CLIENTS
    if len(words) % 2 == 0 and is_known and "--credential" in given and wait.isdecimal() and len(wait) < 5:
        run(int(wait), **{flag[2:]: value for flag, value in given.items()})


def run(wait: int, client: str | None = None, server: str | None = None, **host_at: Any) -> NoReturn:
    event: dict[str, Any] = {}
    try:
        for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, _interrupt)
        signal.alarm(ANSWER_S)
        event = _read_event()
        # From here, even a damaged installation blocks.
        from broker.hooks.events import Event
        from broker.hooks.host import HostConnection
        from broker.hooks.steps import after_batch, after_tool, after_turn, before_tool

        known, host = Event(event, client), HostConnection(**host_at)
        if known.name in TURN_ENDS:
            after_turn(known, host)
        elif known.is_of_server(server):
            pass  # The gate decides this call when it arrives over MCP.
        elif known.name == "PreToolUse":
            signal.alarm(wait + ANSWER_S)
            before_tool(known, host, wait)
        elif answer := (
            after_batch(known, host, server) if known.name == "PostToolBatch" else after_tool(known, host)
        ):
            print(json.dumps(answer), flush=True)
    except BaseException as error:
        # At a turn's end nothing is left to block, and a 2 would order the agent to go on, for ever.
        status = 1 if event.get("hook_event_name") in TURN_ENDS else 2
        try:
            print(f"broker: {explained(error)}", file=sys.stderr, flush=True)
        finally:
            sys.exit(status)
    sys.exit(0)


def _interrupt(number: int, _: object) -> None:
    name = signal.Signals(number).name
    raise Blocked("the hook ran out of time" if name == "SIGALRM" else f"the hook was stopped by {name}")


def _read_event() -> dict[str, Any]:
    data = sys.stdin.buffer.read(MAX_EVENT_BYTES + 1)
    if len(data) > MAX_EVENT_BYTES:
        raise Blocked(f"the hook's event is larger than {MAX_EVENT_BYTES >> 20} MiB")
    try:
        event = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Blocked(f"the hook's event is not JSON: {error}") from None
    if not isinstance(event, dict):
        raise Blocked("the hook's event is not a JSON object")
    return event
