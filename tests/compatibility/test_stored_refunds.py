"""What 0.2.0 began to store opens and goes on: tallies, quorums, external calls, erasures and roles."""

import pytest

from broker.audit.mirror import mirror
from broker.audit.reading import open_record
from broker.audit.verify import verify
from broker.client import Owner, Refusal, result_of
from tests.compatibility.stored import MIRROR, Stored, releases
from tests.harness import eventually, terms
from tests.ops.support import served

each_release = pytest.mark.parametrize("release", releases(since="0.2.0"), ids=lambda folder: folder.name)


def refund(clerk, customer, amount):
    return clerk.call("billing.refund", {"customer": customer, "amount": amount})


@each_release
def test_its_mirror_verifies_untouched_and_holds_the_model_and_the_settings(release, tmp_path):
    stored = Stored(release, tmp_path)
    assert verify(file=tmp_path / MIRROR, deep=True).simulation_runs == 2
    for file in (stored.workspace.archive, tmp_path / MIRROR):
        with open_record(file=file) as record:
            assert record.execute("SELECT count(*) FROM simulation_models").fetchall() == [(1,)]
            query = "SELECT change, after FROM configuration_changes WHERE setting = 'bounds.page_items'"
            assert record.execute(query).fetchall() == [("added", "40")]


@each_release
def test_refunds_and_their_oversight_go_on(release, tmp_path):
    stored = Stored(release, tmp_path).take_over()
    with (
        served(stored.workspace, clock=stored.clock()) as host,
        Owner(root=stored.workspace.root) as owner,
        stored.client("clerk") as clerk,
    ):
        tallies_go_on_and_the_running_call_is_reported(stored, clerk)
        the_pattern_still_labels(stored, clerk)
        the_second_vote_meets_the_quorum(stored, clerk)
        what_was_erased_stays_used_and_counted(stored, clerk)
        roles_reach_what_they_did(stored)
        the_mirror_catches_up(stored)
        the_guarantee_refuses_a_weaker_rule(stored, owner)
        the_proposal_is_decided(stored, clerk, host.registry.policy.digest)
    report = verify(stored.workspace, against=[stored.kept_checkpoint()], deep=True)
    assert report.erased == stored.story["erased"] > 0


def tallies_go_on_and_the_running_call_is_reported(stored, clerk):
    over = refund(clerk, "regular", 151).error
    assert (over.rules, over.message) == (("daily-refunds",), "that would make 501")
    running = stored.story["refunds"]["running"]["request_id"]
    assert clerk.inspect(running).status == "running"
    assert result_of(clerk.report(running, "succeeded", "done")) == "done"
    assert refund(clerk, "regular", 1).error.rules == ("two-refunds",)


def the_pattern_still_labels(stored, clerk):
    labelled = clerk.call("billing.refund", stored.story["refunds"]["labelled"]["arguments"])
    assert labelled.error.rules == ("no-staff-refunds",)


def the_second_vote_meets_the_quorum(stored, clerk):
    waiting = stored.story["refunds"]["voted"]["request_id"]
    vote = {"client_id": stored.story["clients"]["clerk"], "operation_id": waiting, "decision": "approve"}
    for name, status in (("first-voter", "pending_approval"), ("second-voter", "running")):
        with stored.person(name) as voter:
            voter.act("resolve", vote)
        assert clerk.inspect(waiting).status == status


def what_was_erased_stays_used_and_counted(stored, clerk):
    repeat = clerk.call("billing.refund", **stored.story["refunds"]["erased"])
    assert (repeat.status, repeat.error.code) == ("succeeded", "erased")
    assert "that would make 501" in refund(clerk, "forgotten", 301).error.message


def roles_reach_what_they_did(stored):
    def delegate(name, duration_s):
        policy = terms(["tasks.discover"], duration_seconds=duration_s)
        with stored.person(name) as person:
            return person.act("delegate", {"client_id": stored.story["clients"]["runner"], "policy": policy})

    assert delegate("operator", 3600).status == "succeeded"
    with pytest.raises(Refusal, match="short-grants"):
        delegate("operator", 3601)
    with pytest.raises(Refusal, match="`delegate` is refused"):
        delegate("reviewer", 3600)


def the_mirror_catches_up(stored):
    copy = stored.folder / MIRROR
    assert verify(file=copy).erased == 0
    stored.sign_anew(copy)
    with stored.person("auditor") as auditor:
        eventually(lambda: mirror(copy, auditor).size > stored.story["record"]["size"])
    assert verify(file=copy).erased == stored.story["erased"]


def the_guarantee_refuses_a_weaker_rule(stored, owner):
    file = stored.workspace.policies / "refunds.cedar"
    text = file.read_text()
    file.write_text(text.replace("> 200", "> 201"))
    assert "no-large-refund-unapproved" in owner.act("reload_policy").error.message
    file.write_text(text)


def the_proposal_is_decided(stored, clerk, policy_digest):
    with stored.person("reviewer") as reviewer:
        (proposal,) = reviewer.inbox().proposals
        assert (proposal.note, proposal.assessment.faults) == ("Cap refunds at 100", [])
        approval = reviewer.act("approve_rules", {"proposal_id": proposal.proposal_id})
    if policy_digest == stored.story["policy_digest"]:
        result_of(approval)
        assert refund(clerk, "new", 101).error.rules == ("daily-refunds",)
    else:  # It was assessed against the shipped rules and tools of its release.
        assert approval.error.code == "stale_proposal"
