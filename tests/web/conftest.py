import os
import socket
import ssl

import httpx2
import pytest

from broker.admin import identity
from broker.workspace import Workspace
from tests.harness import HostProcess
from tests.web.scene import CHROMIUM, RULES, Visitor, fill, link


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workbench")
    own = Workspace(tmp_path_factory.mktemp("certificate"))
    identity.create(own)
    with socket.create_server(("127.0.0.1", 0)) as free:
        public_url = f"https://127.0.0.1:{free.getsockname()[1]}"
    config = f"""
        [workbench]
        public_url = "{public_url}"
        certificate = "{own.certificate}"
        key = "{own.tls_key}"
    """
    with HostProcess(folder, config=config, rules=RULES) as host:
        host.public_url, host.trust = public_url, ssl.create_default_context(cafile=own.certificate)
        host.scene = fill(host)
        yield host
        assert "failed" not in "".join(line for line in host.log.open() if "broker.web" in line)


@pytest.fixture
def stranger(host):
    with httpx2.Client(verify=host.trust, follow_redirects=True, trust_env=False, timeout=60) as http:
        yield http


@pytest.fixture
def visit(host):
    """Signs someone in over plain HTTP requests: the owner, unless told."""
    visitors = []

    def sign_in(party=host.owner):
        visitors.append(Visitor(link(party), host.trust))
        return visitors[-1]

    yield sign_in
    for visitor in visitors:
        visitor.http.close()


@pytest.fixture(scope="package")
def context():
    if not CHROMIUM and os.environ.get("CI") != "true":
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser.new_context()


@pytest.fixture
def browse(context, host):
    """Opens a signed-in page. No page may raise an error, break its security policy, or leave the host."""
    faults = []

    def open_page(party=host.owner, path=""):
        page, address = context.new_page(), link(party)
        origin = address.partition("/sign-in")[0]
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(address)
        page.base = origin + page.locator("body").get_attribute("data-base")
        if path:
            page.goto(page.base + path)
        return page

    yield open_page
    for page in context.pages:
        page.close()
    context.clear_cookies()
    assert faults == []
