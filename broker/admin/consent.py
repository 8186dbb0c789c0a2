"""What a grant lets its holder do and learn, in the words that the owner reads before consenting."""

from collections.abc import Iterable
from typing import Protocol

from broker.domain.facts import Rule
from broker.domain.grants import Limits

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
