"""From a URL to a governed call: the Python SDK's OAuth client, a real provider and a real browser."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from broker.admin import identity
from broker.workspace import Workspace
from tests.harness import HostProcess, eventually
from tests.people.team import OFFERS
from tests.web.scene import Visitor, link

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}"


@pytest.fixture
def company(provider, tmp_path):
    provider.reset()
    identity.create(own := Workspace(tmp_path))
    (tmp_path / "client-secret").write_text("made up")
    with socket.create_server(("127.0.0.1", 0)) as free:
        workbench = f'[workbench]\npublic_url = "https://127.0.0.1:{free.getsockname()[1]}"\n'
    workbench += f'certificate = "{own.certificate}"\nkey = "{own.tls_key}"\n'
    with HostProcess(
        tmp_path, "--http-mcp", config=workbench + provider.config("recheck_s = 2") + OFFERS
    ) as host:
        yield host


async def use_tools(host, addresses):
    options = {"verify": ssl.create_default_context(cafile=host.workspace.certificate), "trust_env": False}

    async def open_url(address):
        addresses.put(address)

    auth = BrowserAuth(MARKUP, open_url=open_url, http_client_factory=lambda: httpx2.AsyncClient(**options))
    async with (
        asyncio.timeout(150),
        httpx2.AsyncClient(auth=auth, timeout=150, **options) as http,
        Client(streamable_http_client(f"{host.url}/mcp", http_client=http)) as client,
    ):
        return await client.call_tool("tasks_discover")


def test_an_engineer_adds_the_url_signs_in_and_consents_and_the_owner_does_nothing(
    company, provider, context
):
    from axe_playwright_python.sync_playwright import Axe

    provider.knows("ada", "engineers")
    addresses = Queue()
    with ThreadPoolExecutor(1) as thread, context.browser.new_context(ignore_https_errors=True) as fresh:
        called = thread.submit(asyncio.run, use_tools(company, addresses))
        # The provider's page asks for a style sheet on the internet.
        fresh.route(
            lambda url: not url.partition("://")[2].startswith("127.0.0.1:"), lambda route: route.abort()
        )
        page = fresh.new_page()
        page.add_init_script(Axe().axe_script)
        page.set_viewport_size({"width": 320, "height": 800})
        page.goto(addresses.get(timeout=60))
        page.locator("input[name=sub]").first.fill("ada")
        page.keyboard.press("Enter")
        offer = page.get_by_role("form", name="engineering")
        for words in (
            "For 8h",
            "experiments.save",
            "5 calls",
            "will be sent to this client",
            "It acts for you",
        ):
            expect(offer).to_contain_text(words)
        expect(page.get_by_role("main")).to_contain_text(MARKUP)
        assert page.evaluate("axe.run().then(all => all.violations.map(each => each.id))") == []
        assert not page.evaluate("document.documentElement.scrollWidth > innerWidth")
        offer.get_by_role("button", name="Allow engineering").click()
        assert not called.result(60).is_error
    (grant,) = company.act("list")["grants"]
    assert (grant["on_behalf_of"].partition("#")[0], grant["used"]["tool_calls"]) == ("ada", 1)
    owner = Visitor(link(company.owner))
    assert "from the offer engineering" in owner.get("/").text
    owner.http.close()
    provider.removes("ada")
    eventually(lambda: company.act("list")["grants"][0]["revoked"])
