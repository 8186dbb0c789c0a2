"""Rules from afar, from one reviewer's command line to another's browser."""

import json

import pytest

from broker.client import result_of
from tests.harness import GOAL, HostProcess, run_cli
from tests.web.scene import link

RULE = """
@id("no-drafts") @message("<b>no</b> drafts")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name like "draft*" };
"""
GUARANTEE = '@id("never-saves") forbid (principal, action == Action::"experiments.save", resource);'
TEST = '[[test]]\nname = "lists nothing"\ntool = "tasks.discover"\nexpect = "deny"\n'


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    config = '[roles]\nreviewer = ["security"]\nsecond_reviewer = true'
    with HostProcess(tmp_path_factory.mktemp("proposals"), config=config, rules="// The first set.") as host:
        host.rita, host.sam = (host.person(name, groups=["security"]) for name in ("rita", "sam"))
        yield host


def afar(host, person, *arguments):
    place = ["--url", host.url, "--ca", host.workspace.certificate, "--credential", person.credential]
    return run_cli(*arguments, *place, root=host.folder / "laptop", cwd=host.folder)


def test_a_proposal_with_a_failed_test_and_a_broken_guarantee_is_not_approved(team):
    for name, text in {
        "guarantees/saves.cedar": GUARANTEE,
        "tests/lists.toml": TEST,
        "stray.txt": "",
    }.items():
        (path := team.folder / "faulty" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    done = afar(team, team.rita, "policy", "propose", "faulty", "--json")
    assert (done.returncode, "stray.txt" in done.stderr) == (1, True), done.stderr
    proposal = json.loads(done.stdout)
    failed, broken = proposal["assessment"]["faults"]
    assert ("lists nothing" in failed, "`never-saves` is broken" in broken) == (True, True)
    assert (
        team.owner.act("approve_rules", {"proposal_id": proposal["proposal_id"]}).error.code
        == "invalid_policy"
    )
    assert afar(team, team.rita, "deny", proposal["proposal_id"][:8]).returncode == 0


def test_a_second_reviewer_approves_in_the_browser_what_the_first_proposed(team, context):
    from playwright.sync_api import expect

    agent, draft = team.agent(), GOAL | {"name": "draft of a private matter"}
    result_of(agent.call("experiments.save", draft))
    with context.new_page() as page:
        page.goto(link(team.sam))
        page.get_by_role("link", name="Inbox").click()
        assert afar(team, team.rita, "policy", "pull", "rules").returncode == 0
        assert (team.folder / "rules" / "local.cedar").read_text() == "// The first set."
        (team.folder / "rules" / "drafts.cedar").write_text(RULE)
        done = afar(team, team.rita, "policy", "propose", "rules", "--note", "No <i>drafts</i>")
        assert done.returncode == 0, done.stderr
        proposal_id = done.stdout.split()[1]
        whole = afar(team, team.sam, "inbox", proposal_id[:8]).stdout
        for words in (
            "was allow, is deny (no-drafts)",
            '"name": "draft',
            "1 newly denied",
            '+@id("no-drafts")',
        ):
            assert words in whole
        assert "private matter" not in whole
        assert afar(team, team.rita, "approve", proposal_id).returncode == 3

        card = page.get_by_role("article", name="No <i>drafts</i>")
        expect(card).to_contain_text("1 newly denied")
        expect(card.locator(".rule")).to_contain_text("draft")
        card.get_by_role("button", name="Put in force").click()
        expect(page.get_by_text("Put the proposal from rita in force")).to_be_visible()
        expect(card).to_contain_text("Put in force by sam")
    assert agent.call("experiments.save", draft).error.rules == ("no-drafts",)

    proposed = afar(team, team.sam, "policy", "rollback")
    assert (proposed.returncode, agent.call("experiments.save", draft).status) == (3, "denied")
    assert afar(team, team.rita, "approve", proposed.stdout.split()[1]).returncode == 0
    result_of(agent.call("experiments.save", draft))
    assert team.cli("audit", "verify", "--deep").returncode == 0
