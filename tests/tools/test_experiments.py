from uuid import uuid4

import pytest
from jsonschema import Draft202012Validator

from tests.harness import GOAL

pytestmark = pytest.mark.anyio

TARGET = {"client_id": str(uuid4()), "operation_id": str(uuid4())}


async def test_tasks_lists_only_the_grants_own(local):
    tasks = (await (await local.agent()).result("tasks.discover"))["tasks"]
    assert [task["id"] for task in tasks] == ["so101-reach"]


async def test_revisions_never_change_and_a_stale_one_is_refused(local):
    agent = await local.agent()
    first = await agent.result("experiments.save", GOAL | {"name": "one"})
    update = GOAL | {"name": "two", "experiment": first["experiment"]}
    second = await agent.result("experiments.save", update, expected_revision=first["revision"])
    assert second["experiment"] == first["experiment"]

    stale = await agent.call("experiments.save", update | {"expected_revision": first["revision"]})
    superseded = await agent.call("experiments.prepare", {"revision": first["revision"]})
    assert {(o.status, o.error.code) for o in (stale, superseded)} == {("failed", "stale_revision")}
    old = await agent.result("experiments.read", {"revision": first["revision"]})
    new = await agent.result("experiments.read", {"experiment": first["experiment"]})
    assert (old["name"], old["goal"], new["name"], new["revision"]) == (
        "one",
        GOAL["goal"],
        "two",
        second["revision"],
    )


async def test_the_owners_revision_makes_the_agents_stale(local):
    ids = await local.act("save_experiment", **GOAL)
    agent = await local.agent(resources=[ids["experiment"].upper()])
    (seen,) = (await agent.result("experiments.list"))["experiments"]
    assert not set(seen.values()) & set(ids.values())
    update = GOAL | {
        "name": "the owner's",
        "experiment": ids["experiment"],
        "expected_revision": ids["revision"],
    }
    await local.act("save_experiment", **update)
    assert (await local.perform("save_experiment", update)).error.code == "stale_revision"
    assert (
        await agent.call("experiments.prepare", {"revision": seen["revision"]})
    ).error.code == "stale_revision"
    assert (await agent.result("experiments.read", {"experiment": seen["experiment"]}))[
        "name"
    ] == "the owner's"


async def test_a_handle_is_useless_to_another_client_even_one_that_reaches_the_record(local):
    author = await local.agent()
    saved = await author.result("experiments.save", GOAL)
    other = await local.agent(resources=[f"grant:{author.grant_id}"])
    assert (
        await other.call("experiments.read", {"revision": saved["revision"]})
    ).error.code == "unknown_handle"
    (own,) = (await other.result("experiments.list"))["experiments"]
    assert (await other.result("experiments.read", {"revision": own["revision"]}))["goal"] == GOAL["goal"]


async def test_a_handle_is_stable_across_grants_and_gives_no_access_by_itself(local):
    first = await local.agent()
    saved = await first.result("experiments.save", GOAL)
    read = {"revision": saved["revision"]}
    apart = await local.agent(client_id=first.client_id)
    assert (await apart.call("experiments.read", read)).error.rules == ("record-scope",)
    assert (await apart.result("experiments.list"))["experiments"] == []
    heir = await local.agent(client_id=first.client_id, resources=[f"grant:{first.grant_id}"])
    assert (await heir.result("experiments.read", read))["experiment"] == saved["experiment"]
    assert (
        await heir.call("experiments.prepare", {"revision": saved["experiment"]})
    ).error.code == "unknown_handle"


async def test_a_list_comes_in_pages_oldest_first(local):
    agent, names, cursor = await local.agent(), [], None
    for name in "abcdef":
        await agent.result("experiments.save", GOAL | {"name": name})
    for _ in range(2):
        page = await agent.result("experiments.list", {"cursor": cursor})
        names, cursor = names + [listed["name"] for listed in page["experiments"]], page["next_cursor"]
    assert (names, cursor) == (list("abcdef"), None)


async def test_preparing_checks_reach_and_spends_no_runs(local):
    agent = await local.agent(runs=0)
    assert "preparation" in await agent.prepared()
    far = await agent.result("experiments.save", GOAL | {"goal": {"x": 2, "y": 0, "z": 0.1}})
    failed = await agent.call("experiments.prepare", {"revision": far["revision"]})
    assert (failed.status, failed.error.code) == ("failed", "unreachable_goal")


@pytest.mark.parametrize(
    ("action", "arguments", "fits"),
    [
        ("save_experiment", GOAL, True),
        ("save_experiment", {}, False),
        ("save_experiment", GOAL | {"goal": {"x": 0.2}}, False),
        ("save_experiment", GOAL | {"obstacles": [{"centre": GOAL["goal"]}]}, False),
        ("answer", TARGET | {"text": "yes"}, True),
        ("answer", TARGET, False),
        ("answer", TARGET | {"text": "yes", "action": "done"}, False),
    ],
)
async def test_an_actions_published_schema_says_what_it_takes(local, action, arguments, fits):
    schema = local.host.actions.known[action].arguments.model_json_schema()
    assert Draft202012Validator(schema).is_valid(arguments) == fits
