"""Who may administer. Every action, route and page that is not a person's own asks here.

The owner is never put to the rules, so no file can lock the owner out.
"""

from functools import cached_property, lru_cache, partial

from broker.admin import role_rules
from broker.admin.role_rules import NO_ROLE, Asker, Context, RoleRules, Target, read_folder, role_actions
from broker.config import RoleSettings
from broker.domain.actors import ROLES, Actor
from broker.domain.digests import digest
from broker.domain.errors import Forbidden, Refusal, SetupError, quoted
from broker.domain.facts import Rule
from broker.domain.grants import Person
from broker.domain.operations import Problem
from broker.domain.receipts import Detail
from broker.gate.gate import Gate
from broker.state.store import Store
from broker.workspace import Workspace

WHOLE_WORKSPACE = role_rules.Workspace()
_RECORDED = "roles_digest"
_UNLOADED = Rule("policy-error", "the rules for administration do not load", "tell the owner")


class Authority:
    """`[roles]` and the rules for administration, as they were read at one time."""

    def __init__(self, workspace: Workspace, settings: RoleSettings) -> None:
        self.settings, self.problem = settings, None
        self.own: dict[str, str] = {}
        self.reach = lru_cache(256)(self._reach)
        try:
            self.own = read_folder(workspace.roles, "roles/")
            if self.own:
                _ = self._rules
        except SetupError as error:
            self.problem = error.detached()

    @cached_property
    def _rules(self) -> RoleRules:
        return RoleRules(self.own)

    @property
    def is_set(self) -> bool:
        return bool(self.own or self.problem) or self.settings != RoleSettings()

    def against(self, asker: Asker, action: str, target: Target, names_host_file: bool) -> tuple[Rule, ...]:
        if self.problem:
            return (_UNLOADED,)
        if not (asker.roles or self.own):
            return (NO_ROLE,)
        context = Context(names_host_file, self.settings.second_reviewer)
        rules = self._rules.against(asker, action, target, context)
        # Cedar names only the `forbid`s, whose advice would mislead someone whom nothing permits.
        if rules and self._rules.against(asker, action, WHOLE_WORKSPACE, Context()) == (NO_ROLE,):
            return (NO_ROLE,)
        return rules

    def _reach(self, asker: Asker) -> frozenset[str]:
        return frozenset(a for a in role_actions() if not self.against(asker, a, WHOLE_WORKSPACE, False))


class Reach:
    """What someone may do in general, which decides what they are shown."""

    def __init__(self, actions: frozenset[str] | None) -> None:
        self._actions = actions

    def __contains__(self, action: str) -> bool:
        return self._actions is None or action in self._actions


class Roles:
    def __init__(self, gate: Gate, store: Store, authority: Authority) -> None:
        self._gate, self._store, self.authority = gate, store, authority

    def of(self, person: Person) -> tuple[str, ...]:
        """Those given by name, and those that come with a group."""
        given, settings = self._store.people.roles(person.name), self.authority.settings
        return tuple(
            r for r in ROLES if r in given or not set(person.groups).isdisjoint(getattr(settings, r))
        )

    def reach(self, actor: Actor) -> Reach:
        if actor.is_owner:
            return Reach(None)
        asker = self._asker(actor)
        return Reach(self.authority.reach(asker) if asker else frozenset())

    def against(
        self, actor: Actor, action: str, target: Target = WHOLE_WORKSPACE, *, names_host_file: bool = False
    ) -> tuple[Rule, ...]:
        if actor.is_owner:
            return ()
        asker = self._asker(actor)
        return self.authority.against(asker, action, target, names_host_file) if asker else (NO_ROLE,)

    def require(
        self,
        actor: Actor,
        action: str,
        target: Target = WHOLE_WORKSPACE,
        *,
        names_host_file: bool = False,
        request_id: str | None = None,
    ) -> None:
        """Raises Forbidden. Where the workspace has roles, that leaves a receipt."""
        if not (rules := self.against(actor, action, target, names_host_file=names_host_file)):
            return
        message = f"{quoted(action)} is refused: " + "; ".join(rule.message for rule in rules)
        hint = "; ".join(rule.hint for rule in rules if rule.hint) or None
        refusal = Forbidden("forbidden", message, hint, tuple(rule.id for rule in rules))
        if self.in_use:
            self._record(actor, action, target, request_id, refusal)
        raise refusal

    @property
    def in_use(self) -> bool:
        return self.authority.is_set or self._store.people.any_has_role()

    def adopt(self, authority: Authority) -> None:
        """Inside a transaction. The record is told whenever who may do what differs from before."""
        store = self._store
        store.database.on_failure(partial(setattr, self, "authority", self.authority))
        self.authority = authority
        store.inbox.tell_watchers()
        told = {"roles": authority.settings.model_dump(), "files": authority.own}
        now = digest(told) if authority.is_set else ""
        if now != (store.settings.get(_RECORDED) or ""):
            store.settings.set(_RECORDED, now)
            self._gate.recorder.append("system", detail=Detail(event="roles_loaded", arguments=told))

    def health(self) -> dict[str, object]:
        problem = self.authority.problem
        return {"roles": {"problem": f"no role works until this is mended: {problem}"}} if problem else {}

    def _asker(self, actor: Actor) -> Asker | None:
        """Read anew each time, so that a lost role ends at once."""
        person = self._store.people.get(actor.id) if actor.role == "person" else None
        return Asker(person.name, person.groups, self.of(person)) if person else None

    def _record(
        self, actor: Actor, action: str, target: Target, request_id: str | None, refusal: Forbidden
    ) -> None:
        """It holds none of the arguments, and has a client's allowance for denials, so it fills no disk."""
        try:
            self._gate.throttle.spend(str(actor))
        except Refusal:
            raise Refusal("rate_limited", "too many of your requests were refused", refusal.message) from None
        with self._store.database:
            self._gate.recorder.append(
                "owner",
                operation_id=request_id,
                tool=action,
                status="denied",
                rules=refusal.rules,
                error=Problem.of(refusal),
                detail=Detail(by=str(actor), arguments={"target": str(target)}),
            )
