"""What else happens in a release's workspace: a clerk refunds under tallies, and a team oversees it."""

from typing import Any

from broker.audit.mirror import mirror
from broker.client import Client, result_of
from scripts.fixture_story import Story
from tests.compatibility.stored import MIRROR
from tests.harness import eventually, terms

CONFIG = """
[external.billing.refund]
arguments = { customer = "string", amount = "integer", note = "string" }
optional = ["note"]
band = "standard"

[roles]
auditor = ["compliance"]
"""
FILES = {
    "policies/tallies.toml": """\
[refunded]
tools = ["billing.refund"]
sum = "input.amount"
per = ["input.customer"]
window = "24h"

[paid]
tools = ["billing.refund"]
per = ["input.customer"]
counts = "succeeded"
""",
    "policies/patterns.toml": "staff_number = '\\bEMP-\\d{6}\\b'\n",
    "policies/refunds.cedar": """\
@id("daily-refunds") @message("that would make {tally.refunded}")
forbid (principal, action == Action::"billing.refund", resource)
when { context.tally.refunded > 500 };

@id("two-refunds")
forbid (principal, action == Action::"billing.refund", resource)
when { context.tally.paid >= 2 };

@id("large-refund") @approval("finance") @quorum("2")
forbid (principal, action == Action::"billing.refund", resource)
when { context.input.amount > 200 }
unless { context.approvals.contains("large-refund") };

@id("names-staff") @adds_label("staff")
permit (principal, action == Action::"billing.refund", resource)
when { context.found.contains("staff_number") };

@id("no-staff-refunds")
forbid (principal, action == Action::"billing.refund", resource)
when { context.labels.contains("staff") };
""",
    "policies/guarantees/refunds.cedar": """\
@id("no-large-refund-unapproved")
forbid (principal, action == Action::"billing.refund", resource)
when { context.input.amount > 200 }
unless { context.approvals.contains("large-refund") };
""",
    "roles/local.cedar": """\
@id("short-grants")
forbid (principal, action == Action::"delegate", resource is Grant)
when { resource.duration_seconds > 3600 };
""",
}
PEOPLE: dict[str, dict[str, Any]] = {
    "first-voter": {"groups": ["finance"]},
    "second-voter": {"groups": ["finance"]},
    "reviewer": {"roles": ["reviewer"]},
    "operator": {"roles": ["operator"]},
    "auditor": {"groups": ["compliance"]},
}


def begin(story: Story) -> None:
    host = story.host
    for name, text in FILES.items():
        (host.root / name).parent.mkdir(exist_ok=True)
        (host.root / name).write_text(text)
    host.act("reload_roles")
    story.noted["policy_digest"] = host.act("reload_policy")["policy_digest"]
    story.noted["refunds"] = {}
    for name, arguments in PEOPLE.items():
        story.add_person(name, **arguments)

    policy = terms(["billing.refund"], duration_seconds=86400)
    grant_id = host.act("delegate", client_id=story.enroll("clerk"), policy=policy)["grant_id"]
    with story.client("clerk", grant_id) as clerk:
        for label, customer in (("paid", "regular"), ("erased", "forgotten")):
            clerk.report(refund(story, clerk, label, "running", customer, 200), "succeeded", "done")
        refund(story, clerk, "labelled", "denied", "staff", 1, note="for EMP-123456")

    # The mirror is left behind, so that its next run has an erasure to carry out.
    with story.person("auditor") as auditor:
        eventually(lambda: not mirror(host.folder / MIRROR, auditor).unsigned)
    story.noted["erased"] = host.act("erase", match="forgotten", reason="asked")["receipts"]

    with story.person("reviewer") as reviewer:
        files = result_of(reviewer.act("read_rules"))["files"]
        files["refunds.cedar"] = files["refunds.cedar"].replace("> 500", "> 100")
        result_of(reviewer.act("propose_rules", {"files": files, "note": "Cap refunds at 100"}))
        eventually(lambda: reviewer.inbox().proposals[0].obstacle is None, 120)


def leave_things_open(story: Story) -> None:
    with story.client("clerk", story.noted["grants"]["clerk"]) as clerk:
        refund(story, clerk, "running", "running", "regular", 150)
        waiting = refund(story, clerk, "voted", "pending_approval", "large", 300)
    with story.person("first-voter") as voter:
        target = {"client_id": story.noted["clients"]["clerk"], "operation_id": waiting}
        result_of(voter.act("resolve", target | {"decision": "approve"}))


def refund(
    story: Story, clerk: Client, label: str, status: str, customer: str, amount: int, **more: str
) -> str:
    arguments = {"customer": customer, "amount": amount, **more}
    operation = clerk.call("billing.refund", arguments)
    assert operation.status == status, operation
    story.noted["refunds"][label] = {"arguments": arguments, "request_id": operation.operation_id}
    return operation.operation_id
