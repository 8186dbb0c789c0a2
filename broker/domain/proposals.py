"""A folder of rules that waits to be put in force."""

from typing import Any, Literal

from msgspec import Struct, field


class Assessment(Struct, kw_only=True):
    """What the host found out about it, against the rules and tools then in force."""

    faults: list[str] = field(default_factory=list)
    """Any one of them keeps it from being approved."""
    warnings: list[str] = field(default_factory=list)
    steps: dict[str, str] = field(default_factory=dict)
    """The outcome of `check`, `test`, `prove`, `diff` and `replay`, as far as they ran."""
    diff: dict[str, Any] | None = None
    """As `broker policy diff --json` gives it."""
    replayed: list[str] = field(default_factory=list)
    """Recorded decisions that would differ. It holds none of their arguments."""
    patch: str = ""


class Proposal(Struct, frozen=True, kw_only=True):
    kind: Literal["proposal"] = "proposal"
    proposal_id: str
    by: str
    """A person's name, or `owner`."""
    note: str
    created_at: str
    base: str
    """A digest of the rules and tools that it would replace."""
    overrides: tuple[str, ...]
    """The files of `overrides/` that it adds, changes or removes."""
    assessment: Assessment | None = None
    """None while the host is still at work on it."""
    obstacle: str | None = None
    """Why the reader cannot approve it now, filled in when it is shown."""


class ProposalEnding(Struct, frozen=True):
    proposal_id: str
    how: str
    by: str
    at: str
