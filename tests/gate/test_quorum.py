import pytest

from tests.gate.bank import bank, forbid, write

pytestmark = pytest.mark.anyio


def needs(notes, name="large", group="finance"):
    return forbid(f'!context.approvals.contains("{name}")', name=name, notes=f'@approval("{group}") {notes}')


@pytest.fixture
async def host(tmp_path):
    async with bank(tmp_path, needs('@quorum("2")')) as host:
        for name in ("ada", "bo", "cy"):
            await host.add_person(name, groups=["finance", "legal"])
        host.asker = await host.teller()

        async def approve(operation, person=None):
            done = await host.resolve(host.asker, operation, person=person)
            return done.error.code if done.error else done.result["status"]

        host.approve = approve
        yield host


async def test_the_inbox_and_the_agent_see_how_far_it_is(host):
    waiting = await host.asker.call("bank.pay")
    assert await host.approve(waiting, "ada") == "pending_approval"
    ((rule,),) = [item.rules for item in host.store.inbox.all()]
    assert (rule.quorum, rule.approved_by) == (2, ("ada",))
    assert host.receipts[-2].detail.still_needed == {"large": 1}
    assert (await host.asker.inspect(waiting)).waiting.message.endswith("(1 of 2 approvals)")
    assert await host.approve(waiting, "bo") == "running"


@pytest.mark.parametrize("denier", ["ada", "bo", None])
async def test_one_denial_ends_it(host, denier):
    waiting = await host.asker.call("bank.pay")
    await host.approve(waiting, "ada")
    assert (await host.resolve(host.asker, waiting, "deny", person=denier)).result["status"] == "denied"


@pytest.mark.parametrize("removed", [False, True])
async def test_the_vote_of_someone_who_has_left_the_group_ends(host, removed):
    waiting = await host.asker.call("bank.pay")
    await host.approve(waiting, "ada")
    await (
        host.act("remove_person", name="ada") if removed else host.act("set_groups", name="ada", groups=[])
    )
    assert [await host.approve(waiting, name) for name in ("bo", "cy")] == ["pending_approval", "running"]


async def test_each_rule_has_its_own_quorum_and_the_owner_lifts_only_the_others(host, tmp_path):
    write(tmp_path, needs('@quorum("2")') + needs('@quorum("3")', "legal", "legal") + needs("", "plain"))
    await host.act("reload_policy")
    waiting = await host.asker.call("bank.pay")
    answers = [await host.approve(waiting, name) for name in (None, None, "ada", "bo", "cy")]
    assert answers == ["pending_approval", "not_counted", "pending_approval", "pending_approval", "running"]


@pytest.mark.parametrize("group", ["finance", "legal"])
async def test_a_quorum_that_is_added_while_a_call_waits_holds(host, tmp_path, group):
    write(tmp_path, needs(""))
    await host.act("reload_policy")
    waiting = await host.asker.call("bank.pay")
    write(tmp_path, needs('@quorum("2")', group=group))
    await host.act("reload_policy")
    await host.approve(waiting)
    assert [await host.approve(waiting, name) for name in ("ada", "bo")] == ["pending_approval", "running"]
