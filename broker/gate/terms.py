"""What an owner's grant and an agent's sub-grant have in common."""

from collections.abc import Collection, Iterable

from broker.domain.errors import invalid, nearest, quoted
from broker.domain.grants import Grant
from broker.gate.core import Core
from broker.gate.inbox import DEADLINES


def expand_tools(patterns: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    """`git.*` becomes the tools that exist now, so that one added later is not granted."""
    tools: list[str] = []
    for pattern in patterns:
        if pattern.endswith(".*"):
            matches = [tool for tool in known if tool.startswith(pattern[:-1])]
        else:
            matches = [pattern] if pattern in known else []
        if not matches:
            names = {f"{tool.partition('.')[0]}.*" for tool in known} if "*" in pattern else known
            raise invalid(f"`capabilities` names no tool with {quoted(pattern)}", nearest(pattern, names))
        tools += matches
    return tuple(dict.fromkeys(tools))


def add_grant(core: Core, grant: Grant) -> None:
    core.store.grants.add(grant)
    core.database.after_commit(lambda: core.signals.send(DEADLINES))
