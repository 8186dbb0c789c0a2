"""A team's host on loopback, and the steps that an application and a browser take."""

import html
import re
import secrets
from contextlib import asynccontextmanager
from ssl import create_default_context
from urllib.parse import parse_qsl, urlencode, urlsplit
from uuid import uuid4

import httpx2

from broker.cli.server import serving
from broker.domain.tokens import challenge_of, token_digest
from tests.harness import local_host

REDIRECT = "http://127.0.0.1:1/callback"
OFFERS = """
[offers.engineering]
groups = ["engineers"]
allow = ["tasks.*", "experiments.*"]
for = "8h"
calls = 5
per_day = 2

[offers.reading]
groups = ["engineers", "analysts"]
allow = ["tasks"]
"""


def answer_of(response):
    return dict(parse_qsl(urlsplit(response.headers["location"]).query))


def forms_of(page):
    """Each offer's fields, by its name."""
    bodies = re.findall(r"<form class=\"card consent\".*?</form>", page.text, re.DOTALL)
    forms = [dict(re.findall(r'name="(\w+)" value="(.*?)"', body)) for body in bodies]
    return {form.get("offer"): form for form in forms}


class Browser:
    """Follows redirects as far as the application's address."""

    def __init__(self, trust):
        self.http = httpx2.AsyncClient(verify=trust, trust_env=False, timeout=60)

    async def go(self, url, form=None, until=REDIRECT):
        response = await self.http.request("POST" if form else "GET", url, data=form)
        while response.next_request and not str(response.next_request.url).startswith(until):
            response = await self.http.send(response.next_request)
        return response

    async def to_provider(self, url):
        door = await self.go(url)
        link = re.search(r'href="([^"]*/sign-in/provider[^"]*)"', door.text)
        return await self.go(html.unescape(link[1])) if link else door

    async def sign_in(self, url, subject, **options):
        page = await self.go((await self.to_provider(url)).url, {"sub": subject}, **options)
        self.base = re.match(r"https?://[^/]*(/w/\w+)?", str(page.url))[0]
        return page

    async def allow(self, page, offer, **options):
        return await self.go(page.url, forms_of(page)[offer] | {"decision": "allow"}, **options)


class Application:
    """An OAuth client that can be made to get each step wrong."""

    def __init__(self, team, client_id, resource):
        self.team, self.verifier = team, secrets.token_urlsafe()
        self.fields = {"client_id": client_id, "redirect_uri": REDIRECT, "resource": resource}

    def path(self, **changes):
        pkce = {"code_challenge": challenge_of(self.verifier), "code_challenge_method": "S256"}
        return "/authorize?" + urlencode(
            self.fields | pkce | {"response_type": "code", "state": "a b"} | changes
        )

    async def code(self, browser, offer="engineering", **changes):
        page = await browser.go(browser.base + self.path(**changes))
        return answer_of(await browser.allow(page, offer))["code"]

    async def redeem(self, code, **changes):
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": self.verifier}
        return (await self.team.http.post("/oauth/token", data=self.fields | form | changes)).json()

    async def refresh(self, tokens, **changes):
        form = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
        return (await self.team.http.post("/oauth/token", data=self.fields | form | changes)).json()


class Team:
    def __init__(self, local, url):
        self.local, self.url, self.host = local, url, local.host
        self.workbench = local.host.authorization.workbench_url
        self.trust = create_default_context(cafile=local.workspace.certificate)
        self.http = httpx2.AsyncClient(base_url=url, verify=self.trust, trust_env=False, timeout=60)
        self.browsers = []

    def browser(self):
        self.browsers.append(Browser(self.trust))
        return self.browsers[-1]

    async def signed_in(self, subject):
        browser = self.browser()
        page = await browser.sign_in(f"{self.workbench}/inbox", subject)
        assert page.status_code == 200, page.text
        browser.name = html.unescape(re.search(r'class="self".*?<span>(.*?)</span>', page.text, re.DOTALL)[1])
        return browser

    async def linked(self, person=None):
        """Signed in as without a provider."""
        browser, secret = self.browser(), secrets.token_urlsafe()
        await self.local.act("open_workbench", link_sha256=token_digest(secret).hex(), person=person)
        page = await browser.go(f"{self.workbench}/sign-in/{secret}")
        browser.base = re.match(r"http://[^/]*/w/\w+", str(page.url))[0]
        return browser

    async def application(self, path="/mcp", **metadata):
        registered = await self.http.post("/oauth/register", json={"redirect_uris": [REDIRECT]} | metadata)
        return Application(self, registered.json()["client_id"], self.url + path)

    async def tokens(self, browser, offer="engineering", path="", **changes):
        application = await self.application(path)
        return await application.redeem(await application.code(browser, offer, **changes))

    async def post(self, tokens, path="/v1/readiness", **body):
        return await self.http.post(
            path, json=body, headers={"authorization": f"Bearer {tokens['access_token']}"}
        )

    async def call(self, tokens, tool="tasks.discover", **fields):
        body = {"request_id": str(uuid4()), "grant_id": tokens["grant_id"], "tool": tool}
        return (await self.post(tokens, "/v1/execute", **body | fields)).json()

    async def mcp(self, tokens, name="tasks_discover", query="", **arguments):
        headers = {"authorization": f"Bearer {tokens['access_token']}"}
        headers |= {"accept": "application/json, text/event-stream"}
        body = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": name, "arguments": arguments},
        }
        return await self.http.post(f"/mcp{query}", json=body, headers=headers)


@asynccontextmanager
async def team_host(folder, config, **options):
    """Entering it again with the same folder is a restart."""
    (folder / "client-secret").write_text("made up")
    async with local_host(folder, config=config, **options) as local, serving(local.host, 0, True) as url:
        team = Team(local, url)
        try:
            yield team
        finally:
            for http in (team.http, *(browser.http for browser in team.browsers)):
                await http.aclose()
