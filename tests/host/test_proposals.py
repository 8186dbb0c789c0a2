"""Deciding on proposals. tests/web/test_proposals.py has the real assessment, which is slow."""

import asyncio

import pytest

from broker.client import Forbidden, Refusal, result_of
from broker.domain.actors import OWNER, Actor
from broker.domain.proposals import Assessment
from broker.review import folders
from tests.audit.scribe import query
from tests.harness import local_host

pytestmark = pytest.mark.anyio

TOOL = "tasks.discover"
OLD = '@id("old") forbid (principal, action == Action::"experiments.list", resource);\n'
ONCE = f'@id("once") forbid (principal, action == Action::"{TOOL}", resource) when {{ context.tally.n > 1 }};'
FILES = {"once.cedar": ONCE, "tallies.toml": f'[n]\ntools = ["{TOOL}"]\n', "tests/none.toml": ""}


@pytest.fixture(autouse=True)
def no_findings(monkeypatch):
    async def assessed(job):
        return Assessment()

    monkeypatch.setattr("broker.host.proposals.assessed", assessed)


@pytest.fixture
async def team(tmp_path):
    async with local_host(tmp_path, rules=OLD) as local:
        for name in ("rita", "sam"):
            await local.add_person(name, roles=["reviewer"])
        yield local


async def propose(local, files=FILES, person="rita"):
    made = result_of(await local.perform("propose_rules", {"files": files}, person=person))
    while local.store.proposals.get(made["proposal_id"]).assessment is None:
        await asyncio.sleep(0.005)
    return {"proposal_id": made["proposal_id"]}


async def failure(local, action, arguments=None, person="rita"):
    return (await local.perform(action, arguments, person=person)).error.code


def own_rules(local):
    return [rule.id for rule in local.registry.policy.rules if not rule.shipped]


async def test_approval_puts_exactly_that_set_in_force_and_a_rollback_undoes_it(team):
    agent, folder = await team.agent([TOOL]), team.workspace.policies
    await agent.result(TOOL)
    (folder / "README.md").write_text("kept")
    saved_on_windows = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in FILES.items()}
    proposal = await propose(team, saved_on_windows)
    assert own_rules(team) == ["old"]
    result_of(await team.perform("approve_rules", proposal, person="rita"))
    assert (await agent.call(TOOL)).error.rules == ("once",)
    assert folders.read_folder(folder) == team.store.rule_sets.get("in_force") == FILES
    assert await failure(team, "approve_rules", proposal) == "not_found"

    result_of(await team.perform("roll_back_rules", person="sam"))
    assert (own_rules(team), folders.read_folder(folder)) == (["old"], {"local.cedar": OLD})
    assert (folder / "README.md").exists()
    changes = [(r.detail.event, r.detail.by) for r in team.receipts if r.kind == "system"]
    assert changes == [("policy_approved", "person:rita"), ("policy_rolled_back", "person:sam")]
    who = "SELECT proposed_by, actor FROM rule_changes WHERE rule = 'once' ORDER BY seq"
    seen = await asyncio.to_thread(query, team.workspace, who)
    assert seen == [("person:rita", "person:rita"), (None, "person:sam")]


async def test_a_start_finishes_writing_the_approved_set(tmp_path, monkeypatch):
    def half_written(folder, files):
        (folder / "once.cedar").write_text(ONCE)
        raise OSError(28, "No space left on device")

    async with local_host(tmp_path, rules=OLD) as local:
        with monkeypatch.context() as patch:
            patch.setattr(folders, "write_folder", half_written)
            digest = (await local.act("approve_rules", **await propose(local, person=None)))["policy_digest"]
            assert "No space" in (await local.act("status"))["rules"]["problem"]
            assert await failure(local, "reload_policy", person=None) == "not_written"
    async with local_host(tmp_path) as local:
        assert (local.registry.policy.digest, folders.read_folder(local.workspace.policies)) == (
            digest,
            FILES,
        )
        await local.act("roll_back_rules")
        assert own_rules(local) == ["old"]


async def test_approval_is_refused_once_what_it_rests_on_has_changed(team):
    first, second = await propose(team), await propose(team, {}, "sam")
    edit = team.workspace.policies / "draft.cedar"
    edit.write_text("// not reloaded")
    assert await failure(team, "approve_rules", first) == "folder_edited"
    edit.unlink()
    await team.act("set_roles", name="sam", roles=[])
    assert await failure(team, "approve_rules", second) == "stale_proposal"
    await team.act("set_roles", name="sam", roles=["reviewer"])
    both = await asyncio.gather(
        *(team.perform("approve_rules", each, person="sam") for each in (first, second))
    )
    assert [done.error and done.error.code for done in both] == [None, "stale_proposal"]
    assert own_rules(team) == ["once"]


async def test_with_a_second_reviewer_one_alone_changes_nothing(team):
    team.workspace.config.write_text("[roles]\nsecond_reviewer = true")
    await team.act("reload_roles")
    proposal = await propose(team)
    alone = [
        ("approve_rules", proposal),
        ("reload_policy", {}),
        ("roll_back_rules", {}),
        ("reset_tally", {"tally": "n"}),
    ]
    for action, arguments in alone:
        with pytest.raises(Forbidden) as caught:
            await team.perform(action, arguments, person="rita")
        assert caught.value.rules == ("second-reviewer",)
    assert "second reviewer" in team.host.proposals.shown_to(Actor("person", "rita"))[0].obstacle
    result_of(await team.perform("approve_rules", proposal, person="sam"))
    assert own_rules(team) == ["once"]


async def test_only_the_owner_lets_a_shipped_rule_be_replaced(team):
    proposal = await propose(team, {"overrides/paths.cedar": ""})
    with pytest.raises(Forbidden, match="overrides"):
        await team.perform("approve_rules", proposal, person="sam")
    await team.act("approve_rules", **proposal)
    await team.act("roll_back_rules")
    with pytest.raises(Forbidden, match="overrides"):
        await team.perform("roll_back_rules", person="sam")


async def test_a_file_name_leads_nowhere_but_the_folder(team):
    names = ["../roles/me.cedar", "/tmp/a.cedar", "roles/a.cedar", "tests/../../broker.toml", "broker.toml"]
    names += [".a.cedar", "a\\b.cedar", "a\0.cedar", "a.cedar\n", "x" * 300 + ".cedar", "shipped/paths.cedar"]
    for files in [*({name: ""} for name in names), {"a.cedar": "", "A.cedar": ""}]:
        with pytest.raises(Refusal, match="`files`"):
            await team.perform("propose_rules", {"files": files}, person="rita")
    assert team.store.proposals.all() == []


async def test_each_person_has_one_proposal_and_only_reviewers_see_it(team):
    await team.add_person("al", roles=["auditor", "operator"])
    await propose(team, {})
    latest = await propose(team)
    assert [each.proposal_id for each in team.host.proposals.shown_to(OWNER)] == [latest["proposal_id"]]
    assert team.host.proposals.shown_to(Actor("person", "al")) == []
    result_of(await team.perform("reject_rules", latest, person="sam"))
    assert (team.host.proposals.shown_to(OWNER), own_rules(team)) == ([], ["old"])


async def test_an_assessment_that_a_stop_cut_short_is_made_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("broker.host.proposals.assessed", lambda job: asyncio.Event().wait())
        async with local_host(tmp_path) as local:
            proposal = {"proposal_id": (await local.act("propose_rules", files=FILES))["proposal_id"]}
            assert await failure(local, "approve_rules", proposal, None) == "not_assessed"
    async with local_host(tmp_path) as local:
        await local.act("status")
        await local.act("approve_rules", **proposal)
