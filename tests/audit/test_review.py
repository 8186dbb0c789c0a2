"""The guide's ten questions, and the views behind them, asked of one story that a real host lived through."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from broker.audit.reading import open_record, policy_document
from broker.audit.verify import verify
from broker.client import result_of
from broker.domain.errors import Refusal
from broker.policy.engine import Policy
from broker.shipped import DOCS
from broker.workspace import Workspace
from tests.audit.scribe import query
from tests.gate.bank import forbid
from tests.harness import HostProcess, local_host
from tests.upstream.support import Scripted
from tests.wire import Wire, reply

GUIDE = re.search(r"```sql\n(.*?)```", (DOCS / "auditor.md").read_text(), re.DOTALL)[1]
QUESTIONS = GUIDE.strip().split("\n\n")
MAIL = """
[external.mail.send]
arguments = { to = "string", link = "string" }
emails = ["to"]
urls = ["link"]
band = "standard"
record_results = true
[external.mail.purge]
"""
ROLES = '[roles]\nauditor = ["finance"]\n'
SEND = '== Action::"mail.send"'
RIVALS = forbid('context has email && context.email.domain == "rival.test"', SEND, "rivals")
STEADY = forbid('context.input.to == "a; // b"', SEND, "steady", '@message("not @id(\\"this\\"); \\\\")')
OLD = forbid('context.input.to == "old"', SEND, "old")
MASK = forbid('context.found.contains("card")', '== Action::"release"', "mask", '@masks("card")')


def accept(host):
    host.act("accept_upstream", name="crm", digest=host.act("review_upstream", name="crm")["digest"])


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    first, second = Scripted(folder / "first"), Scripted(folder / "second")
    rules = STEADY + OLD + RIVALS.replace("rival.test", "nobody.test")
    with HostProcess(folder, "--http-mcp", config=MAIL + first.table("crm"), rules=rules) as host:
        accept(host)
        alice = host.person("alice", groups=["finance"])
        intern, _ = host.enroll("intern")
        tools = ["mail.send", "mail.purge", "crm.act", "grants.delegate"]
        support = host.agent(tools, name="support", delegates=[intern], on_behalf_of="alice")
        sub = {"capabilities": ["crm.act"], "duration_seconds": 60, "limits": {"tool_calls": 1}}
        result_of(support.call("grants.delegate", {"client_id": intern, "policy": sub}))

        laid_out_anew = '// The same; "as before\n' + STEADY.replace(" when ", "\n  when // why;\n")
        (host.workspace.policies / "local.cedar").write_text(laid_out_anew + RIVALS + MASK + "// end;")
        host.act("reload_policy")
        host.act("reload_policy")

        to = "Bo <bo@example.com>, cy@partner.test, di@partner.test"
        sent = support.call("mail.send", {"to": to, "link": "https://Files.test/a"})
        support.report(sent.operation_id, "succeeded", result={"card": "4111 1111 1111 1111"})
        assert support.call("mail.send", {"to": "x@rival.test", "link": "https://x.test/"}).status == "denied"
        purge = support.call("mail.purge")
        target = {"client_id": support.client_id, "operation_id": purge.operation_id}
        result_of(alice.act("resolve", target | {"decision": "deny", "reason": "not today"}))
        lost = support.call("crm.act", {"do": "die"})

        with pytest.raises(Refusal):
            support.call("crm.export")
        with Wire.of(host, support) as wire:
            reply(wire.send(wire.mcp("crm_dump", {})))
            wire.token = "guess"
            for _ in range(3):
                assert reply(wire.send(wire.execute("crm.act", {})))[0] == 401

        renewed = host.act("renew", grant_id=support.grant_id)["grant_id"]
        host.act("set_groups", name="alice", groups=[])
        host.act("set_roles", name="alice", roles=["auditor"])
        host.workspace.roles.mkdir()
        (host.workspace.roles / "own.cedar").write_text('@id("frozen") forbid (principal, action, resource);')
        host.workspace.config.write_text(MAIL + first.table("crm") + ROLES)
        host.act("reload_roles")
        host.act("remove_person", name="alice")
        host.act("revoke", client_id=intern, expected_revision=1)
        host.workspace.config.write_text(MAIL + second.table("crm") + ROLES)
        accept(host)
        host.stop()
        (host.workspace.roles / "own.cedar").unlink()
        host.start().kill()
        host.start()
    return SimpleNamespace(
        workspace=host.workspace, servers=(first, second), lost=lost, grants=(support.grant_id, renewed)
    )


def test_each_question_of_the_guide_has_its_right_answer(told):
    with open_record(told.workspace) as record:
        answers = [record.execute(question).fetchall() for question in QUESTIONS]
        last_start = record.execute(
            "SELECT seq, recorded_at FROM receipts WHERE event = 'started'"
        ).fetchall()[-1]
    access, rules, upstreams, approvals, domains, shown, stopped, refused, unknown, crashes = answers
    tools = ["mail.send", "mail.purge", "crm.act", "grants.delegate"]
    assert access == [
        ("owner_credential_issued", "host", None, None, None),
        ("person_added", "owner", None, "alice", None),
        ("client_enrolled", "owner", "intern", None, None),
        ("client_enrolled", "owner", "support", None, None),
        ("granted", "owner", "support", "alice", tools),
        ("sub_granted", "client", "intern", "alice", ["crm.act"]),
        ("ended_by_renewal", "owner", "intern", "alice", ["crm.act"]),
        ("renewed", "owner", "support", "alice", tools),
        ("groups_set", "owner", None, "alice", None),
        ("roles_set", "owner", None, "alice", None),
        ("person_removed", "owner", None, "alice", None),
        ("revoked", "owner", "support", "alice", tools),
        ("client_revoked", "owner", "intern", None, None),
    ]
    assert rules == [
        ("owner", None, "added", "mask"),
        ("owner", None, "removed", "old"),
        ("owner", None, "changed", "rivals"),
        ("owner", None, "added", "frozen"),
        ("host", None, "removed", "frozen"),
    ]
    ((actor, setting, *commands),) = upstreams
    assert (actor, setting) == ("owner", "upstreams.crm.command")
    assert [json.loads(command) for command in commands] == [server.command for server in told.servers]
    assert approvals == [("person:alice", "denied", "mail.purge", ["band-elevated"], "not today")]
    assert [row[:3] for row in domains] == [
        (to, "support", "mail.send") for to in ("files.test", "partner.test")
    ]
    assert "cy@partner.test" in json.loads(domains[0][3])["to"]
    assert shown == [
        ("mail.send", '{"card":"[masked card]"}'),
        ("mail.purge", None),
    ]  # The second is Alice's reason.
    assert stopped == [("band-elevated", 0, 0, ["mail.purge"]), ("rivals", 1, 0, ["mail.send"])]
    assert refused == [
        ("api", "unauthenticated", None, 3, []),
        ("api", "unknown_tool", "support", 1, ["crm.export"]),
        ("mcp", "unknown_tool", "support", 1, ["crm_dump"]),
    ]
    assert unknown == [("support", "crm.act", told.lost.operation_id)]
    assert crashes == [last_start]


def test_a_renewal_names_the_grant_that_it_replaces(told):
    renewals = "SELECT replaces, grant_id FROM access_changes WHERE change = 'renewed'"
    assert query(told.workspace, renewals) == [told.grants]


def test_roles_show_whether_given_by_name_or_by_group(told):
    by_name = "SELECT person, roles FROM access_changes WHERE change = 'roles_set'"
    by_group = "SELECT actor, setting, after FROM configuration_changes WHERE setting LIKE 'roles%'"
    assert query(told.workspace, by_name) == [("alice", ["auditor"])]
    assert query(told.workspace, by_group) == [("owner", "roles.auditor", '["finance"]')]


def test_the_view_cuts_files_into_the_rules_that_cedar_reads(told):
    with open_record(told.workspace) as record:
        first = "SELECT rule, file, policy_digest FROM rule_changes WHERE is_first"
        rows = record.execute(first).fetchall()
        policy = Policy.from_document(policy_document(record, rows[0][2]))
    assert sorted(row[:2] for row in rows) == sorted((rule.id, rule.file) for rule in policy.rules)


def test_only_admitted_calls_went_out_and_each_place_is_named_once(told):
    assert query(told.workspace, "SELECT kind, destination, status, user_id FROM outbound ORDER BY ALL") == [
        *(
            ("address", to, "succeeded", "alice")
            for to in ("bo@example.com", "cy@partner.test", "di@partner.test")
        ),
        *(("domain", to, "succeeded", "alice") for to in ("example.com", "files.test", "partner.test")),
        ("upstream", "crm", "unknown", "alice"),
        ("upstream", "mail", "succeeded", "alice"),
    ]


@pytest.mark.anyio
async def test_the_changes_outlive_an_erasure_of_everything(told, tmp_path):
    workspace = Workspace(shutil.copytree(told.workspace.root, tmp_path / "workspace"))
    kept = [
        "SELECT seq, rule, change, after FROM rule_changes WHERE policy_digest IS NOT NULL",
        "SELECT seq, change, client, grant_id FROM access_changes",
        "SELECT seq, setting, before, after FROM configuration_changes",
        "SELECT seq, destination FROM outbound WHERE kind = 'upstream' ORDER BY seq",
    ]
    with open_record(workspace) as record:
        before = [record.execute(question).fetchall() for question in kept]
    async with local_host(tmp_path) as host:
        report = await host.act("erase", match=str(told.servers[0].folder), reason="asked", dry_run=True)
        assert "the names and settings in receipts' remnants" in str(report)
        await host.pass_time(1)
        await host.act("erase", before=host.clock.now(), reason="old")
    verify(workspace)
    with open_record(workspace) as record:
        assert [record.execute(question).fetchall() for question in kept] == before
        answers = [record.execute(question).fetchall() for question in QUESTIONS]
    assert (answers[4], answers[5], answers[7]) == ([], [("mail.send", None), ("mail.purge", None)], [])
