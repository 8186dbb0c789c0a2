import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit
from uuid import uuid4

import numpy as np
import onnx
import pytest

from broker.cli import server as serve
from broker.client import result_of
from broker.ops.doctor import examine
from broker.simulation.folder import Folder
from tests import postgres
from tests.harness import eventually, prepared
from tests.people.test_webhooks import SECRET, receiver
from tests.policy.helpers import forbid
from tests.promise.cluster import at, becomes_active, first_host, readiness, standby_of
from tests.promise.hosts import archived, command
from tests.promise.support import BRIEF, ONE_WORKER, refused
from tests.promise.takeovers import HARMS, takeover_trial
from tests.simulation.support import network
from tests.upstream.support import Scripted
from tests.web.scene import Visitor, link

__all__ = ["receiver"]

TOOLS = ["world.*", "experiments.*", "simulation.*", "evidence.*", "artifacts.*"]


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        yield stack.enter_context


def outbox_of(host):
    with postgres.shared().connect() as connection:
        return connection.execute(f"SELECT count(*) FROM {postgres.schema_of(host.root)}.outbox").fetchone()[
            0
        ]


def test_a_standby_goes_on_with_all_that_the_killed_host_had(tmp_path, hosts):
    first = hosts(first_host(tmp_path / "a"))
    agent = first.agent(TOOLS, calls=20)
    second = hosts(standby_of(first, tmp_path / "b"))
    assert (readiness(first), readiness(second)) == (200, 503)
    with refused("unavailable"):
        at(second, agent).discover()

    arguments = {"preparation": prepared(agent, **BRIEF)["preparation"], "runs": 4, "seed": 1}
    evidence = result_of(agent.wait(agent.call("simulation.start", arguments)))
    sent = agent.call("world.send", {"key": "once"}, request_id=(request_id := uuid4()))
    waiting = agent.call("world.risk", {"key": "approved"})
    (first.workspace.policies / "local.cedar").write_text(
        forbid('context.input.key == "no"', '== Action::"world.send"')
    )
    first.act("reload_policy")
    (second.workspace.policies / "stray.cedar").write_text(forbid("true", '== Action::"world.risk"', "stray"))
    assert {host["role"] for host in first.act("status")["hosts"]} == {"active", "standby"}
    first.kill()

    becomes_active(second)
    agent = at(second, moved := agent)
    assert agent.call("world.send", {"key": "once"}, request_id=request_id).receipt == sent.receipt
    assert agent.call("world.send", {"key": "no"}).status == "denied"
    assert (second.root / "replaced/policies/stray.cedar").exists()
    second.act("resolve", client_id=moved.client_id, operation_id=waiting.operation_id, decision="approve")
    assert agent.wait(waiting).remaining.tool_calls == 15
    assert first.world.effects == {"once": 1, "approved": 1}
    files = [
        {path.relative_to(host.root): path.read_bytes() for path in host.workspace.evidence.glob("*/*")}
        for host in (first, second)
    ]
    assert files[0] == files[1] != {}
    assert result_of(agent.call("evidence.read", evidence))["runs"] == 4

    assert outbox_of(first)
    listed = json.loads(command("state", "hosts", "--json", "--root", second.root).stdout)
    (gone,) = [host["name"] for host in listed if host["role"] != "active"]
    assert command("state", "drop", gone, "--root", second.root).exit_code == 0
    eventually(lambda: not outbox_of(first))
    assert not first.starts()
    assert "was dropped" in first.log.read_text()
    second.verify()


@postgres.in_full
def test_a_frozen_host_loses_its_place_and_a_stopping_one_finishes_its_calls(tmp_path, hosts):
    first = hosts(first_host(tmp_path / "a", takeover_s=3, drain_s=60))
    agent = first.agent(TOOLS)
    second = hosts(standby_of(first, tmp_path / "b"))
    first.process.send_signal(signal.SIGSTOP)
    try:
        becomes_active(second)
    finally:
        first.process.send_signal(signal.SIGCONT)
    assert readiness(first) != 200
    eventually(lambda: "standing by" in first.log.read_text() and readiness(first) == 503)
    with refused("unavailable"):
        agent.call("world.send", {"key": "stale"})

    there = at(second, agent)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(there.call, "world.send", {"key": "slow", "held": True})
        eventually(lambda: first.world.effects)
        second.process.send_signal(signal.SIGTERM)
        eventually(lambda: readiness(second) == 503)
        with refused("unavailable"):
            there.call("world.send", {"key": "late"})
        first.world.answer("slow")
        assert slow.result().status == "succeeded"
    assert second.process.wait(60) == 0
    becomes_active(first)
    assert agent.call("world.send", {"key": "next"}).status == "succeeded"
    assert first.world.effects == {"slow": 1, "next": 1}
    assert first.stop() == 0
    ended = archived(second.root)
    assert archived(first.root)[: len(ended)] == ended


@postgres.in_full
def test_other_settings_or_keys_are_refused_unless_they_are_meant(tmp_path, hosts):
    first = hosts(first_host(tmp_path / "a"))
    second = standby_of(first, tmp_path / "b")
    second.workspace.config.write_text(second.workspace.config.read_text() + "[bounds]\nwait_s = 7\n")
    assert not second.starts()
    assert "`bounds.wait_s`" in second.log.read_text()
    second.flags = ["--new-settings"]
    second.workspace.token_key.write_bytes(bytes(32))
    assert not second.starts()
    assert "tokens.key is not the workspace's" in second.log.read_text()
    shutil.copy(first.workspace.token_key, second.root)
    hosts(second)
    first.stop()
    becomes_active(second)
    assert not first.starts()
    assert "`bounds.wait_s`" in first.log.read_text()


@postgres.in_full
def test_an_erasure_reaches_every_host_and_the_servers_tables(tmp_path, hosts):
    first = hosts(first_host(tmp_path / "a"))
    agent, name = first.agent(TOOLS), "zebediah-quux"
    second = hosts(standby_of(first, tmp_path / "b"))
    arguments = {"preparation": prepared(agent, name=name, **BRIEF)["preparation"], "runs": 2, "seed": 1}
    agent.wait(agent.call("simulation.start", arguments))
    sent = agent.call("world.send", {"key": name})

    def holders():
        with postgres.shared().connect() as connection:
            connection.execute("CHECKPOINT")
            query = "SELECT pg_relation_filepath(oid) FROM pg_class WHERE relnamespace = %s::regnamespace"
            tables = connection.execute(query, [postgres.schema_of(first.root)]).fetchall()
        paths = [postgres.shared().data / path for (path,) in tables]
        paths += [path for host in (first, second) for path in host.root.rglob("*") if path.is_file()]
        return [path for path in paths if path.exists() and name.encode() in path.read_bytes()]

    eventually(lambda: not outbox_of(first))
    assert {path.name for path in holders() if path.is_relative_to(second.root)} >= {"job.json"}
    assert any(path.is_relative_to(postgres.shared().data) for path in holders())
    # As a simulation leaves it that failed there, while that host was the active one.
    (job,) = second.workspace.evidence.glob("*/job.json")
    (failed := second.workspace.evidence / "failed").mkdir()
    shutil.copy(job, failed)
    assert Folder(failed).experiment_name() == name
    assert first.act("erase", match=name.upper(), reason="asked")["receipts"] >= 2
    assert holders() == []
    agent.call("world.send", {"key": "second-name"})
    second.stop()
    with refused("unavailable"):
        first.act("erase", match="second-name", reason="asked")
    assert "not every host has erased" in first.act("status")["erasure"]["problem"]
    assert "second-name" not in first.cli("audit", "follow", "--after", "-1", "--no-follow").stdout
    second.start()
    first.act("erase", match="second-name", reason="asked")
    name = "second-name"
    assert holders() == []
    assert agent.inspect(sent.operation_id).error.code == "erased"
    second.verify()


@postgres.in_full
def test_a_workspace_moves_there_and_back_and_its_backup_is_restored(tmp_path, hosts):
    host = first_host(tmp_path)
    host.workspace.config.write_text(ONE_WORKER)
    hosts(host)
    agent, request_id, root = host.agent(TOOLS, calls=5), uuid4(), host.root
    sent = agent.call("world.send", {"key": "once"}, request_id=request_id)
    host.stop()

    def goes_on(calls_left):
        host.start()
        assert agent.call("world.send", {"key": "once"}, request_id=request_id).receipt == sent.receipt
        assert agent.call("world.send", {"key": "more"}).remaining.tool_calls == calls_left

    def run(*arguments, root=root):
        done = command(*arguments, "--root", root)
        assert done.exit_code == 0, done.output

    assert "is in SQLite" in command("standby", tmp_path / "b", "--root", root).output
    host.workspace.config.write_text(host.workspace.config.read_text() + postgres.state_table(root))
    assert not host.starts()
    assert "to-postgres" in host.log.read_text()
    shutil.copy(host.workspace.state, old_file := tmp_path / "old.sqlite")
    run("state", "to-postgres")
    assert not list(root.glob("state.sqlite*"))
    goes_on(3)
    assert [found for _, found in examine(host.workspace) if found.status == "failed"] == []
    assert "already running" in command("state", "to-sqlite", "--root", root).output
    run("backup", tmp_path / "backup")
    host.stop()
    assert "is in use" in command("restore", tmp_path / "backup", "--root", tmp_path / "early").output
    for stray in (
        old_file.read_bytes(),
        b"",
    ):  # An SQLite client that looks for it leaves an empty file.
        host.workspace.state.write_bytes(stray)
        assert command("state", "to-sqlite", "--root", root).exit_code == 1
        for path in root.glob("state.sqlite*"):
            path.unlink()
    run("state", "to-sqlite")
    assert "[state]" not in host.workspace.config.read_text()
    goes_on(2)
    host.verify()

    run("restore", tmp_path / "backup", root=tmp_path / "restored")
    assert not (tmp_path / "restored/state.sqlite").exists()
    run("audit", "verify", "--deep", root=tmp_path / "restored")


@postgres.in_full
def test_a_standby_that_starts_first_after_a_second_move_takes_up_no_earlier_settings(tmp_path, hosts):
    first = hosts(first_host(tmp_path / "a"))
    first.stop()
    assert command("state", "to-sqlite", "--root", first.root).exit_code == 0
    first.workspace.config.write_text("[bounds]\nwait_s = 7\n" + postgres.state_table(first.root))
    first.workspace.roles.mkdir(exist_ok=True)
    (first.workspace.roles / "later.cedar").write_text("// Written since.\n")
    assert command("state", "to-postgres", "--root", first.root).exit_code == 0
    becomes_active(second := hosts(standby_of(first, tmp_path / "b")))
    assert (second.workspace.roles / "later.cedar").exists()


@postgres.in_full
def test_people_webhooks_and_a_learned_controller_go_on_at_the_next_host(tmp_path, hosts, receiver):
    learned = '[controllers.net]\nonnx = "net.onnx"\n'
    first = first_host(tmp_path / "a", config=ONE_WORKER + learned + receiver.config.replace("../", ""))
    (first.root / "hook.key").write_text(SECRET)
    onnx.save(network(np.random.default_rng(0).normal(size=(25, 6)), "Tanh"), first.root / "net.onnx")
    hosts(first)
    second = hosts(standby_of(first, tmp_path / "b"))
    agent, receiver.status = first.agent(TOOLS), 503
    experiment = prepared(agent, controller={"learned": "net"}, **BRIEF)
    arguments = {"preparation": experiment["preparation"], "runs": 64, "seed": 1}
    done = agent.wait(agent.call("simulation.start", arguments))
    agent.call("world.risk", {"key": "waits"})
    eventually(lambda: first.act("status")["webhooks"]["problem"])
    with closing((visitor := Visitor(link(first.owner))).http):
        cut_short = agent.call("simulation.start", arguments)
        first.kill()
        receiver.status = 204
        becomes_active(second)
        assert "world.risk" in visitor.get("/inbox").text

    second.act("retry_webhooks")
    eventually(lambda: not second.act("status")["webhooks"]["endpoints"][0]["queued"])
    assert len(receiver.received) > len({message["id"] for message in receiver.received}) == 1
    agent = at(second, agent)
    read = [agent.call("evidence.read", result_of(agent.wait(each))) for each in (done, cut_short)]
    assert result_of(read[0])["digest"] == result_of(read[1])["digest"]
    (second.root / "net.onnx").unlink()
    second.stop()
    assert command("simulation", "replay", done.operation_id, "--root", second.root).exit_code == 0
    second.verify()


@postgres.in_full
def test_an_upstream_that_was_accepted_since_is_served_by_the_next_host(tmp_path, hosts):
    upstream = Scripted(tmp_path / "upstream")
    first = hosts(first_host(tmp_path / "a", config=upstream.table()))
    second = hosts(standby_of(first, tmp_path / "b"))
    first.act("accept_upstream", name="s", digest=first.act("review_upstream", name="s")["digest"])
    agent = first.agent(["s.*"])
    first.kill()
    becomes_active(second)
    assert at(second, agent).call("s.act").status == "succeeded"


@postgres.in_full
def test_an_outage_is_named_and_the_password_is_not(tmp_path, hosts):
    relay = hosts(closing(postgres.Relay(postgres.shared())))
    host = hosts(first_host(tmp_path, url=relay.url))
    agent, password = host.agent(TOOLS), urlsplit(relay.url).password
    relay.refusing = True
    eventually(lambda: readiness(host) == 503)
    with refused("unavailable"):
        agent.call("world.send", {"key": "down"})
    for words in (
        ["status"],
        ["doctor"],
        ["state", "hosts"],
        ["audit", "verify"],
        ["backup", tmp_path / "b"],
    ):
        done = command(*words, "--root", host.root)
        assert done.exit_code == 1, done.output
        assert "cannot reach PostgreSQL" in done.output or "the database does not answer" in done.output
        assert password not in done.output
        assert "broker restore" not in done.output
    relay.refusing = False
    becomes_active(host)
    assert agent.call("world.send", {"key": "up"}).status == "succeeded"
    assert host.stop() == 0
    assert password not in host.log.read_text() + str(archived(host.root))


def lose_the_database_before_serving():
    serving = serve.serving

    def once(host, *others):
        serve.serving = serving
        host.store.writer.close()
        return serving(host, *others)

    serve.serving = once


@postgres.in_full
def test_a_host_outlasts_a_database_that_goes_away_or_refuses_at_a_bad_moment(tmp_path, hosts):
    first = first_host(tmp_path / "a")
    hosts(ExitStack()).push(first.__exit__)
    becomes_active(first.start(prepare=lose_the_database_before_serving))
    second = hosts(standby_of(first, tmp_path / "b"))
    with postgres.shared().connect() as stranger:
        schema = postgres.schema_of(first.root)
        with stranger.transaction():
            stranger.execute(f"SELECT FROM {schema}.writer FOR UPDATE")
            first.kill()
            eventually(lambda: "lock timeout" in second.log.read_text())
        becomes_active(second)
        with stranger.transaction():
            stranger.execute(f"ALTER TABLE {schema}.hosts RENAME seen_at TO unknown")
        second.stop()
    assert "error: cannot use" in command("state", "hosts", "--root", second.root).output


@postgres.in_full
def test_each_kind_of_failure_under_load_keeps_every_promise(tmp_path):
    report, waits_s = takeover_trial(tmp_path, takeovers=len(HARMS), seed=1, takeover_s=5)
    assert {promise: cases for promise, cases in report.broken.items() if cases} == {}
    assert set(waits_s) == set(HARMS)
    assert report.seen["outside effects"]
