"""What the hook asks of the host before a tool, after it, and when the agent's turn ends."""

import json
from time import monotonic
from typing import Any

from broker.hooks.events import Event, stopping
from broker.hooks.host import HostConnection, told
from broker.hooks.protocol import Blocked, explained

_HEARTBEAT_S = 30


def before_tool(event: Event, host: HostConnection, wait_s: int) -> None:
    """Returns only with a go-ahead."""
    deadline, (tool, arguments), request_id = monotonic() + wait_s, event.call(), event.request_id
    host.post("presence", active=True, connection="hook")
    call = {"tool": f"coding_agent.{tool}", "arguments": arguments}
    operation = host.post("execute", request_id=request_id, grant_id=host.grant_id, **call)
    while operation["status"] == "pending_approval":
        if (left_s := deadline - monotonic()) <= 0:
            hint = (
                f"tell your user to run `broker approve {operation['operation_id']}`."
                " Once they have, send exactly the same call again, and it will run"
            )
            raise Blocked(f"not run, as it waits for approval: {told(operation['waiting'] | {'hint': hint})}")
        host.post("presence", active=True, connection="hook")
        # By this request's own id: identical calls share one approval, and the first to ask takes it.
        own = {"grant_id": host.grant_id, "operation_id": request_id}
        operation = host.post("inspect", **own, wait_seconds=min(left_s, _HEARTBEAT_S))
    if operation["status"] in ("denied", "cancelled"):
        raise Blocked(f"{operation['status']}: {told(operation['error'])}")
    if not operation.get("go_ahead"):
        raise Blocked(
            "not run, as an identical call has used this go-ahead\nhint: send it again if it is needed"
        )


def after_tool(event: Event, host: HostConnection) -> dict[str, Any] | None:
    """The answer for the client, if the model may not see the result as it is."""
    sent = event.result()
    try:
        # A client that cuts a long output short may cut a character in two.
        sent = json.loads(json.dumps(sent, ensure_ascii=False).encode(errors="replace"))
        own = {"grant_id": host.grant_id, "operation_id": event.request_id}
        operation = host.post("report", **own, outcome=event.outcome(), result=sent)
    except Exception as error:
        if sent is None:
            raise
        return event.hiding(explained(error))  # After a tool, Claude Code's exit code 2 hides nothing.
    if sent is None or operation["result"] == sent:
        return None
    if operation["result"] is None:
        return event.hiding(told(operation["error"]) if operation["error"] else "it was reported before")
    return event.showing(operation["result"])


def after_batch(event: Event, host: HostConnection, server: str | None) -> dict[str, Any] | None:
    """The last chance to keep a failed tool's output from the model."""
    for request_id, output, has_failed in event.possible_failures(server):
        try:
            if not has_failed and not any(
                entry["status"] in ("failed", "unknown")
                for entry in host.post("ledger", operation_id=request_id)["operations"]
            ):
                continue
            operation = host.post("inspect", grant_id=host.grant_id, operation_id=request_id)
        except Blocked as error:
            return stopping(str(error))
        if (released := operation["result"]) is None:
            return stopping(told(operation["error"]) if operation["error"] else "it was not reported")
        # The client may have added to the text, or cut it, since it was reported.
        if isinstance(released, str) and released.count("[masked ") > output.count("[masked "):
            return stopping("it holds text that a rule masks")
    return None


def after_turn(event: Event, host: HostConnection) -> None:
    """Ends the calls that no report will come for, such as those that the user refused at the client."""
    for entry in host.post("ledger", unreported_under=host.grant_id, limit=1000)["operations"]:
        if (entry["taken_by"] or "").endswith(event.id_suffix):
            host.post("cancel", grant_id=host.grant_id, operation_id=entry["operation_id"])
