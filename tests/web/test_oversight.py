"""Overview, Activity, Policies and Help say what is true, and what matters comes first."""

import csv
import html
import re
import time
from contextlib import closing
from types import SimpleNamespace

import duckdb
import pytest

from broker import manual
from broker.client import Client, result_of
from broker.mcp.docs import read_doc, search_docs
from tests.harness import EXPERIMENT_TOOLS, GOAL, HostProcess, eventually, prepared, terms
from tests.upstream.support import ACT, Scripted, tool
from tests.web.scene import Visitor, link

RULES = """
@id("watch") @shadow forbid (principal, action == Action::"tasks.discover", resource);
@id("long") forbid (principal, action == Action::"simulation.start", resource)
when { context.cost.simulated_seconds > 50 };
"""
TALLIES = '[looks]\ntools = ["tasks.discover"]\nwindow = "24h"\n[saves]\ntools = ["experiments.save"]\n'
OFFER = '[offers.lab]\ngroups = ["engineers"]\nallow = ["tasks.*"]\n'


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A host that these tests may damage."""
    folder = tmp_path_factory.mktemp("oversight")
    server = Scripted(folder / "s", ACT, tool("pay"))
    with HostProcess(folder, config=server.table() + OFFER, rules=RULES) as host:
        (host.root / "policies" / "tallies.toml").write_text(TALLIES)
        host.act("reload_policy")
        visitor = Visitor(link(host.owner))
        with closing(visitor.http):
            yield SimpleNamespace(host=host, server=server, get=visitor.get, post=visitor.post)


def words(reply, start="<main", end="</main>"):
    assert start in reply.text
    part = reply.text.partition(start)[2].partition(">")[2].partition(end)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", part)).split())


def needs(own):
    return words(own.get("/"), 'id="needs"', "</section>")


def card(own, grant_id):
    return words(own.get("/", q=str(grant_id)), f'id="grant-{grant_id}"', "other terms")


def seqs(reply):
    return [int(seq) for seq in re.findall(r">#(\d+)<", reply.text)]


def test_an_upstream_in_trouble_comes_first_with_its_fix_and_a_true_count(own):
    host, server = own.host, own.server
    assert "broker upstream accept s" in needs(own)
    assert "has been accepted" in own.post("/upstreams/s/retry").text
    host.act("accept_upstream", name="s", digest=host.act("review_upstream", name="s")["digest"])
    eventually(lambda: "2 of 2 accepted tools served" in words(own.get("/")))
    assert needs(own) == "Nothing needs you now."

    server.offer(ACT, tool("pay", description="changed"), tool("new"), broken=True)
    own.post("/upstreams/s/retry")
    assert "1 of 2 accepted tools served, 2 held back" in words(own.get("/"))
    assert "broker upstream diff s" in needs(own)
    host.agent(["s.act"]).call("s.act", {"do": "die"})
    eventually(lambda: "The upstream s is down" in needs(own))
    assert "0 of 2 accepted tools served" in words(own.get("/"))
    assert "is not available" in own.post("/upstreams/s/retry").text
    server.offer(ACT, tool("pay"))
    assert "answered" in own.post("/upstreams/s/retry").text
    assert needs(own) == "Nothing needs you now."


def test_a_spent_grant_comes_first_bounds_its_sub_grant_and_is_renewed(own):
    host = own.host
    helper_id, _ = host.enroll("helper")
    agent = host.agent(["tasks.discover", "grants.delegate"], name="busy", calls=4, delegates=[helper_id])
    narrower = terms(["tasks.discover"], calls=2, size=0, runs=0, duration_seconds=900)
    child = result_of(agent.call("grants.delegate", {"client_id": helper_id, "policy": narrower}))["grant_id"]
    assert "Calls 0 used, 2 left" in card(own, child)
    for _ in range(3):
        agent.call("tasks.discover")
    assert "Calls 0 used, 0 left Its limit is 2, but a grant above it has no more" in card(own, child)
    assert "Tally looks 3 per client, in the last 1d" in card(own, agent.grant_id)
    assert "saves" not in card(own, agent.grant_id)
    assert "client busy 3" in words(own.get("/policies/tallies"))

    client_id, _ = host.enroll("crowd")
    for _ in range(25):
        host.act("delegate", client_id=client_id, policy=terms())

    def listed(**query):
        return re.findall(r'id="grant-(.*?)"', own.get("/", **query).text)

    assert str(agent.grant_id) not in listed()
    assert "busy is running out. Calls: 0 left." in needs(own)
    assert listed(sort="least left")[:2] == listed(q="HELP") == [str(agent.grant_id), child]
    assert len(listed(q="crowd")) + len(listed(q="crowd", offset=20)) == 25
    assert "Renewed the grant of busy" in words(own.post(f"/grants/{agent.grant_id}/renew"))
    assert "busy" not in needs(own)
    assert "busy revoked or renewed" in card(own, agent.grant_id)
    assert "lab engineers tasks.* 1h" in words(own.get("/"))


def test_a_grant_that_expires_under_its_client_needs_the_owner(own):
    agent = own.host.agent(name="brief", duration_seconds=1)
    agent.call("tasks.discover")
    eventually(lambda: "brief is present, but its grant has expired" in needs(own))
    own.host.act("revoke", grant_id=str(agent.grant_id))


def test_an_imagined_call_agrees_with_the_gate_or_says_what_it_assumed(own):
    host, agent = own.host, own.host.agent(name="imagined")
    handle = prepared(agent, duration_s=2)["preparation"]
    policy = terms(EXPERIMENT_TOOLS, tasks=["so101-push"], resources=[f"grant:{agent.grant_id}"])
    other_id = host.act("delegate", client_id=agent.client_id, policy=policy)["grant_id"]

    def explained(arguments, grant=""):
        text = str(arguments).replace("'", '"')
        return words(
            own.post("/policies", tool="simulation.start", arguments=text, grant=grant), 'id="explan'
        )

    with Client(agent.credential, other_id, root=host.root) as other:
        for client, runs, rule in [(agent, 26, "long"), (other, 1, "task-scope")]:
            call = {"preparation": handle, "runs": runs, "seed": 1}
            assert client.call("simulation.start", call).error.rules == (rule,)
            assert f": deny {rule} " in explained(call, client.grant_id)
    allowed = explained({"preparation": handle, "runs": 25, "seed": 1}, agent.grant_id)
    assert (": allow" in allowed, "assumes" in allowed) == (True, False)
    guessed = explained({"runs": 26}, other_id)
    assert ("were not looked up" in guessed, "simulates 0 seconds" in guessed) == (True, True)
    assert ": deny An error, which denies: the gate refuses these arguments" in explained({"runs": -5})
    printed = host.cli("policy", "explain", "--tool", "simulation.start", "--arguments", '{"runs": 5}').stdout
    assert "assumed: it simulates 0 seconds" in printed


def test_a_failed_reload_is_shown_until_one_succeeds(own):
    broken = own.host.root / "policies" / "broken.cedar"
    broken.write_text("forbid (")
    assert own.host.owner.act("reload_policy").error
    assert re.search("The last reload failed.*broken.cedar", words(own.get("/policies")))
    assert "last reload of the rules failed" in needs(own)
    broken.unlink()
    own.host.act("reload_policy")
    assert "last reload" not in words(own.get("/policies")) + needs(own)


def test_activity_finds_counts_and_exports_refusals(own):
    name = "=1+1 é"
    agent, twin = own.host.agent(name=name, size=10), own.host.agent(name=name)
    shadowed = twin.call("tasks.discover")
    denied = agent.call("experiments.save", GOAL | {"task": "so101-push"})
    withheld = agent.call("experiments.list")
    assert (withheld.status, withheld.error.code) == ("succeeded", "withheld")
    assert "shadow watch" in words(own.get("/activity", rule="watch", operation_id=shadowed.operation_id[:8]))

    asked = {"refused": "1", "grant_id": str(agent.grant_id)[:8].upper(), "since": "2020-01-01"}
    listed = own.get("/activity", **asked)
    assert seqs(listed) == [withheld.receipt.seq, denied.receipt.seq]
    assert "2 receipts match" in words(listed)
    assert f"{name} ({agent.client_id[:8]})" in words(listed, "<tbody")
    assert f"{name} ({twin.client_id[:8]})" in words(
        own.post(f"/grants/{twin.grant_id}/renew"), 'id="notice"', "</p>"
    )
    timeline = own.get(f"/activity/{withheld.receipt.seq}", **asked)
    assert 'badge bad">withheld' in listed.text
    assert "succeeded</span>" not in listed.text + timeline.text
    assert f"/activity/{denied.receipt.seq}?grant_id=" in listed.text
    assert re.search(r'/activity\?grant_id=\w{8}&amp;since=2020-01-01&amp;refused=1">Activity', timeline.text)

    minute = re.search(r'datetime="(.{16})', listed.text.partition("<tbody")[2])[1]
    assert withheld.receipt.seq in seqs(own.get("/activity", since=minute, until=minute))
    assert seqs(own.get("/activity", **asked, until="2020-01-01")) == []

    rows = list(csv.DictReader(own.get("/activity.csv", **asked).content.decode("utf-8-sig").splitlines()))
    assert [(row["result"], row["client_name"][:7]) for row in rows] == [
        ("withheld", f"'{name}"),
        ("deny", f"'{name}"),
    ]


def test_an_erased_receipt_reads_as_erased(own):
    denied = own.host.agent().call("experiments.save", GOAL | {"task": "so101-push", "name": "zebulon"})
    own.host.act("erase", match="zebulon", reason="asked for")
    assert "deny content erased task-scope" in words(own.get("/activity", operation_id=denied.operation_id))
    assert "Only its remnant is left, so it cannot be explained" in words(
        own.get(f"/activity/{denied.receipt.seq}")
    )
    assert own.get("/activity.csv", operation_id=denied.operation_id).text.strip().endswith(",true")


def test_verify_marks_a_changed_receipt_on_its_own_page(own):
    agent = own.host.agent()
    sound = agent.call("tasks.discover").receipt.seq
    # Without a checkpoint between the two, a finding cannot tell them apart.
    eventually(lambda: reworded(own.host, sound))
    changed = agent.call("experiments.save", GOAL | {"task": "so101-push", "name": "hello"}).receipt.seq
    eventually(lambda: reworded(own.host, changed))
    assert "Verifying the record" in words(own.post("/activity/verify"))
    eventually(lambda: "Last verification failed" in own.get("/activity", live=1).text, 60)
    assert f"Receipt #{changed} fails verification" in words(own.get(f"/activity/{changed}"))
    assert "failed its last verification" in needs(own)
    assert "no finding that names these receipts" in words(own.get(f"/activity/{sound}"))


def reworded(host, seq):
    """False until the receipt is in the archive, and while the host has that open."""
    time.sleep(0.5)  # Else the host would seldom find the file free.
    try:
        with duckdb.connect(host.root / "audit.duckdb") as archive:
            change = "UPDATE receipts SET body = replace(body, 'hello', 'jello') WHERE seq = ?"
            return archive.execute(change, [seq]).fetchone()[0]
    except duckdb.IOException:
        return False


@pytest.mark.parametrize(
    ("question", "heading"),
    [
        ("How do I back up?", "Backup"),
        ("restoring", "restore"),
        ("how do I log in to an upstream", "Logging"),
    ],
)
def test_the_manual_answers_a_question_with_an_excerpt(own, question, heading):
    best = manual.search(question)[0].section
    assert heading in best.heading
    assert "<mark>" in own.get("/help", q=question).text
    assert search_docs(question).startswith(f'From the page `{best.page}`, section "{best.heading}"')
    assert read_doc(best.page, best.heading) == best.markdown


def test_no_query_is_read_as_the_indexs_syntax():
    for query in ('"', "qqq( qqq*", "_", "qqq:qqq -", "\x00"):
        assert manual.search(query) == []
    assert manual.search('webhooks" AND qqq')


def test_renewing_from_the_top_keeps_the_search_and_what_was_typed(host, browse):
    agent = host.agent(calls=1, name="thrifty")
    page = browse(path="/?q=thrifty")
    page.get_by_label("Client, person, tool or id").fill("half a wo")
    agent.call("tasks.discover")
    need = page.locator(f"#need-grant-{agent.grant_id}")
    need.locator("summary").press("Enter")
    need.get_by_role("button", name="Yes, renew this grant").press("Enter")
    page.get_by_text("Renewed the grant of").wait_for()
    page.locator("#grants").get_by_text("0 used, 1 left").wait_for()
    assert page.get_by_label("Client, person, tool or id").input_value() == "half a wo"
    assert set(page.locator("#grants h3").all_inner_texts()) == {"thrifty"}
