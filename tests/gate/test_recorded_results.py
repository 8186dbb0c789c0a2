"""`record_results` and `salt_results`."""

import json
from hashlib import sha256

import pytest
from click.testing import CliRunner

from broker.audit.verify import verify
from broker.cli.main import main
from tests.admin.test_erasure import holders
from tests.audit.scribe import query
from tests.gate.bank import forbid
from tests.harness import local_host
from tests.upstream.support import Scripted, governed

pytestmark = pytest.mark.anyio

RESULTS = "SELECT tool, body -> '$.detail.result' FROM receipts WHERE kind = 'outcome' ORDER BY seq"


async def test_only_what_a_tool_that_asks_for_it_released_is_recorded(tmp_path):
    server = Scripted(tmp_path / "server")
    config = server.table("kept", 'band = "standard"\nrecord_results = true') + server.table("plain")
    config += '[tools."tasks.discover"]\nrecord_results = true\n'
    rules = forbid('context.found.contains("card")', '== Action::"release"')
    async with governed(tmp_path, config, rules) as (host, agent):
        said = [await agent.result("kept.act", {"do": "rows", "rows": rows}) for rows in (1, 40_000)]
        assert (await agent.call("kept.act", {"do": "4111 1111 1111 1111"})).error.code == "withheld"
        await agent.result("plain.act")
        tasks = await (await host.agent()).result("tasks.discover")
    assert [(tool, result and json.loads(result)) for tool, result in query(host.workspace, RESULTS)] == [
        *(("kept.act", result) for result in [*said, None]),
        ("plain.act", None),
        ("tasks.discover", tasks),
    ]
    verify(host.workspace, deep=True)


async def test_an_erasure_finds_text_that_only_a_recorded_result_holds(tmp_path):
    config = '[external.crm.find]\nband = "standard"\nrecord_results = true'
    async with local_host(tmp_path, config=config) as host:
        agent = await host.agent(["crm.*"])
        await agent.report(await agent.call("crm.find"), result={"street": "Rue Léon"})
        await host.host.mover.move()
        assert "receipts" in holders(host.workspace.root, "Rue Léon")
        await host.act("erase", match="rue léon", reason="asked")
    assert holders(host.workspace.root, "Rue Léon") == set()
    verify(host.workspace, deep=True)


async def test_a_salted_digest_confirms_no_guess_but_the_owner_can_open_it(tmp_path):
    config = '[external.hr.plain]\nband = "standard"\n'
    salted = '[external.hr.salted]\nband = "standard"\nsalt_results = true\n'
    async with local_host(tmp_path, config=config + salted) as host:
        agent = await host.agent(["hr.*"])
        calls = [await agent.call(tool) for tool in ("hr.plain", "hr.salted", "hr.salted")]
        await agent.report(calls[0], result={"a": "yes"})
        await agent.report(calls[1], result={"a": "yes"})
        host.workspace.config.write_text(config)
        await host.act("reload_tools")
        await agent.report(calls[2], result={"a": "yes"})
    plain, first, second = (
        row[0] for row in query(host.workspace, "SELECT result_sha256 FROM disclosures ORDER BY seq")
    )
    assert plain == sha256(b'{"a":"yes"}').hexdigest()
    assert len({plain, first, second}) == 3

    def check(call, text):
        arguments = ["--root", str(host.workspace.root), "audit", "check-result", call.operation_id, "-"]
        return CliRunner().invoke(main, arguments, input=text)

    opened = check(calls[1], '\ufeff{\r\n  "a": "yes"\r\n}\r\n'.encode())
    assert sha256(opened.stdout.split()[-1].encode() + b'{"a":"yes"}').hexdigest() == first
    assert [check(call, '{"a":"yes"}').exit_code for call in calls] == [0, 0, 0]
    for wrong in (b'{"a":"no"}', b"\xff"):
        refused = check(calls[1], wrong)
        assert (refused.exit_code, "not the result" in refused.stderr) == (1, True)
