"""The examples of docs/arguments.md, as they are printed, on a host."""

import re

import pytest

from broker.review.check import check
from broker.shipped import DOCS
from tests.upstream.support import Scripted, governed, tool

TEXT = {"type": "string"}
TOOLS = {
    "db": tool("query", {"query": TEXT}),
    "web": tool("fetch", {"url": TEXT}),
    "mail": tool("send", dict.fromkeys(("to", "cc", "bcc"), TEXT)),
    "box": tool("run", {"command": TEXT}),
    "stripe": tool("execute", {"parameters": {"type": "object"}}),
}
CALLS = [
    ("db.query", {"query": "SELECT 1"}, ()),
    ("db.query", {"query": "SELECT 1; DROP TABLE orders"}, ("read-only-sql",)),
    ("db.query", {"query": "SELECT * FROM hr.salaries"}, ("read-only-sql",)),
    ("db.query", {"query": f"SELECT 'ghp_{'Ex4mple' * 5}0'"}, ("no-secrets-out",)),
    ("web.fetch", {"url": "https://DOCS.example.com/a"}, ()),
    ("web.fetch", {"url": "https://docs.example.com@example.org/"}, ("listed-hosts",)),
    ("mail.send", {"to": '"Doe, Jo" <jo@example.com>, al@example.com'}, ()),
    ("mail.send", {"to": "jo@example.com", "bcc": "al@example.org"}, ("company-mail",)),
    ("box.run", {"command": "git push origin main"}, ()),
    ("box.run", {"command": "make && env git push -f"}, ("no-forced-push",)),
    ("stripe.execute", {"parameters": {"amount": 50_000}}, ()),
    ("stripe.execute", {"parameters": {"amount": 50_001}}, ("small-amounts",)),
]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / "arguments.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.anyio
async def test_the_pages_rules_do_what_it_says(tmp_path):
    servers = [Scripted(tmp_path / name, offered).table(name) for name, offered in TOOLS.items()]
    tables = [text for text in blocks("toml") if text.startswith("[upstreams")]
    async with governed(tmp_path, "".join(servers + tables), "".join(blocks("cedar"))) as (host, agent):
        (patterns,) = (text for text in blocks("toml") if text.startswith("staff_number"))
        (host.workspace.policies / "patterns.toml").write_text(patterns)
        await host.act("reload_policy")
        assert check(host.workspace.policies, host.host.catalog(host.registry.tools.values())).findings == []
        for name, arguments, rules in CALLS:
            await agent.presence()
            done = await agent.call(name, arguments)
            assert (done.status == "denied", done.error.rules if done.error else ()) == (bool(rules), rules)
