"""Where an imagined call could differ from a real one. Each such fact is looked up, or said to be assumed.

Only `explain` comes here. A policy test states its facts itself, and may give arguments that no call could.
"""

from collections.abc import Iterator

from broker.arguments.schemas import Arguments
from broker.domain.errors import Refusal, quoted
from broker.domain.facts import Resource
from broker.domain.tools import BUILTIN_DOMAINS, ToolSpec
from broker.review.imagined import ImaginedCall
from broker.review.rehearsal import Live

_HANDLES = ("experiment", "revision", "preparation", "evidence", "artifact", "a", "b")
_SIMULATION = "simulation.start"


def misfit(call: ImaginedCall, tool: ToolSpec) -> str | None:
    """Why the gate would refuse the arguments that are given, before it asks any rule."""
    try:
        Arguments(tool.input_schema | {"required": []}).parse(call.arguments)
    except Refusal as refusal:
        return f"the gate refuses these arguments before it asks any rule: {refusal.message}"
    return None


def _handles(call: ImaginedCall, tool: ToolSpec) -> dict[str, str]:
    """By argument: those of the records that the call is about. A required one that is left out is blank."""
    if tool.domain not in BUILTIN_DOMAINS or call.action != "call" or call.record:
        return {}
    given = dict.fromkeys(tool.input_schema.get("required", ()), "") | call.arguments
    return {name: given[name] for name in _HANDLES if isinstance(given.get(name), str)}


def looked_up(call: ImaginedCall, tool: ToolSpec, live: Live) -> tuple[ImaginedCall, Live]:
    """With the records that the call names, and a simulation's seconds, as the gate would find them."""
    found = [live.record(handle) for handle in _handles(call, tool).values()]
    if not (found and all(found)) or call.task:
        return call, live
    records = list(filter(None, found))
    if tool.id == _SIMULATION and records[0].kind == "preparation":
        seconds = live.simulated_seconds(records[0], max(1, int(call.arguments.get("runs") or 1)))
        stated = call.cost.model_dump(exclude_unset=True)
        cost = call.cost.model_copy(update={"simulated_seconds": seconds} | stated)
        call = call.model_copy(update={"cost": cost})
    task = [Resource("Task", call.arguments["task"])] if "task" in call.arguments else []
    return call, live._replace(resources=(*task, *(record.resource for record in records)))


def assumptions(call: ImaginedCall, tool: ToolSpec, live: Live | None) -> Iterator[str]:
    stated, handles = call.model_fields_set, _handles(call, tool)
    if live is None:
        yield "the grant is live, includes this call and has budget to spare, except as stated"
    elif not live.present and "present" not in stated:
        yield "the client is present, though now it is away; state `present = false` to see that"
    if call.action != "call":
        return
    required = [name for name in tool.input_schema.get("required", ()) if name not in handles]
    if missing := [name for name in required if name not in call.arguments]:
        yield f"a blank or zero stands for {', '.join(map(quoted, missing))}, which a real call must give"
    if handles and not (live and live.resources):
        names = " and ".join(map(quoted, handles))
        if not call.task:
            yield (
                f"the grant reaches the record in {names} and its task, which were not looked up;"
                " give a real grant with a handle of its client, or state `task`"
            )
        else:
            yield f"the grant reaches the record in {names}, which was not looked up"
    if tool.id == _SIMULATION and "simulated_seconds" not in call.cost.model_fields_set:
        yield "it simulates 0 seconds; a real `preparation` gives them, or state `cost.simulated_seconds`"
    if tool.id == "grants.delegate" and not call.record:
        yield "the grant reaches the records that it passes on"
    if tool.domain == "agent_conversation" and not call.session:
        yield "the conversation is this user's; state `session.user` for another's"
    if any(call.arguments.get(name) for name in (*tool.paths, *tool.commands)):
        yield "no path is a link, since the disk was not read"
