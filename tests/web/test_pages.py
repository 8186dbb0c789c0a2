"""What the pages say and do, over plain HTTP: so all of it works without the script."""

import re
from uuid import uuid4

import pytest

from broker.shipped import DOCS
from tests.harness import prepared
from tests.web.scene import TALKING, append, ask, assign, claim, gated_call, item_path


def test_a_form_sent_twice_acts_once(host, visit):
    owner, agent = visit(), host.agent()
    call, form = gated_call(agent), {"decision": "deny", "reason": "not today", "request_id": str(uuid4())}
    assert "Denied" in owner.post(item_path(agent, call), **form).text
    assert "already settled" in owner.post(item_path(agent, call), **form).text
    assert agent.inspect(call.operation_id).error.code == "denied"
    timeline = owner.get(f"/activity/{call.receipt.seq}").text
    assert timeline.count("<h3>Approval</h3>") == 1
    assert "not today" in timeline


def test_revoking_a_grant_that_was_renewed_meanwhile_is_not_called_a_success(host, visit):
    owner, old = visit(), str(host.agent().grant_id)
    new = host.act("renew", grant_id=old)["grant_id"]
    assert "Nothing was ended" in owner.post(f"/grants/{old}/revoke").text
    assert "Grants ended: 1." in owner.post(f"/grants/{new}/revoke").text


def test_a_person_is_told_when_their_reason_cannot_reach_the_agent(host, visit):
    owner, form = visit(), {"decision": "deny", "reason": "not today"}
    for transmission in (True, False):
        agent = host.agent(transmission=transmission)
        reply = owner.post(item_path(agent, gated_call(agent)), **form)
        assert ("does not let it read your reason" in reply.text) != transmission


@pytest.mark.parametrize("kind", ["question", "task"])
def test_a_question_or_a_task_can_be_declined(host, visit, kind):
    owner, agent = visit(), host.agent(TALKING)
    waiting = assign(agent) if kind == "task" else ask(agent, "Now?", ["yes"])
    path = item_path(agent, waiting)
    assert 'name="decision" value="deny">Decline<' in owner.get(path).text
    assert f"Declined the {kind} “" in owner.post(path, decision="deny", reason="not mine").text
    assert agent.inspect(waiting.operation_id).error.message == f"the owner declined this {kind}: not mine"


def test_a_running_simulation_shows_its_progress_and_can_be_stopped(host, visit):
    owner, agent = visit(), host.agent(runs=10**5, name="long runner")
    start = {"preparation": prepared(agent, duration_s=20)["preparation"], "runs": 500, "seed": 1}
    running = agent.call("simulation.start", start)
    assert re.search(r'aria-label="Progress" value="\d+" max="500"', owner.get("/").text)
    owner.post(f"/operations/{agent.client_id}/{running.operation_id}/stop").raise_for_status()
    stopped = agent.wait(running)
    assert stopped.status == "cancelled"
    assert re.search(r"of 500 <span[^>]*>cancelled<", owner.get("/experiments").text)
    for path in re.findall(r'href="[^"]*(/evidence/[^"]*)"', owner.get("/experiments").text):
        owner.get(path).raise_for_status()


def test_six_options_are_buttons_and_seven_a_radio_form(host, visit):
    owner, agent = visit(), host.agent(TALKING)
    six, seven = ask(agent, "Six?", "abcdef"), ask(agent, "Seven?", "abcdefg", allow_freeform=True)
    few, many = (owner.get(item_path(agent, question)).text for question in (six, seven))
    assert (few.count('<button name="option"'), few.count('type="radio"'), few.count("<textarea")) == (
        6,
        0,
        0,
    )
    assert (many.count('<button name="option"'), many.count('type="radio"'), many.count("<textarea")) == (
        0,
        8,
        1,
    )
    assert owner.post(item_path(agent, six), text="my own").status_code == 400
    owner.post(item_path(agent, six), option="5")
    owner.post(item_path(agent, seven), text="my own")
    assert agent.inspect(six.operation_id).result == {"option_id": "id f"}
    assert agent.inspect(seven.operation_id).result == {"text": "my own"}


def test_an_action_that_skips_the_form_needs_none_of_it(host, visit):
    agent = host.agent(TALKING)
    task = assign(agent)
    visit().post(item_path(agent, task), action="1", **{"field-0": "", "field-1": "99"})
    assert agent.inspect(task.operation_id).result == {"action": "later", "data": {}, "handled_by": "owner"}


def test_a_sprawling_argument_is_shown_whole(host, visit):
    agent = host.agent(TALKING)
    task = assign(agent, context={"readings": list(range(5000))})
    assert "4998, 4999]" in visit().get(item_path(agent, task)).text
    agent.cancel(task.operation_id)


def test_fetching_a_conversation_reports_no_delivery(host, visit):
    agent = host.agent(TALKING)
    claim(agent, "a/b?c#d")
    seq = append(agent, "a/b?c#d", "Unread")["seq"]
    assert "Unread" in visit().get("/conversation", session="a/b?c#d").text
    assert host.act("read_session", session_id="a/b?c#d")["deliveries"] == {str(seq): ["stored"]}


def test_activity_filters_explains_and_shows_the_last_verification(host, visit):
    owner, denied = visit(), host.scene.denied
    listed = owner.get("/activity", client_id=host.scene.agent.client_id.upper(), decision="deny").text
    assert re.findall(r">#(\d+)<", listed) == [str(denied.receipt.seq)]
    explained = owner.get(f"/activity/{denied.receipt.seq}").text
    assert "<code>task-scope</code>" in explained
    assert "context.grant.tasks" in explained
    assert host.cli("audit", "verify").returncode == 0
    assert "Last verification passed" in owner.get("/activity").text


def test_policies_count_hits_and_explain_an_imagined_call(host, visit):
    owner, call = visit(), {"tool": "simulation.start", "arguments": '{"runs": 5000}'}
    assert re.search(r'rule=big-batch">1 hit<', owner.get("/policies").text)

    def rules(**form):
        explanation = owner.post("/policies", **call | form).text.partition('id="explanation"')[2]
        return re.findall(r'<div class="rule">\s*<p><code>(.*?)<', explanation)

    assert rules() == ["big-batch"]
    assert rules(arguments='{"runs": 5}', facts="present = false") == ["presence"]
    assert "limit-simulation-runs" in rules(grant=host.scene.agent.grant_id)
    misspelt = owner.post("/policies", **call | {"arguments": '{"rnus": 1}'})
    assert misspelt.status_code == 400
    assert "Did you mean <code>runs</code>" in misspelt.text


def test_agents_read_the_manual_with_no_session(visit, stranger):
    origin = visit().origin
    names = re.findall(r"\]\(/docs/(.*?)\)", stranger.get(f"{origin}/llms.txt").text)
    assert names == sorted(path.name for path in DOCS.glob("*.md"))
    own = stranger.get(f"{origin}/docs/workbench.md").text
    assert own == (DOCS / "workbench.md").read_text()
    assert own in stranger.get(f"{origin}/llms-full.txt").text


def test_every_page_of_the_manual_is_shown_and_found(visit):
    owner = visit()
    for path in DOCS.glob("*.md"):
        shown = owner.get(f"/help/{path.stem}").text
        assert "<h1 id=" in shown
        assert 'href="../' not in shown
    assert "/help/workbench#other-machines" in owner.get("/help", q="public_url").text
