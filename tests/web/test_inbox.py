"""No press goes wrong and no text is lost, and the inbox says what is true."""

import json
import re
import sys

import pytest

from broker.client import result_of
from tests.harness import HostProcess, eventually
from tests.upstream.support import HERE
from tests.web.scene import RULES, TALKING, append, ask, assign, claim, gated_call, item_path

expect = pytest.importorskip("playwright.sync_api").expect

OWN_RULES = """
@id("changes") @approval("user") @message("a change needs approval")
forbid (principal, action in [Action::"coding_agent.shell", Action::"coding_agent.write"], resource)
unless { context.approvals.contains("changes") };

@id("also-legal") @approval("legal")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name like "gated twice*" }
unless { context.approvals.contains("also-legal") };
"""
ACTS_AT = "([x, y]) => Boolean(document.elementFromPoint(x, y).closest('form button'))"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    command = json.dumps([sys.executable, str(HERE / "asking_server.py"), "legacy", "stdio"])
    config = f'[coding_agent]\n[upstreams.desk]\ncommand = {command}\nband = "standard"'
    with HostProcess(tmp_path_factory.mktemp("inbox"), config=config, rules=RULES + OWN_RULES) as host:
        host.trust = True
        assert host.cli("upstream", "accept", "desk", "--yes").returncode == 0
        yield host


def pair(host, name, tools=("experiments.save", "coding_agent.*", *TALKING), **person):
    """A person with an inbox of their own, and their agent."""
    return host.person(name, **person), host.agent(list(tools), on_behalf_of=name, name=f"{name}'s agent")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def card(page, text):
    return page.get_by_role("article").filter(has_text=text)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def violations(page):
    from axe_playwright_python.sync_playwright import Axe

    options = {"rules": {"target-size": {"enabled": True}}, "resultTypes": ["violations"]}
    return [
        (each["id"], each["nodes"][0]["html"])
        for each in Axe().run(page, options=options).response["violations"]
    ]


def running(host, name):
    agent = host.agent(["coding_agent.*"], name=name)
    return agent, agent.call("coding_agent.read", {"paths": ["/src/a.py"]})


def stop_of(page, name):
    return page.get_by_role("row").filter(has_text=name).get_by_role("button", name="Stop")


def test_more_presses_on_approve_approve_one_call_and_the_notice_names_it(host, browse):
    person, agent = pair(host, "ada")
    first, second = gated_call(agent, "gated one"), gated_call(agent, "gated two")
    page = browse(person)
    approve = button(card(page, "gated one"), "Approve")
    approve.hover()
    spot = middle(approve)
    page.mouse.dblclick(*spot)
    expect(card(page, "gated one")).to_contain_text(re.compile(r"Approved by ada at .* It succeeded\."))
    page.mouse.click(*spot)
    notice = r"Approved experiments.save from ada's agent \(.*gated one.*\)\. It succeeded\."
    expect(page.locator("#notice")).to_contain_text(re.compile(notice))
    assert not page.evaluate(ACTS_AT, spot)
    assert [agent.inspect(call.operation_id).status for call in (first, second)] == [
        "succeeded",
        "pending_approval",
    ]


def test_the_focus_passes_to_no_other_button_and_an_outcome_is_kept_true(host, browse):
    person, agent = pair(host, "bea")
    first, second = (agent.call("coding_agent.shell", {"command": line}) for line in ("make one", "make two"))
    page = browse(person)
    button(card(page, "make one"), "Approve").press("Enter")
    expect(card(page, "make one")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("(command make one). It is running.")
    agent.cancel(first.operation_id)
    for place in (page.locator("#notice"), card(page, "make one")):
        expect(place).not_to_contain_text("It is running.")
        expect(place).to_contain_text(re.compile("It was cancelled|Its outcome is unknown"))
    assert agent.inspect(second.operation_id).status == "pending_approval"


def test_a_rows_stop_stays_under_the_pointer_whatever_changes_around_it(host, browse):
    works = [running(host, name) for name in ("upper with a long name", "aimed at", "lower")]
    page = browse()
    stop = stop_of(page, "aimed at")
    stop.hover()
    spot = middle(stop)
    works[0][0].cancel(works[0][1].operation_id)
    expect(stop_of(page, "upper with")).to_have_count(0)
    newcomer = running(host, "newcomer")
    expect(stop_of(page, "newcomer")).to_have_count(1)
    assert middle(stop) == pytest.approx(spot, abs=1)

    works[1][0].cancel(works[1][1].operation_id)
    expect(stop).to_have_count(0)
    page.mouse.click(*spot)
    assert not page.evaluate(ACTS_AT, spot)
    for agent, call in (works[2], newcomer):
        assert agent.inspect(call.operation_id).status == "running"
    stop_of(page, "lower").click()
    expect(page.locator("#notice")).to_contain_text("Asked coding_agent.read from lower to stop. It")
    newcomer[0].cancel(newcomer[1].operation_id)


def test_a_press_meant_for_a_button_that_has_just_left_does_nothing(host, browse):
    (upper, ending), (lower, call) = running(host, "leaves"), running(host, "takes its place")
    page = browse()
    # With no pointer to keep still for, as on a phone. The press comes right after the change.
    stop_of(page, "leaves").evaluate(
        """button => {
            button.scrollIntoView({ block: "center" });
            const box = button.getBoundingClientRect(), next = button.closest("tr").nextElementSibling;
            const press = { cancelable: true, detail: 1, clientX: box.x + 9, clientY: box.y + 9 };
            document.addEventListener("polled", () => button.isConnected ||
                next.querySelector("form button").dispatchEvent(new MouseEvent("click", press)));
        }"""
    )
    upper.cancel(ending.operation_id)
    expect(page.get_by_role("alert")).to_contain_text("The page changed as you pressed")
    assert lower.inspect(call.operation_id).status == "running"
    page.close()
    lower.cancel(call.operation_id)


def test_no_button_arrives_under_a_resting_pointer(host, browse):
    person, agent = pair(host, "cy")
    earlier = ask(agent, "Earlier?", ["Yes"])
    page = browse(person)
    spot = middle(button(page, "Yes"))
    agent.cancel(earlier.operation_id)
    expect(card(page, "Earlier?")).to_contain_text("Cancelled by the agent")
    page.reload()
    page.mouse.move(*spot)
    ask(agent, "Later?", ["Yes"])
    expect(button(page, "Yes")).to_be_visible()
    assert not page.evaluate(ACTS_AT, spot)


def test_no_button_of_the_next_page_lies_under_the_pointer_that_led_there(host, browse):
    person, agent = pair(host, "cal")
    ask(agent, "Now?", ["Yes"])
    page = browse(person)
    spot = middle(button(page, "Yes"))
    page.goto(page.base + "/help")
    page.mouse.move(*spot)
    page.goto(page.base + "/inbox")
    assert not page.evaluate(ACTS_AT, spot)
    button(page, "Yes").click()
    expect(card(page, "Now?")).to_contain_text("Answered by cal")


def test_text_that_would_not_go_with_a_button_brings_a_warning(host, browse):
    person, agent = pair(host, "dee")
    question = ask(agent, "Deploy?", ["Yes", "No"], allow_freeform=True)
    task = assign(agent, assign_to={"users": ["dee"]})
    page = browse(person)
    page.get_by_label("in your own words").fill("Only to staging")
    button(page, "Yes").click()
    expect(page.get_by_role("alert")).to_contain_text("you chose Yes, and also wrote an answer")
    page.get_by_text("Decline this question").click()
    button(card(page, "Deploy?"), "Decline").click()
    expect(page.get_by_role("alert")).to_contain_text(
        "“Or answer in your own words” does not go with “Decline”"
    )
    button(page, "Send this answer").click()
    assert agent.inspect(question.operation_id, 30).result == {"text": "Only to staging"}

    page.get_by_label("Measured offset").fill("99")
    button(page, "Not now").click()
    expect(page.get_by_role("alert")).to_contain_text("“Measured offset” does not go with “Not now”")
    assert agent.inspect(task.operation_id).status == "running"
    button(page, "Not now").click()
    assert agent.inspect(task.operation_id, 30).result["data"] == {}


def test_text_and_place_outlast_a_settled_card_a_reload_and_a_restart(host, browse):
    person, agent = pair(host, "eli")
    for n in range(4):
        gated_call(agent, f"gated {n}")
    page = browse(person)
    reason, approve = card(page, "gated 3").get_by_label("Reason"), button(card(page, "gated 2"), "Approve")
    reason.fill("half a thought")
    approve.hover()
    place = reason.bounding_box()
    approve.click()
    expect(card(page, "gated 2")).to_contain_text("Approved by eli")
    assert (reason.input_value(), reason.bounding_box()) == ("half a thought", place)

    host.stop()
    try:
        expect(page.locator("#connection")).to_contain_text("The host does not answer")
        expect(page.locator("#connection")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 0
        button(card(page, "gated 3"), "Deny").click()
        expect(page.get_by_role("alert")).to_contain_text("No answer came")
        place = reason.bounding_box()
    finally:
        host.start()
    expect(page.locator("#connection")).to_be_empty()
    assert reason.bounding_box() == place
    page.reload()
    expect(reason).to_have_value("half a thought")
    button(card(page, "gated 3"), "Deny").click()
    expect(card(page, "gated 3")).to_contain_text("Denied by eli")
    eventually(lambda: "half a thought" not in page.evaluate("JSON.stringify(localStorage)"))


def test_a_groups_task_says_who_handled_it_and_keeps_what_was_typed(host, browse, visit):
    fay, gus = (host.person(name, groups=["lab"]) for name in ("fay", "gus"))
    agent = host.agent(TALKING, on_behalf_of="fay")
    task = assign(agent, assign_to={"groups": ["lab"]})
    page, path = browse(fay), item_path(agent, task)
    page.get_by_label("Measured offset").fill("1.5")
    visit(gus).post(path, action="1").raise_for_status()
    expect(page.get_by_text("Handled by gus at")).to_be_visible()
    expect(page.get_by_text("What you entered here was not sent.")).to_be_visible()
    expect(page.get_by_label("Measured offset")).to_be_visible()
    expect(page.get_by_label("Measured offset")).to_have_value("1.5")
    assert violations(page) == []
    late = visit(fay).post(path, decision="deny", reason="too late")
    assert (late.status_code, "Handled by gus" in late.text, "too late" in late.text) == (409, True, True)
    assert "Handled by gus" in visit().get(path).raise_for_status().text
    outsider = visit(host.person("hal"))
    assert outsider.get(path).status_code == 404
    seen = outsider.get("/inbox", since="0", about=path.removeprefix("/inbox/")).text
    assert task.operation_id not in seen


def test_whoever_decided_one_of_two_rules_learns_how_the_call_went_on(host, visit):
    (person, agent), lawyer = pair(host, "ida"), visit(host.person("jo", groups=["legal"]))
    path = item_path(agent, gated_call(agent, "gated twice"))
    assert "It waits for another approval." in lawyer.post(path, decision="approve").text
    visit(person).post(path, decision="deny")
    assert re.search("Approved by jo at .* It did not run.", lawyer.get(path).text)


def test_a_quorums_progress_arrives_live(host, browse, visit):
    first, second = (host.person(name, groups=["treasury"]) for name in ("kim", "lou"))
    agent = host.agent()
    path = item_path(agent, gated_call(agent, "for two"))
    page = browse(second, path)
    expect(page.get_by_role("article")).to_contain_text("0 of 2")
    visit(first).post(path, decision="approve")
    expect(page.get_by_role("article")).to_contain_text("1 of 2: approved by kim")


def test_a_later_page_keeps_its_calls_when_earlier_ones_are_settled(host, browse, visit):
    person, agent = pair(host, "max")
    others = host.agent(TALKING, on_behalf_of="max")
    earlier = [(each, ask(each, "Earlier?", ["Yes"])) for each in (agent, others) for _ in range(10)]
    ask(agent, "The last?", ["Yes"])
    page = browse(person, "/inbox?offset=20")
    expect(page.get_by_role("article")).to_have_count(1)
    for each, question in earlier[:2]:
        each.cancel(question.operation_id)
    expect(page.get_by_text("18 more wait on other pages.")).to_be_visible()
    expect(button(card(page, "The last?"), "Yes")).to_be_enabled()
    past_the_end = visit(person).get("/inbox", offset=400).text
    assert ("The last?" in past_the_end, "Nothing waits" in past_the_end) == (True, False)


def test_a_long_file_scrolls_in_a_box_below_its_path(host, browse):
    person, agent = pair(host, "ned")
    content = "".join(f"line {n}\n" for n in range(1500))
    agent.call("coding_agent.write", {"content": content, "paths": ["/src/big.py"]})
    files = [{"path": "/src/out.txt", "written": True}]
    agent.call("coding_agent.shell", {"command": "ls > out.txt", "files": files, "files_complete": False})
    page = browse(person)
    write, shell = card(page, "big.py"), card(page, "out.txt")
    box = write.locator("pre").first
    assert (box.text_content(), write.bounding_box()["height"] < 900) == (content, True)
    assert write.get_by_text("/src/big.py").bounding_box()["y"] < box.bounding_box()["y"]
    expect(write).to_contain_text("1,500 lines")
    button(write, "Deny").click()
    expect(page.locator("#notice")).to_contain_text("/src/big.py")
    assert violations(page) == []
    expect(shell).to_contain_text(
        re.compile(r"ls > out.txt.*/src/out.txt written.*there may be more", re.DOTALL)
    )


def test_a_servers_form_takes_no_answer_that_was_meant_for_another(host, visit):
    person, agent = pair(host, "oz", ["desk.*"])
    call, own = agent.call("desk.ask"), visit(person)
    path = item_path(agent, call)
    eventually(lambda: own.get(path).status_code == 200)
    shown = own.get(path).text
    assert "The server <code>desk</code> asks for input" in shown
    form = {"action": "0", "field-0": "Ada", "place": re.search('name="place" value="(.*?)"', shown)[1]}
    assert own.post(path, **form | {"place": "another"}).status_code == 409
    assert "Handled the form" in own.post(path, **form).text
    assert "Ada" in str(result_of(agent.wait(call)))


def test_a_conversation_says_nothing_that_has_stopped_being_true(host, browse):
    person, agent = pair(host, "pia")
    claim(agent, "talk")
    append(agent, "talk", "Hello")
    result_of(agent.call("agent_conversation.release", {"session_id": "talk", "actor_id": "planner"}))
    page = browse(person, "/conversation?session=talk")
    reply = page.locator("#reply")
    page.get_by_label("Your reply").fill("Anyone?")
    spot = middle(button(page, "Send"))
    page.mouse.click(*spot)
    expect(page.locator(".message.user")).to_contain_text("Anyone?")
    expect(reply).to_contain_text("No agent holds")
    claim(agent, "talk")
    expect(reply).not_to_contain_text(re.compile("No agent holds|Stored"))
    assert middle(button(page, "Send")) == pytest.approx(spot, abs=1)
