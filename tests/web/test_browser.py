"""The flows in a real Chromium."""

import re

import pytest

from tests.harness import eventually
from tests.web.scene import TALKING, append, ask, assign, claim, gated_call, item_path

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)>\"'</textarea><script>alert(1)</script>{{7*7}}"
CORNERS = """images => images.map(image => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return image.naturalWidth > 0 && [...canvas.getImageData(0, 0, 1, 1).data];
})"""
LOOKS = [("light", 1280), ("dark", 320)]


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.innerText") == text:
            return
    raise AssertionError(f"the keyboard never reaches {text}")


def test_a_gated_call_arrives_live_and_is_approved_by_keyboard_alone(host, browse):
    page, agent = browse(host.person("eve")), host.agent(on_behalf_of="eve", name="eve's agent")
    expect(page.get_by_text("Nothing waits for you.")).to_be_visible()
    call = gated_call(agent, "gated by keyboard")
    expect(page.get_by_role("log")).to_contain_text("New approval from eve's agent: experiments.save")
    expect(page.get_by_role("article")).to_contain_text("gated by keyboard")
    expect(page.get_by_role("article")).to_contain_text("gated-name")
    tab_to(page, "Approve")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("Approved experiments.save from eve's agent")
    assert agent.wait(call).status == "succeeded"


def test_changes_in_the_inbox_leave_focus_text_and_buttons_where_they_are(host, browse):
    person, agent = host.person("fay"), host.agent(TALKING, on_behalf_of="fay")
    first = ask(agent, "First?", ["yes"])
    ask(agent, "Second?", [], allow_freeform=True)
    page = browse(person)
    box = page.get_by_label("Answer in your own words")
    box.fill("half a thought")
    place = box.bounding_box()
    agent.cancel(first.operation_id)
    ask(agent, "Third?", ["yes"])
    expect(page.get_by_role("article", name="Third?")).to_be_visible()
    expect(page.get_by_role("article", name="First?").get_by_role("button")).to_have_count(0)
    expect(box).to_be_focused()
    assert (box.input_value(), box.bounding_box()) == ("half a thought", place)


def test_the_inbox_shows_who_has_approved_and_how_many_more_are_needed(host, browse):
    first, second = (host.person(name, groups=["treasury"]) for name in ("hal", "ivy"))
    agent = host.agent()
    call, page = gated_call(agent, "for two"), browse(first)
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("article")).to_contain_text(
        "1 of 2: approved by hal; 1 more needed from treasury"
    )
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    assert "1 of 2: approved by hal" in host.cli("inbox", "--credential", second.credential).stdout
    assert host.cli("approve", call.operation_id, "--credential", second.credential).returncode == 0
    assert agent.wait(call).status == "succeeded"


def test_a_refused_form_keeps_what_was_typed(host, browse):
    agent = host.agent(TALKING)
    task = assign(agent)
    page = browse(path=item_path(agent, task))
    expect(page.get_by_role("row", name="17 9.4 missed")).to_be_visible()
    page.get_by_label("Joint").select_option("elbow")
    page.get_by_label("I recalibrated it").check()
    page.get_by_label("Measured offset").fill("1")
    page.keyboard.press("Enter")  # Chooses no action.
    page.get_by_label("Measured offset").fill("9")
    page.get_by_role("button", name="Done").click()
    expect(page.get_by_role("alert")).to_contain_text("“Measured offset” must be at most 5.")
    page.get_by_label("Measured offset").fill("0.5")
    page.get_by_role("button", name="Done").click()
    assert agent.inspect(task.operation_id, 30).result["data"] == {
        "joint": "elbow",
        "offset_deg": 0.5,
        "recalibrated": True,
    }


def test_a_conversation_announces_reports_truthfully_and_keeps_a_draft(host, browse):
    agent = host.agent(TALKING, name="talker")
    claim(agent, "live")
    unseen = append(agent, "live", "Far above the screen")["seq"]
    append(agent, "live", "A long one\n" * 120)

    def read():
        return host.act("read_session", session_id="live")

    page = browse(path="/conversation?session=live")
    expect(page.locator("#holder")).to_contain_text("talker")
    page.get_by_label("Your reply").fill("Not sent yet")
    page.reload()
    expect(page.get_by_label("Your reply")).to_have_value("Not sent yet")
    page.get_by_label("Your reply").focus()
    seq = append(agent, "live", "Just now")["seq"]
    expect(page.get_by_role("log")).to_have_text("planner: Just now")
    eventually(
        lambda: set(read()["deliveries"][str(seq)]) == {"stored", "displayed", "announcement_requested"}
    )
    assert read()["deliveries"][str(unseen)] == ["stored"]
    assert "Not sent yet" not in str(read())

    page.locator(f"#event-{seq}").get_by_role("button", name="Acknowledge").click()
    expect(page.locator(f"#event-{seq}")).to_contain_text("acknowledged")
    page.get_by_label("Your reply").press("Control+Enter")
    expect(page.locator(".message.user")).to_contain_text("Not sent yet")
    expect(page.get_by_label("Your reply")).to_have_value("")
    page.reload()
    expect(page.get_by_label("Your reply")).to_have_value("")


def test_the_overview_follows_a_budget_and_revokes_after_asking(host, browse):
    agent = host.agent(calls=4, name="spender")
    page = browse()
    card = page.locator(f"#grant-{agent.grant_id}")
    card.locator("summary", has_text="Revoke").press("Enter")
    agent.call("tasks.discover")
    expect(card).to_contain_text("1 used, 3 left")
    expect(card.locator("summary", has_text="Revoke")).to_be_focused()
    card.get_by_role("button", name="Yes, revoke this grant").click()
    expect(page.get_by_text("Revoked the grant of spender. Grants ended: 1.")).to_be_visible()
    assert "revoked" in agent.call("tasks.discover").error.rules


def test_a_bookmark_leads_back_into_the_session(browse):
    page = browse()
    page.goto(page.base.partition("/w/")[0] + "/policies")
    expect(page).to_have_url(page.base + "/policies")


def test_an_agents_text_stays_text(host, browse):
    agent = host.agent(["experiments.save", *TALKING], name=MARKUP)
    waiting = [gated_call(agent, f"gated {MARKUP} \u202egpj.exe"), ask(agent, MARKUP, [MARKUP])]
    form = {"properties": {MARKUP: {"enum": [MARKUP], "description": MARKUP}}}
    waiting.append(assign(agent, title=MARKUP, form=form, context={MARKUP: [{MARKUP: MARKUP}]}))
    claim(agent, "marked")
    append(agent, "marked", MARKUP, data={MARKUP: MARKUP})
    page = browse()
    paths = [
        "/",
        "/connect",
        "/activity",
        f"/activity/{waiting[0].receipt.seq}",
        "/conversation?session=marked",
    ]
    for path in [*paths, *(item_path(agent, operation) for operation in reversed(waiting))]:
        page.goto(page.base + path)
        assert MARKUP in page.locator("main").text_content(), path
        assert page.locator("main img, main script").count() == 0, path
    assert r"\u202egpj.exe" in page.locator("main").text_content()
    for operation in waiting:
        agent.cancel(operation.operation_id)


def test_every_page_passes_axe_and_fits_its_screen(host, browse):
    from axe_playwright_python.sync_playwright import Axe

    page, faults = browse(), []
    page.add_init_script(Axe().axe_script)
    options = {"rules": {"target-size": {"enabled": True}}, "resultTypes": ["violations"]}

    def check(path=None):
        if path:
            page.goto(page.base + path)
        for scheme, width in LOOKS:
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            found = page.evaluate("options => axe.run(options).then(all => all.violations)", options)
            faults.extend((page.title(), scheme, each["id"], each["nodes"][0]["html"]) for each in found)
            if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
                faults.append((page.title(), width, "wider than the screen"))

    def press(role, name):
        with page.expect_navigation():
            page.get_by_role(role, name=name).first.click()

    for path in (
        "/",
        "/inbox",
        "/conversation",
        "/conversation?session=tray+tuning",
        "/activity?decision=deny",
    ):
        check(path)
    for path in (f"/activity/{host.scene.gated.receipt.seq}", "/help?q=link", "/help/workbench", "/nowhere"):
        check(path)

    page.goto(page.base + "/connect")
    page.get_by_label("Name of the new client").fill("my agent")
    page.get_by_label("Custom").check()
    page.get_by_label("All of evidence").check()
    check()
    press("button", "Review the terms")
    page.get_by_text("Or send it from a terminal").click()
    check()
    press("button", "Give this grant")
    check()
    page.goto(page.base + "/policies")
    press("button", "Explain")
    check()

    check("/experiments")
    press("link", "Reach the tray")
    check()
    press("button", "Compare run for run")
    expect(page.locator("#comparison")).to_contain_text("A succeeds more often")
    check()
    press("link", re.compile("^Reach the tray$"))
    assert page.locator("main img").evaluate_all(CORNERS) == [[0, 0, 0, 0]] * 3, "dark plots are clear"
    check()
    page.go_back()
    page.get_by_role("link", name="Reach the tray", exact=True).last.click()
    press("link", "Choose among the failed runs")
    check()
    press("link", re.compile(r"^Run \d+$"))
    check()
    press("button", "Sign out")
    check()
    assert faults == []
