"""The reviewer's commands on a running host whose rules read a tally."""

import json
import signal
from contextlib import closing
from threading import Timer

import httpx2
import pytest

from broker.client import Owner
from broker.domain.errors import OutcomeUnknown
from broker.shipped import POLICIES
from tests.cli.test_policy import SAVE, broker
from tests.harness import GOAL, HostProcess
from tests.policy.helpers import forbid, write

SAVES = '[saves]\ntools = ["experiments.save"]\nper = ["client", "input.name"]\nwindow = "1h"\n'
FILES = {
    "tallies.toml": SAVES,
    "patterns.toml": "staff = 'EMP-\\d+'\n",
    "saves.cedar": forbid("context.tally.saves > 2", SAVE, "twice")
    + forbid('context.found.contains("staff")', SAVE, "staff"),
}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("tallies")) as host:
        host.early = save(host.agent(name="early"), "before the tally")
        yield host


@pytest.fixture
def host(started, monkeypatch):
    monkeypatch.setenv("BROKER_ROOT", str(started.root))
    write(started.workspace.policies, FILES)
    started.digest = started.act("reload_policy")["policy_digest"]
    return started


def save(agent, name):
    agent.presence()
    return agent.call("experiments.save", GOAL | {"name": name})


def policy(*arguments):
    done = broker("policy", *arguments)
    assert done.exit_code == 0, done.output
    return done.stdout


def values(client):
    (tally,) = json.loads(policy("tallies", "--json"))
    mine = (each for each in tally["values"] if each["key"]["client"] == client)
    return {each["key"]["input.name"]: each["value"] for each in mine}


def test_a_new_tally_shows_earlier_calls(host):
    assert values("early") == {"before the tally": 1}
    assert "client=early input.name=before the tally" in policy("tallies", "saves")


def test_the_owner_resets_one_key_with_a_receipt(host):
    agent = host.agent(name="ada")
    assert [save(agent, name).status for name in "aaab"] == ["succeeded", "succeeded", "denied", "succeeded"]
    assert values("ada") == {"a": 2, "b": 1}
    reset = ("tallies", "saves", "--reset", "--key", "client=ada", "--key", "input.name=a")
    assert "from 2 to 0, receipt" in policy(*reset)
    assert values("ada") == {"b": 1}
    assert "is at zero" in broker("policy", *reset).stderr
    assert save(agent, "a").status == "succeeded"
    assert not any(json.loads(policy("replay", "--json"))["changed"].values())
    assert broker("audit", "verify", "--deep").exit_code == 0
    write(host.workspace.policies, {"tallies.toml": SAVES.replace("1h", "2h")})
    policy("reload")
    assert values("ada") == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["save"], "did you mean `saves`"),
        (["saves", "--reset"], "--key client=… --key input.name=…"),
        (["saves", "--reset", "--key", "client=erly", "--key", "input.name=a"], "did you mean `early`"),
        (["saves", "--key", "ada"], "--key user=ada"),
        (["--reset"], "NAME"),
    ],
)
def test_a_wrong_name_or_key_is_explained(host, arguments, words):
    done = broker("policy", "tallies", *arguments)
    assert (bool(done.exit_code), words in done.stderr) == (True, True), done.output


def test_explain_gives_the_values_of_the_past_the_present_and_a_candidate(host, tmp_path):
    agent = host.agent(name="bo")
    *_, denied = (save(agent, "a") for _ in range(3))
    assert "tallies: saves = 3" in policy("explain", denied.operation_id)
    call = ("--tool", "experiments.save", "--arguments", json.dumps(GOAL | {"name": "a"}))
    imagined = policy("explain", "--grant", "bo", *call)
    assert "saves = 3" in imagined
    assert "could pass at" in imagined
    assert values("bo") == {"a": 2}
    outlooks = {each["tool"]: each for each in json.loads(policy("explain", "--grant", "bo", "--json"))}
    assert {"twice", "staff"} <= set(outlooks["experiments.save"]["depends_on"])
    write(tmp_path, FILES | {"tallies.toml": SAVES + 'reset_by = ["experiments.save"]'})
    assert "saves = 1" in policy("explain", denied.operation_id, "--policies", tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("tallies.toml", SAVES.replace("window", "windw"), ["tallies.toml:4", "`saves`", "`window`"]),
        ("tallies.toml", SAVES.replace("1h", "1 hour"), ["tallies.toml:4", "`window`", '"24h"']),
        ("tallies.toml", SAVES.replace(".name", ".nme"), ["tallies.toml:3", "`per`", "`input.name`"]),
        ("tallies.toml", SAVES.replace('"1h"', "“1h”"), ["tallies.toml:4", "straight quotes"]),
        ("tallies.toml", SAVES.encode("utf-16"), ["tallies.toml", "save it as UTF-8"]),
        ("tallies.toml", SAVES.replace("window ", "window\u00a0"), ["tallies.toml:4", "U+00A0"]),
        ("patterns.toml", 'staff = "\\bEMP"', ["patterns.toml:1", "`staff`", "single quotes"]),
        ("patterns.toml", "staf = 'EMP'", ["patterns.toml", "`staff`", "did you mean `staf`"]),
        ("patterns.toml", "\nstaff = 'EMP(?=1)'", ["patterns.toml:2", "`staff`", "look-around"]),
        ("patterns.toml", 'staff = "EMP-\\d+"', ["patterns.toml:1", "single ones"]),
    ],
    ids=range(10),
)
def test_a_mistake_gives_its_place_and_fix_and_the_old_rules_stay(host, file, text, words):
    write(host.workspace.policies, {file: text})
    done = broker("policy", "reload")
    assert done.exit_code == 1
    assert [word for word in ("unchanged", *words) if word not in done.stderr] == [], done.stderr
    assert host.act("status")["policy_digest"] == host.digest
    assert save(host.agent(), "EMP-1").error.rules == ("staff",)


def test_files_saved_on_windows_keep_the_sums(host):
    saved = {name: "\ufeff" + text.replace("\n", " \r\n") for name, text in FILES.items()}
    write(host.workspace.policies, saved)
    policy("reload")
    assert values("early") == {"before the tally": 1}


def test_a_reload_is_awaited_past_the_time_limit_of_other_requests(host, monkeypatch):
    def slowly(action):
        with closing(Owner(root=host.root)) as owner:
            owner.act("status")
            resuming = Timer(0.5, host.process.send_signal, [signal.SIGCONT])
            with monkeypatch.context() as patch:
                patch.setattr("broker.connection._TIMEOUT", httpx2.Timeout(0.1))
                host.process.send_signal(signal.SIGSTOP)
                resuming.start()
                try:
                    return owner.act(action)
                finally:
                    resuming.join()

    assert slowly("reload_policy").status == "succeeded"
    with pytest.raises(OutcomeUnknown):
        slowly("status")


def test_a_note_does_not_fail_a_strict_check(host, tmp_path):
    write(tmp_path, {"a.cedar": forbid('context.input.name like "https://*"', SAVE)})
    assert "0 warnings, 1 note" in policy("check", "--strict", "--policies", tmp_path)
    assert "company/" not in policy("check", "--policies", POLICIES / "examples")
