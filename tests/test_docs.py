import json
import re
import tomllib
from datetime import UTC, datetime

import pytest

from scripts.reference import ROOT, generate
from tests.harness import Time, local_host, write_workspace

README = (ROOT / "README.md").read_text("utf-8")
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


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
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_the_architecture_names_every_package_in_the_order_of_the_layers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = [
        re.findall(r"\w+", layer) for layer in project["tool"]["importlinter"]["contracts"][0]["layers"]
    ]
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|", page.partition("## The other packages")[2], re.MULTILINE)
    core = {"domain", "arguments", "policy", "state", "gate"}
    assert re.findall(r"\w+", " ".join(rows)) == [name for row in layers for name in row if name not in core]
    files = re.findall(r"`(\w+/\w+\.py)`", page)
    assert files
    assert [name for name in files if not (ROOT / "broker" / name).exists()] == []


@pytest.mark.anyio
async def test_the_readme_shows_the_denial_that_its_rule_gives(tmp_path):
    (tally, tool), (rule,), (reply,) = (
        re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL) for language in ("toml", "cedar", "json")
    )
    write_workspace(tmp_path / "workspace")
    (tmp_path / "workspace/policies/tallies.toml").write_text(tally)
    time = Time()
    time.wall = datetime(2031, 3, 3, 9, tzinfo=UTC).timestamp()
    async with local_host(tmp_path, config=tool, rules=rule, clock_time=time) as host:

        async def refund(customer, amount):
            agent = await host.agent(["billing.refund"])
            return await agent.call("billing.refund", {"customer": customer, "amount": amount})

        assert (await refund("ada", 300)).status == "running"
        time.advance(3 * 3600)
        denied = await refund("ada", 250)
        assert (await refund("bo", 250)).status == "running"
    error = {"rules": list(denied.error.rules), "message": denied.error.message}
    assert json.loads(reply) == {
        "status": denied.status,
        "error": error | {"retry_at": denied.error.retry_at},
    }
