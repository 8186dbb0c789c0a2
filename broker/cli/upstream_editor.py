"""The owner's changes to upstreams: through the host if it runs, and else straight in the workspace."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import msgspec

from broker.admin import maintenance
from broker.cli.as_person import is_at_workspace
from broker.client import Owner, Person, result_of
from broker.config import load_config
from broker.domain.errors import SetupError
from broker.lock import is_locked, locked
from broker.policy.engine import load_policy
from broker.policy.rules import InvalidPolicy
from broker.review.proof.files import read_guarantees
from broker.upstream.changes import Change
from broker.upstream.logins import perform_stopped
from broker.upstream.pins import Definitions, read_pins
from broker.upstream.review import Proposals, Review
from broker.upstream.servers import breaks_rules, review_in
from broker.upstream.settings import configured
from broker.upstream.supervisor import Supervisor, ask_once
from broker.workspace import Workspace


class UpstreamEditor(Protocol):
    def health(self) -> dict[str, dict[str, Any]]: ...

    def review(self, name: str) -> Review: ...

    def accept(self, review: Review, settings: Proposals) -> str | None:
        """Returns a warning, if there is one."""

    def remove(self, name: str) -> None: ...

    def account(self, action: str, **arguments: Any) -> Any:
        """One of the actions that log in and out."""


@contextmanager
def open_editor(workspace: Workspace) -> Iterator[UpstreamEditor]:
    if is_locked(workspace):
        with Owner(root=workspace.root) as owner:
            yield _ThroughHost(owner)
    else:
        yield _InWorkspace(workspace)


def editor_for(party: Person) -> AbstractContextManager[UpstreamEditor]:
    if is_at_workspace(party):
        return open_editor(party.connection.endpoint.workspace)
    return nullcontext(_ThroughHost(party))


class _ThroughHost:
    def __init__(self, owner: Person) -> None:
        self._owner = owner

    def _act(self, action: str, **arguments: Any) -> Any:
        return result_of(self._owner.act(action, arguments))

    account = _act

    def health(self) -> dict[str, dict[str, Any]]:
        return dict(self._act("status")["upstreams"])

    def review(self, name: str) -> Review:
        return msgspec.convert(self._act("review_upstream", name=name), Review)

    def accept(self, review: Review, settings: Proposals) -> str | None:
        done = self._act("accept_upstream", name=review.name, digest=review.digest, settings=settings)
        if done["rules_await_reload"]:
            return "the rules in policies/ are not the ones in force; run `broker policy reload`"
        return None

    def remove(self, name: str) -> None:
        self._act("remove_upstream", name=name)


class _InWorkspace:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._asked: dict[str, tuple[Supervisor, Definitions]] = {}

    def health(self) -> dict[str, dict[str, Any]]:
        found = {name: read_pins(self._workspace, name) for name in load_config(self._workspace).upstreams}
        return {
            name: {"state": "no host", "tools": len(pins.tools), "held_back": [], "problem": None}
            for name, pins in found.items()
            if pins
        }

    def review(self, name: str) -> Review:
        config = load_config(self._workspace)
        upstream = configured(config, name)
        with maintenance.stopped_state(self._workspace) if upstream.oauth else nullcontext() as store:
            tokens = store.upstream_tokens if store else None
            supervisor = Supervisor(name, upstream, self._workspace, config.bounds.result_bytes, tokens)
            offered = asyncio.run(ask_once(supervisor))
        self._asked[name] = supervisor, offered
        return review_in(self._workspace, name, supervisor.upstream, offered)

    def accept(self, review: Review, settings: Proposals) -> str | None:
        change = Change(self._workspace, review.name)
        change.accept(*self._asked[review.name], settings)
        arguments = {"name": review.name, "digest": review.digest, "settings": settings}
        return asyncio.run(self._apply(change, "upstream_accepted", arguments))

    def remove(self, name: str) -> None:
        change = Change(self._workspace, name)
        change.remove()
        asyncio.run(self._apply(change, "upstream_removed", {"name": name}))

    def account(self, action: str, **arguments: Any) -> Any:
        return asyncio.run(perform_stopped(self._workspace, action, arguments))

    async def _apply(self, change: Change, event: str, arguments: dict[str, Any]) -> str | None:
        if not self._workspace.has_state:
            with locked(self._workspace):
                return self._write(change)
        async with maintenance.maintenance(self._workspace, event) as (store, detail):
            detail.arguments = arguments
            if change.after is None:
                store.upstream_tokens.forget_upstream(change.name)
            return self._write(change)

    def _write(self, change: Change) -> str | None:
        """Rules may be written before their tools are accepted, so only a set that did load is defended."""
        before = self._fault()
        change.write()
        after = self._fault()
        if after and not before:
            change.undo()
            raise breaks_rules(after) if isinstance(after, InvalidPolicy) else after
        change.finish()
        return f"the host will not start yet: {after}" if after else None

    def _fault(self) -> SetupError | None:
        try:
            if any(self._workspace.policies.rglob("*.cedar")) or load_config(self._workspace).plugins:
                from broker.host.catalog import load_catalog

                catalog = load_catalog(self._workspace)
                policy = load_policy(self._workspace.policies, catalog)
                if guarantees := read_guarantees(self._workspace.policies):
                    from broker.review.proof.guarantees import require_proved

                    require_proved(policy, guarantees, catalog)
        except SetupError as error:
            return error
        return None
