"""What a grant lets its holder do and learn, in the words that the owner reads before consenting."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from broker.domain.errors import invalid, nearest, quoted
from broker.domain.facts import Rule
from broker.domain.grants import MAX_COUNT, Limits

_CALLS_PER_HOUR = 250
_BYTES_PER_CALL = 16 << 10
_CODING_FACTOR = 8
"""With hooks, each read and each search is a call, and sub-agents make them side by side."""
_RUNS = 10_000
_TASK_DOMAINS = {"tasks", "experiments", "simulation", "evidence", "artifacts"}
_WHAT_IS_DISCLOSED = {
    "experiments": "the experiments in the grant's reach",
    "evidence": "the results of their simulations",
    "artifacts": "per-run tables and trajectories",
    "people": "what people answer",
    "agent_conversation": "what is written in its conversations",
}


class Described(Protocol):
    @property
    def domain(self) -> str: ...
    @property
    def discloses(self) -> bool: ...
    @property
    def id(self) -> str: ...
    @property
    def band(self) -> str: ...
    @property
    def writes(self) -> bool: ...


D = TypeVar("D", bound=Described)


def allowed_tools(allow: Sequence[str], known: Mapping[str, D]) -> list[D]:
    """`files` is short for `files.*`, and `*` is every tool."""
    domains = {tool.domain for tool in known.values()}
    patterns = [f"{pattern}.*" if pattern in domains else pattern for pattern in allow]
    return [known[tool] for tool in (known if "*" in patterns else expand_tools(patterns, known))]


def proposed_limits(
    tools: Sequence[Described], duration_s: int, calls: int | None, size: int | None, runs: int | None
) -> Limits:
    if calls is None:
        calls = min(max(100, duration_s * _CALLS_PER_HOUR // 3600), 10_000)
        calls *= _CODING_FACTOR if any(tool.domain == "coding_agent" for tool in tools) else 1
    if size is None:
        size = (
            min(max(1 << 20, calls * _BYTES_PER_CALL), MAX_COUNT)
            if any(tool.discloses for tool in tools)
            else 0
        )
    if runs is None:
        runs = _RUNS if any(tool.id == "simulation.start" for tool in tools) else 0
    return Limits(calls, size, runs)


def proposed_tasks(named: Sequence[str], tools: Iterable[Described], known: Collection[str]) -> list[str]:
    for task in named:
        if task not in known:
            raise invalid(f"there is no task {quoted(task)}", nearest(task, known))
    return list(named or (usual_tasks(known) if _TASK_DOMAINS & {tool.domain for tool in tools} else ()))


def usual_tasks(known: Iterable[str]) -> list[str]:
    """A task that shipped after 0.1.0 must be named, so that no older command grants more than it did."""
    return [task for task in known if task != "so101-pick-place"]


def traits_in_words(tool: Described) -> str:
    approval = {"elevated": "needs approval", "critical": "needs approval every time"}.get(tool.band)
    traits = ["writes" if tool.writes else "reads", "discloses" if tool.discloses else None, approval]
    return ", ".join(filter(None, traits))


def size_in_words(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{count} bytes"


def time_in_words(seconds: float) -> str:
    """The two largest units: `7h 59m`."""
    parts: list[str] = []
    left = max(0, int(seconds))
    for unit, scale in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, scale)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or "0s"


def quorum_in_words(rule: Rule) -> str:
    approved = ", ".join(rule.approved_by) or "nobody yet"
    more = rule.quorum - len(rule.approved_by)
    progress = f"{len(rule.approved_by)} of {rule.quorum}"
    return f"{progress}: approved by {approved}; {more} more needed from {rule.approver}"


def disclosure(tools: Iterable[Described], transmission: bool, limits: Limits) -> list[str]:
    domains = dict.fromkeys(tool.domain for tool in tools if tool.discloses)
    if not (domains and transmission and limits.transmission_bytes):
        return ["No records and no upstream data will be sent to this client."]
    what = [_WHAT_IS_DISCLOSED.get(name, f"whatever the tools of `{name}` return") for name in domains]
    return [
        f"Up to {size_in_words(limits.transmission_bytes)} will be sent to this client: {'; '.join(what)}.",
        "A client on this machine may pass all of it on to a model provider.",
        "Revoking the grant stops further disclosure, but cannot recall what was sent.",
    ]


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
            raise invalid(f"there is no tool {quoted(pattern)}", nearest(pattern, names))
        tools += matches
    return tuple(dict.fromkeys(tools))
