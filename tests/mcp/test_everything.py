"""The official `server-everything` behind the gate, with a real host, as a user would have it."""

import json
import os
import signal

import anyio
import mcp_types as types
import pytest

from tests.harness import HostProcess, eventually
from tests.mcp.support import operation, over_stdio
from tests.mcp.test_conformance import NODE
from tests.upstream.support import real_server

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    command = json.dumps([os.fspath(NODE), real_server("everything"), "stdio"])
    config = f'[upstreams.all]\ncommand = {command}\nband = "standard"\nresources = true\nprompts = true\n'
    with HostProcess(tmp_path_factory.mktemp("everything"), config=config) as host:
        host.act("accept_upstream", name="all", digest=host.act("review_upstream", name="all")["digest"])
        yield host


async def test_its_resources_prompts_progress_and_tasks_pass(host):
    heard = []

    async def hear(progress, total, message):
        heard.append((progress, total))

    async with over_stdio(host, host.agent(["all.*"]).credential) as client:
        first = (await client.list_resources()).resources[0]
        assert (await client.read_resource(first.uri)).contents[0].text
        assert (await client.read_resource("demo://resource/dynamic/blob/3")).contents[0].blob
        assert (
            "Paris"
            in (await client.get_prompt("all_args-prompt", {"city": "Paris"})).messages[0].content.text
        )
        prompt = types.PromptReference(name="all_completable-prompt")
        assert (await client.complete(prompt, {"name": "department", "value": "E"})).completion.values == [
            "Engineering"
        ]
        slow = {"duration": 0.6, "steps": 3}
        await client.call_tool("all_trigger-long-running-operation", slow, progress_callback=hear)
        assert (len(heard) > 1, heard[-1]) == (True, (3, 3))
        report = await client.call_tool("all_simulate-research-query", {"topic": "gates"})
        assert "gates" in report.content[0].text


async def test_its_form_is_filled_in_at_the_command_line_and_none_outlives_the_host(host):
    agent = host.agent(["all.*"])

    async def ask(client, act):
        async def person():
            (item,) = await anyio.to_thread.run_sync(
                eventually, lambda: agent.ledger(waiting=True).operations
            )
            await anyio.to_thread.run_sync(act, item.operation_id)

        async with anyio.create_task_group() as group:
            group.start_soon(person)
            return await client.call_tool("all_trigger-elicitation-request")

    def fill_in(operation_id):
        assert "asks for input" in host.cli("inbox").stdout
        done = host.cli("answer", operation_id, "accept", "--data", '{"name": "Ada"}')
        assert done.returncode == 0, done.stderr

    def crash(operation_id):
        host.stop(signal.SIGKILL)
        host.start()

    async with over_stdio(host, agent.credential, "initialize") as client:
        assert "Ada" in str((await ask(client, fill_in)).content)
        lost = await ask(client, crash)
    assert operation(lost)["status"] == "unknown"
    assert agent.ledger(waiting=True).operations == []
    verified = host.cli("audit", "verify", "--deep")
    assert verified.returncode == 0, verified.stdout + verified.stderr
