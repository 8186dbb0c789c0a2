"""Tests of the rules for administration, as tables that say who may do what."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from broker.admin import role_rules
from broker.admin.role_rules import Asker, Context, RoleRules
from broker.domain.actors import TeamRole
from broker.domain.errors import SetupError, quoted
from broker.policy.rules import files_in, read_text


class _Test(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    person: str = "someone"
    roles: tuple[TeamRole, ...] = ()
    groups: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    rules: frozenset[str] | None = None
    """Those that deny."""
    client: role_rules.Client | None = None
    grant: role_rules.Grant | None = None
    account: role_rules.Account | None = None
    proposal: role_rules.Proposal | None = None
    names_host_file: bool = False
    second_reviewer: bool = False

    def __post_init__(self) -> None:
        if not (self.allow or self.deny):
            raise ValueError("a test names actions in `allow` or `deny`")


class _Suite(msgspec.Struct, forbid_unknown_fields=True):
    test: list[_Test]


def run_tests(rules: RoleRules, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each test of `folder`/tests by name, with what went wrong in it."""
    for path in files_in(folder / "tests", ".toml"):
        try:
            suite = msgspec.toml.decode(read_text(path, path.name), type=_Suite)
        except msgspec.DecodeError as error:
            raise SetupError("invalid_test", f"{path}: {error}") from None
        yield from ((f"{path.name}: {test.name}", list(_failures(rules, test))) for test in suite.test)


def _failures(rules: RoleRules, test: _Test) -> Iterator[str]:
    asker, context = (
        Asker(test.person, test.groups, test.roles),
        Context(test.names_host_file, test.second_reviewer),
    )
    target = test.client or test.grant or test.account or test.proposal or role_rules.Workspace()
    for action in (*test.allow, *test.deny):
        against = {rule.id for rule in rules.against(asker, action, target, context)}
        expected = test.rules or against - {"policy-error"} if action in test.deny else set()
        if against != expected or (action in test.deny and not against):
            outcome = f"denied by {', '.join(sorted(against))}" if against else "allowed"
            yield f"{quoted(action)} is {outcome}"
