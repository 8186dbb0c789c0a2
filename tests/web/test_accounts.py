import pytest

from broker.client import result_of
from tests.harness import HostProcess, eventually
from tests.upstream.authorization import authorization_server
from tests.upstream.test_oauth import at_a_terminal
from tests.web.scene import Visitor, link


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounts")
    with authorization_server() as server, HostProcess(folder) as host:
        adding = ["add", "s", "--url", server.url, "--per-user", "--band", "standard", "--yes"]
        with at_a_terminal(folder, server, *adding) as (ended_at, keyboard, _):
            keyboard.write(f"{ended_at}\n")
        yield host, server


def test_a_person_follows_the_agents_hint_links_in_the_browser_and_unlinks(team, context):
    host, server = team
    person, agent = host.person("ann"), host.agent(["s.*"], on_behalf_of="ann")
    address = next(word for word in agent.call("s.whoami").error.hint.split() if word.startswith("http"))
    server.at_the_browser = "ann"
    with context.new_page() as page:
        page.goto(link(person))
        page.get_by_role("link", name="Accounts").wait_for()
        page.goto(address.rstrip(","))
        page.get_by_role("button", name="Link s", exact=True).click()
        page.get_by_text("is linked").wait_for()
        assert result_of(agent.call("s.whoami"))["content"][0]["text"] == "ann"
        page.get_by_role("button", name="Unlink s").click()
        page.get_by_text("is unlinked").wait_for()
    assert agent.call("s.whoami").error.code == "login_needed"


def test_a_person_links_at_a_terminal_and_the_owner_sees_how_many_have(team):
    host, server = team
    own = ["s", "--credential", host.person("bob", roles=["operator"]).credential]
    agent = host.agent(["s.*"], on_behalf_of="bob")
    with at_a_terminal(host.folder, server, "login", *own, who="bob") as (ended_at, keyboard, _):
        keyboard.write(f"{ended_at}\n")
    assert result_of(agent.call("s.whoami"))["content"][0]["text"] == "bob"
    assert "per-user: 1 linked, 1 connected" in host.cli("upstream", "list").stdout
    owner = Visitor(link(host.owner))
    assert "3 of 3 accepted tools served" in owner.get("/").text
    owner.http.close()
    assert host.cli("upstream", "logout", *own).returncode == 0
    assert agent.call("s.whoami").error.code == "login_needed"
    assert "no changes" in host.cli("upstream", "diff").stdout


def test_the_overview_names_the_fix_for_an_upstream_that_needs_a_login(team):
    host, server = team
    adding = ["add", "shared", "--url", server.url, "--oauth", "--band", "standard", "--yes"]
    with at_a_terminal(host.folder, server, *adding) as (ended_at, keyboard, _):
        keyboard.write(f"{ended_at}\n")
    host.act("logout_upstream", name="shared")
    owner = Visitor(link(host.owner))
    eventually(lambda: "The upstream shared needs a login" in owner.get("/").text)
    text = owner.get("/").text
    owner.http.close()
    assert ("broker upstream login shared" in text, "0 of 3 accepted tools served" in text) == (True, True)
