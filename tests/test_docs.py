import json
import re

import msgspec
import pytest

from scripts.reference import ROOT, generate
from tests.harness import local_host

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


@pytest.mark.anyio
async def test_the_reference_is_what_the_code_generates():
    stale = [path for path, text in (await generate()).items() if (ROOT / path).read_text("utf-8") != text]
    assert not stale, "run `make reference`"


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.anyio
async def test_the_readme_shows_the_denial_that_its_rule_gives(tmp_path):
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL))
    async with local_host(tmp_path, rules=blocks["cedar"]) as host:
        agent = await host.agent()
        start = {"preparation": (await agent.prepared())["preparation"], "runs": 2000, "seed": 1}
        reply = json.loads(msgspec.json.encode(await agent.call("simulation.start", start)))
    shown = json.loads(blocks["json"])
    assert shown == {name: reply[name] for name in shown}
