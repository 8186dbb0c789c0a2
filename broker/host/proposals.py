"""Rules from afar: a folder is proposed, assessed, shown in the inbox, and then approved or rejected."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Annotated
from uuid import UUID, uuid4

from msgspec.structs import replace
from pydantic import AfterValidator, Field, StrictBool

from broker.admin import role_rules
from broker.admin.actions import Act, Action, NoArguments
from broker.admin.assessment_job import Job, assessed
from broker.admin.role_rules import Target
from broker.admin.roles import WHOLE_WORKSPACE, Roles
from broker.config.models import StrictModel
from broker.domain.actors import OWNER, Actor
from broker.domain.digests import digest
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.inbox import OWNER_NAME
from broker.domain.proposals import Assessment, Proposal, ProposalEnding
from broker.gate.registry import Registry
from broker.host.rule_changes import Ready, RuleChanges
from broker.policy.rules import OVERRIDES
from broker.review import folders
from broker.state.database import StateError
from broker.state.store import Store
from broker.workspace import Workspace

_RETRY_S = 5
_ENDINGS_KEPT = 50
_OUTDATED = "the rules or tools in force have changed since it was proposed"
Words = Annotated[str, Field(max_length=2000)]


class ProposeRules(StrictModel):
    files: Annotated[dict[str, str], AfterValidator(folders.checked)]
    """The whole folder, as texts by name. A file that is left out is removed."""
    note: Words = ""


class DecideProposal(StrictModel):
    proposal_id: UUID
    reason: Words | None = None


class ReadRules(StrictModel):
    previous: StrictBool = False
    """Give the set that was in force before this one."""


class Proposals:
    def __init__(
        self, workspace: Workspace, store: Store, registry: Registry, roles: Roles, changes: RuleChanges
    ) -> None:
        self._workspace, self._store, self._registry = workspace, store, registry
        self._roles, self._changes = roles, changes
        self._arrived = asyncio.Event()
        self._endings: deque[ProposalEnding] = deque(maxlen=_ENDINGS_KEPT)

    def actions(self) -> list[Action]:
        write = self._changes.write_folder
        return [
            Action("read_rules", ReadRules, self._read),
            Action("propose_rules", ProposeRules, self._propose, private=("files",)),
            Action(
                "approve_rules",
                DecideProposal,
                self._approve,
                prepare=self._ready,
                target=self._named,
                finish=write,
            ),
            Action("reject_rules", DecideProposal, self._reject, target=self._named),
            Action(
                "roll_back_rules",
                NoArguments,
                self._roll_back,
                prepare=self._ready_previous,
                target=self._rollback,
                finish=write,
            ),
        ]

    def _concern(self, actor: Actor) -> bool:
        return any(action in self._roles.reach(actor) for action in ("propose_rules", "approve_rules"))

    def count_for(self, actor: Actor) -> int:
        count = self._store.proposals.count()
        return count if count and self._concern(actor) else 0

    def endings_for(self, actor: Actor) -> list[ProposalEnding]:
        """The latest since the host started, for the pages that still show their cards."""
        return list(self._endings) if self._endings and self._concern(actor) else []

    def _remove(self, act: Act, proposal: Proposal, how: str) -> None:
        ending = ProposalEnding(proposal.proposal_id, how, str(act.actor), act.now)
        act.store.proposals.remove(proposal.proposal_id)
        act.store.database.after_commit(lambda: self._endings.append(ending))
        act.store.inbox.tell_watchers()

    def shown_to(self, actor: Actor) -> list[Proposal]:
        shown = []
        for proposal in self._store.proposals.all() if self.count_for(actor) else ():
            obstacle = self._obstacle(proposal)
            against = self._roles.against(actor, "approve_rules", _target(proposal))
            words = obstacle.message if obstacle else "; ".join(rule.message for rule in against)
            shown.append(replace(proposal, obstacle=words or None))
        return shown

    async def assess_each(self) -> None:
        """One at a time, and again after a restart if it was cut short."""
        while True:
            with suppress(StateError):
                await self._assess_in_turn()
            await asyncio.sleep(_RETRY_S)

    async def _assess_in_turn(self) -> None:
        store, changes = self._store, self._changes
        while True:
            self._arrived.clear()
            if not (proposal := next((p for p in store.proposals.all() if p.assessment is None), None)):
                await self._arrived.wait()
                continue
            found = Assessment(faults=[_OUTDATED])
            if proposal.base == self._base():
                files, root = store.proposals.files(proposal.proposal_id), str(self._workspace.root)
                found = await assessed(
                    Job(root, changes.catalog(), self._registry.policy.document, changes.files, files)
                )
            with suppress(Refusal):  # The state cannot be written now.
                with store.database:
                    store.proposals.update(replace(proposal, assessment=found))
                    store.inbox.tell_watchers()
                await store.database.durable()
                continue
            await asyncio.sleep(_RETRY_S)

    def _base(self) -> str:
        return digest([self._registry.policy.digest, sorted(self._changes.files.items())])

    def _overrides(self, files: dict[str, str]) -> tuple[str, ...]:
        changed = folders.changed(self._changes.files, files)
        return tuple(name.removeprefix(OVERRIDES) for name in changed if name.startswith(OVERRIDES))

    def _obstacle(self, proposal: Proposal) -> Failure | None:
        """What keeps anyone from approving it, the owner included."""
        proposer = OWNER if proposal.by == OWNER_NAME else Actor("person", proposal.by)
        if proposal.base != self._base():
            return Failure("stale_proposal", _OUTDATED, "pull the rules, and propose again")
        if self._roles.against(proposer, "propose_rules"):
            return Failure(
                "stale_proposal", f"{quoted(proposal.by)} can no longer propose rules", "reject it"
            )
        if proposal.assessment is None:
            return Failure(
                "not_assessed", "the host is still assessing it", "`broker inbox` shows when it is done"
            )
        if faults := proposal.assessment.faults:
            return Failure("invalid_policy", f"it has a fault: {faults[0]}", "mend it, and propose again")
        return None

    def _waiting(self, arguments: DecideProposal) -> Proposal:
        if proposal := self._store.proposals.get(str(arguments.proposal_id)):
            return proposal
        raise Failure("not_found", "no such proposal waits", "it was decided or replaced; see `broker inbox`")

    def _approvable(self, arguments: DecideProposal) -> Proposal:
        if obstacle := self._obstacle(proposal := self._waiting(arguments)):
            raise obstacle
        return proposal

    def _previous(self) -> dict[str, str]:
        if (files := self._store.rule_sets.get("previous")) is None:
            raise Failure("not_found", "no other rules have been in force, so there are none to go back to")
        return files

    def _named(self, act: Act, arguments: DecideProposal) -> Target:
        proposal = act.store.proposals.get(str(arguments.proposal_id))
        return _target(proposal) if proposal else WHOLE_WORKSPACE

    def _rollback(self, act: Act, _: NoArguments) -> Target:
        files = act.store.rule_sets.get("previous")
        return role_rules.Proposal(by=act.actor.id, overrides=() if files is None else self._overrides(files))

    def _read(self, act: Act, arguments: ReadRules) -> object:
        """Give the folder of rules that is in force, as texts by name."""
        return {"files": self._previous() if arguments.previous else self._changes.files}

    def _propose(self, act: Act, arguments: ProposeRules) -> object:
        """Propose a whole folder of rules, in place of any earlier proposal of yours."""
        store, files = act.store, arguments.files
        if not (changed := folders.changed(self._changes.files, files)):
            raise Failure("no_change", "these are the rules that are in force")
        for earlier in store.proposals.all():
            if earlier.by == act.actor.id:
                self._remove(act, earlier, "replaced")
        proposal = Proposal(
            proposal_id=str(uuid4()),
            by=act.actor.id,
            note=arguments.note,
            created_at=act.now,
            base=self._base(),
            overrides=self._overrides(files),
        )
        store.proposals.add(proposal, files)
        store.database.after_commit(self._arrived.set)
        store.inbox.tell_watchers()
        told = {"proposal_id": proposal.proposal_id, "files_digest": _digest(files), "changed": changed}
        act.detail.arguments = told | {"note": arguments.note}
        return told

    async def _ready(self, arguments: DecideProposal) -> Ready:
        return await self._changes.ready_from(
            self._store.proposals.files(self._approvable(arguments).proposal_id)
        )

    def _approve(self, act: Act, arguments: DecideProposal) -> object:
        """Put a proposal in force, exactly as it was assessed. It fails if the rules have changed since."""
        self._close(act, self._approvable(arguments), arguments, "put in force")
        return self._changes.replace_folder(act, "policy_approved")

    def _reject(self, act: Act, arguments: DecideProposal) -> object:
        """Reject or withdraw a proposal."""
        self._close(act, self._waiting(arguments), arguments, "rejected")
        return {"proposal_id": arguments.proposal_id}

    def _close(self, act: Act, proposal: Proposal, arguments: DecideProposal, how: str) -> None:
        files = act.store.proposals.files(proposal.proposal_id)
        act.detail.reason = arguments.reason
        act.detail.arguments = {
            "proposal_id": proposal.proposal_id,
            "proposed_by": proposal.by,
            "files_digest": _digest(files),
        }
        self._remove(act, proposal, how)

    async def _ready_previous(self, _: NoArguments) -> Ready:
        return await self._changes.ready_from(self._previous())

    def _roll_back(self, act: Act, _: NoArguments) -> object:
        """Go back to the rules that were in force before these. Doing it twice undoes it."""
        return self._changes.replace_folder(act, "policy_rolled_back")


def _target(proposal: Proposal) -> Target:
    return role_rules.Proposal(id=proposal.proposal_id, by=proposal.by, overrides=proposal.overrides)


def _digest(files: dict[str, str]) -> str:
    return digest(sorted(files.items()))
