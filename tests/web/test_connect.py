"""Connect: what is granted is what was shown, by the button or by the commands."""

import html
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from broker.client import Client
from broker.connection import read_token

CHOICES = {"preset": "prepare", "minutes": "15", "calls": "12", "kibibytes": "64", "runs": "99"}


def blocks(reply):
    return [
        html.unescape(text) for text in re.findall(r"<pre[^>]*><code>(.*?)</code>", reply.text, re.DOTALL)
    ]


def run(command, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["result"]


def press(visitor, terms, **fields):
    shown = re.search(r'name="shown" value="(.*?)"', terms.text)[1]
    return visitor.post(f"/connect/terms?{terms.url.query.decode()}", **{"shown": shown} | fields)


def grants_of(host, name):
    return [grant for grant in host.act("list")["grants"] if grant["client_name"] == name]


def server_of(reply):
    (server,) = json.loads(blocks(reply)[0])["mcpServers"].values()
    return server["args"]


def test_the_commands_work_as_printed_and_the_page_finds_their_results(host, visit):
    owner, name = visit(), "it's $(me)\nJSON é"
    position = host.owner.receipts().position
    terms = owner.post("/connect", **CHOICES, name=name, share="true", tasks="so101-reach")
    assert host.owner.receipts().position == position
    assert "Up to 64 KiB will be sent" in terms.text
    enroll, delegate, status = blocks(terms)
    run(enroll)
    grant_id = run(delegate)["grant_id"]
    assert run(status)["result"]["grant_id"] == grant_id
    done = press(owner, terms)  # The button sends the same requests, so it grants no second time.
    (grant,) = grants_of(host, name)
    assert grant["limits"] == {"tool_calls": 12, "transmission_bytes": 65536, "simulation_runs": 0}
    assert read_token(server_of(done)[-1]) not in done.text
    assert run(blocks(done)[1]) == {"revoked_grants": [grant_id]}
    ended = owner.http.get(terms.url)
    assert ("was revoked or renewed" in ended.text, blocks(ended)) == (True, [])


def test_the_configuration_has_each_dialect_and_pins_a_grant_only_among_several(host, visit):
    owner = visit()
    done = press(owner, owner.post("/connect", **CHOICES, name="one button"))
    assert "--grant" not in server_of(done)
    codex = tomllib.loads(blocks(owner.http.get(f"{done.url}&client=codex"))[0])
    assert codex["mcp_servers"]["one-button"]["args"] == server_of(done)
    (grant,) = grants_of(host, "one button")
    with Client(server_of(done)[-1], grant["grant_id"], root=host.root) as agent:
        assert agent.call("tasks.discover").status == "succeeded"

    assert "exists, and is never overwritten" in owner.post("/connect", **CHOICES, name="one button").text
    second = press(owner, owner.post("/connect", **CHOICES, recipient=grant["client_id"]))
    assert server_of(second)[-2:] == ["--grant", grants_of(host, "one button")[0]["grant_id"]]
    elsewhere = owner.post("/connect", **CHOICES, recipient=host.enroll("enrolled before")[0])
    assert "There is no file" in press(owner, elsewhere).text


def test_a_mistake_keeps_the_form_and_grants_nothing(host, visit):
    owner, form = visit(), CHOICES | {"name": "mistaken", "calls": "4321"}
    token = read_token(host.scene.agent.credential)
    terms = owner.post("/connect", **form)
    mistyped = owner.get("/connect/terms", **parse_qs(terms.url.query.decode()), recipient="12ab")
    for reply in (owner.post("/connect", **form, credential_file=token), mistyped):
        assert (reply.status_code, 'value="4321"' in reply.text, token in reply.text) == (400, True, False)
    assert "nothing was granted" in press(owner, terms, shown="other terms").text
    unwritable = press(owner, owner.post("/connect", **form, credential_file=f"{host.log}/x.json"))
    assert ("Cannot write" in unwritable.text, "Give this grant<" in unwritable.text) == (True, False)
    assert grants_of(host, "mistaken") == []


def test_an_operator_enrolls_on_their_own_machine_and_grants_by_the_button(host, visit, tmp_path):
    person = host.person("olga", roles=["operator"])
    operator, form = visit(person), CHOICES | {"name": "olga's", "credential_file": str(tmp_path / "a.json")}
    terms = operator.post("/connect", **form)
    assert 'name="shown"' not in terms.text
    run(blocks(terms)[0], MY_CREDENTIAL=str(person.credential))
    assert server_of(press(operator, operator.http.get(terms.url)))[-1] == form["credential_file"]
    host.act("remove_person", name="olga")


def test_going_back_keeps_the_form_and_no_command_stands_beside_it(host, browse):
    page = browse(path="/connect")
    page.get_by_label("Name of the new client").fill("second thoughts")
    page.get_by_label("Custom").check()
    page.get_by_label("All of evidence").check()
    page.get_by_role("button", name="Review the terms").click()
    page.get_by_role("heading", name="Give this grant?").wait_for()
    assert page.locator("main :is(select, input:not([type=hidden]))").count() == 0
    page.go_back()
    assert page.locator("main pre").count() == 0
    page.get_by_label("Tool calls").fill("3")
    page.get_by_role("button", name="Review the terms").click()
    page.get_by_role("button", name="Give this grant").dblclick()
    page.get_by_role("heading", name="Connect second thoughts").wait_for()
    (grant,) = grants_of(host, "second thoughts")
    assert grant["limits"]["tool_calls"] == 3
    assert {tool.partition(".")[0] for tool in grant["capabilities"]} == {"evidence"}
    assert len(grant["capabilities"]) > 1


def test_a_second_click_on_review_does_not_give_the_unread_grant(host, browse):
    page = browse(path="/connect")
    page.get_by_label("Name of the new client").fill("unread")
    page.get_by_role("button", name="Review the terms").click()
    box = page.get_by_role("button", name="Give this grant").bounding_box()
    terms, spot = page.url, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.goto(page.base + "/connect")
    page.mouse.move(*spot)
    page.goto(terms)
    assert not page.evaluate("([x, y]) => Boolean(document.elementFromPoint(x, y).closest('button'))", spot)
    page.get_by_role("button", name="Give this grant").click()
    page.get_by_role("heading", name="Connect unread").wait_for()


@pytest.mark.parametrize(
    ("path", "label", "text", "button", "answer"),
    [
        ("/connect", "Name of the new client", "patient", "Review the terms", "patient may make"),
        ("/policies", "Other facts", "present = false", "Explain", "The call of"),
    ],
)
def test_a_form_outlasts_a_host_that_does_not_answer(browse, path, label, text, button, answer):
    page = browse(path=path)
    page.get_by_label(label).fill(text)
    page.route("**", lambda route: route.abort("connectionrefused"))
    page.get_by_role("button", name=button).click()
    page.get_by_text("nothing was sent").wait_for()
    assert page.get_by_label(label).input_value() == text
    page.unroute("**")
    page.get_by_role("button", name=button).click()
    page.get_by_text(answer).wait_for()
