import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from broker.cli.main import main
from broker.client import result_of
from broker.policy.rules import parse_files, read_files
from broker.shipped import DOCS, POLICIES
from tests.harness import GOAL, HostProcess
from tests.policy.helpers import forbid, write

SAVE = '== Action::"experiments.save"'
HIGH = 'context.input.goal.z.greaterThan(decimal("0.1"))'


def broker(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`broker policy` in a workspace that no host has used."""
    monkeypatch.setenv("BROKER_ROOT", str(tmp_path))
    return lambda *arguments: broker("policy", *arguments)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    watch = forbid(HIGH, SAVE, "watch", "@shadow")
    with HostProcess(tmp_path_factory.mktemp("policy"), rules=watch) as host:
        host.client = host.agent()
        host.saved = host.client.call("experiments.save", GOAL)
        host.listed = host.client.call("experiments.list", {})
        yield host


@pytest.fixture
def host(started, tmp_path, monkeypatch):
    monkeypatch.setenv("BROKER_ROOT", str(started.root))
    monkeypatch.chdir(tmp_path)
    return started


def test_a_catalog_named_by_a_dash_is_printed(run):
    assert json.loads(run("catalog", "-").stdout) == json.loads(run("catalog").stdout)


def test_check_fails_with_the_place_and_a_suggestion(run, tmp_path):
    write(tmp_path, {"policies/mine.cedar": forbid('context.input.nme == "\x1b[2J"', SAVE)})
    done = run("check")
    assert done.exit_code == 1
    assert f"{tmp_path}/policies/mine.cedar:3: error:" in done.stdout
    assert "did you mean `name`?" in done.stdout
    assert json.loads(run("check", "--json").stdout)["findings"][0]["line"] == 3
    assert (run("show").exit_code, run("test").exit_code) == (1, 1)


def test_a_guard_that_no_longer_holds_is_announced(run):
    copy = Path(run("override", "read-only").stdout.strip())
    assert copy.read_bytes() == (POLICIES / "writes.cedar").read_bytes()
    assert run("check", "--strict").exit_code == 0
    copy.write_text("")
    assert "already exists" in run("override", "writes.cedar").stderr
    done = run("check")
    assert "SHIPPED GUARDS THAT NO LONGER HOLD: presence, read-only" in done.stdout
    assert (done.exit_code, run("check", "--strict").exit_code, run("test").exit_code) == (0, 1, 1)


def test_the_cookbook_passes_its_tests_and_each_rule_has_one(run):
    assert run("check", "--policies", POLICIES / "examples").exit_code == 0
    done = run("test", "--strict", "--policies", POLICIES / "examples")
    assert done.exit_code == 0, done.stdout


def test_fmt_keeps_comments_and_writes_nothing_if_a_file_does_not_parse(run, tmp_path):
    text = "// why\n" + forbid("true  ||  false", SAVE)
    rules = write(tmp_path / "policies", {"a.cedar": text, "b.cedar": "forbid ("})
    assert "b.cedar:1" in run("fmt").stderr
    (rules / "b.cedar").unlink()
    assert run("fmt", "--check").exit_code == 1
    assert (rules / "a.cedar").read_text() == text
    assert (run("fmt").exit_code, run("fmt", "--check").exit_code) == (0, 0)
    assert (rules / "a.cedar").read_text().startswith("// why\n")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("check --root nowhere", 1, "there is no workspace"),
        ("check --catalog pyproject.toml", 1, "is not a catalog"),
        ("show expird", 1, "did you mean `expired`?"),
        ("override limit", 1, "did you mean"),
        ("explain", 2, "give either"),
        ("explain --tool experiments.sav", 1, "did you mean `experiments.save`?"),
        ("explain --tool experiments.save --arguments [1]", 1, "not a JSON object"),
        ("explain --tool experiments.save --set present=maybe", 1, "`present=maybe` is not valid TOML"),
        ("explain --tool experiments.save --arguments @call.json", 1, "cannot read `call.json`"),
        ('explain --tool simulation.start --arguments {"runs":1,"runs":600}', 1, "given 2 times"),
        ("replay --fail-on deny", 2, "did you mean `denied`?"),
        ("replay", 1, "there is no workspace"),
        ("reload", 1, "error:"),
    ],
)
def test_bad_input_gets_a_message(run, monkeypatch, arguments, code, message):
    monkeypatch.chdir(POLICIES.parent)
    done = run(*arguments.split())
    assert done.exit_code == code
    assert message in done.stderr


def test_a_past_operation_is_explained_under_its_own_rules_or_a_candidates(host, tmp_path):
    (past,) = json.loads(broker("policy", "explain", host.saved.operation_id.upper(), "--json").stdout)
    assert (past["recorded"], past["explanation"]["decision"]) == ("allow", "allow")
    assert [(rule["id"], rule["shadow"]) for rule in past["explanation"]["rules"]] == [("watch", True)]
    write(tmp_path, {"low.cedar": forbid(HIGH, SAVE, "low")})
    text = broker("policy", "explain", host.saved.operation_id, "--policies", tmp_path).stdout
    assert "call of experiments.save: deny" in text
    assert re.search(r'context\.input\.goal\.z +decimal\("0\.1500"\)', text)
    assert (
        "release of experiments.list: allow" in broker("policy", "explain", host.listed.operation_id).stdout
    )


def test_a_live_grant_is_explained(host):
    outlooks = json.loads(broker("policy", "explain", "--grant", host.client.grant_id, "--json").stdout)
    found = {each["tool"]: each["outlook"] for each in outlooks}
    assert (found["simulation.start"], found["grants.delegate"]) == ("allowed", "denied")
    call = ("--tool", "simulation.start", "--arguments", '{"runs": 10001}')
    assert (
        "and 0 of 10000 are used"
        in broker("policy", "explain", "--grant", host.client.grant_id, *call).stdout
    )


def test_explain_takes_what_the_owners_tables_show(host):
    grant = host.agent(["tasks.*"], name="explained").grant_id
    for whole, short in ((host.saved.operation_id, host.saved.operation_id[:8]), (grant, grant[:8])):
        flag = ["--grant"] * (whole == grant)
        expected = json.loads(broker("policy", "explain", *flag, whole, "--json").stdout)
        assert json.loads(broker("policy", "explain", *flag, short, "--json").stdout) == expected
    assert json.loads(broker("policy", "explain", "--grant", "explained", "--json").stdout) == expected
    assert "did you mean `explained`?" in broker("policy", "explain", "--grant", "explaned").stderr


def test_a_parquet_snapshot_is_explained_and_replayed(host):
    assert broker("audit", "export", "history", "--format", "parquet").exit_code == 0
    away = ("--root", "nowhere", "--file", "history")
    assert "recorded as allow" in broker("policy", "explain", host.saved.operation_id, *away).stdout
    assert "0 newly denied" in broker("policy", "replay", "--policies", ".", *away).stdout


def test_an_exported_record_is_replayed_far_from_the_workspace(host, tmp_path):
    assert broker("audit", "export", "history.duckdb").exit_code == 0
    write(tmp_path, {"rules/low.cedar": forbid(HIGH, SAVE, "low")})
    command = ("policy", "replay", "--root", "nowhere", "--policies", "rules", "--file", "history.duckdb")
    done = broker(*command, "--fail-on", "denied")
    assert done.exit_code == 1
    assert "newly denied, by low\n  experiments.save: " in done.stdout
    assert host.saved.operation_id in done.stdout
    assert "on its recorded facts" in done.stdout
    assert broker(*command, "--fail-on", "allowed,gated,unjudged").exit_code == 0


def test_reload_swaps_a_good_set_and_keeps_it_after_a_bad_one(host):
    file = host.root / "policies" / "named.cedar"
    rule = forbid('context.input.name == "no"', SAVE, "named")
    file.write_text(rule)
    result = json.loads(broker("policy", "reload", "--json").stdout)["result"]
    assert result["policy_digest"] == json.loads(broker("policy", "show", "--json").stdout)["digest"]
    file.write_text(rule.replace("input.name", "input.nme"))
    done = broker("policy", "reload")
    file.unlink()
    assert done.exit_code == 1
    assert "named.cedar:3" in done.stderr
    assert host.client.call("experiments.save", GOAL | {"name": "no"}).error.rules == ("named",)
    assert broker("policy", "reload").exit_code == 0
    assert result_of(host.client.call("experiments.save", GOAL | {"name": "no"}))


def test_the_guides_commands_work(host):
    """`broker` runs in this process, which is quicker; the rest runs in a shell."""
    script = "".join(re.findall(r"```sh\n(.*?)```", (DOCS / "reviewer.md").read_text(), re.DOTALL))
    script = script.replace("$OPERATION_ID", host.saved.operation_id).replace(
        "$GRANT_ID", host.client.grant_id
    )
    for step in re.split(r"^(broker .*)\n", script, flags=re.MULTILINE):
        if step.startswith("broker "):
            command, _, output = step.partition(" > ")
            done = broker(*shlex.split(command)[1:])
            assert done.exit_code == 0, (step, done.output)
            if " reload" in step or " diff" in step:
                assert "newly gated: " in done.output
            if output:
                Path(output).write_text(done.stdout)
        elif step:
            subprocess.run(["sh", "-ec", step], check=True)
    (host.root / "policies" / "batches.cedar").unlink()
    assert 'name="501 runs wait for the owner"' in Path("report.xml").read_text()
    assert 'action "simulation.start"' in Path("broker.cedarschema").read_text()


def test_the_reference_names_every_shipped_rule_and_its_sample_test_passes(run, tmp_path):
    reference, guide = ((DOCS / name).read_text() for name in ("reference-rules.md", "policies.md"))
    for rule in parse_files(read_files(None))[0]:
        assert re.search(f"`{rule.id}`.*`{Path(rule.file).name}`", reference), rule.id
    write(tmp_path, {"policies/tests/sample.toml": re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1]})
    assert "0 failed (1 your own" in run("test").stdout
