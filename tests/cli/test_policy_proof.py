import json

import pytest
from markdown_it import MarkdownIt

from tests.cli.test_policy import broker
from tests.policy.helpers import forbid, write

START = '== Action::"simulation.start"'


def over(runs, **more):
    return forbid(f"context.input.runs > {runs}", START, **more)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKER_ROOT", str(write(tmp_path / "root", {"policies/a.cedar": over(5)})))
    monkeypatch.chdir(write(tmp_path, {"new/a.cedar": over(9)}))
    return lambda *arguments: broker("policy", *arguments)


def test_a_diff_fails_on_the_kinds_named_and_saves_its_examples_as_tests(run):
    done = run("diff", "--policies", "new", "--fail-on", "denied,gated", "--save", "new/tests/diff.toml")
    assert done.exit_code == 0
    assert "calls newly allowed: simulation.start" in done.stdout
    assert "before   deny by mine" in done.stdout
    assert "(1 your own" in run("test", "--policies", "new").stdout
    done = run("diff", "--against", "new", "--fail-on", "denied", "--json")
    (change,) = json.loads(done.stdout)["changes"]
    assert (done.exit_code, change["after"], change["example"]["arguments"]["runs"]) == (1, "deny", 6)


def test_what_is_unproved_fails_any_kind(run):
    assert run("diff", "--policies", "new", "--timeout", 0).exit_code == 0
    done = run("diff", "--policies", "new", "--timeout", 0, "--fail-on", "gated")
    assert (done.exit_code, "unproved: simulation.start" in done.stdout) == (1, True)


def test_markdown_keeps_a_rules_text_as_text(run, tmp_path):
    rule = forbid(r'principal.name == "\n```\n<img> \u{1b}"', START, "`<b>[x](y)")
    write(tmp_path, {"new/a.cedar": over(5) + rule})
    text = run("diff", "--policies", "new", "--markdown").stdout
    page = MarkdownIt().render(text)
    assert "<code>deny by `&lt;b&gt;[x](y)</code>" in page
    assert (page.count("<pre>"), "<img" in page, "\x1b" in text) == (1, False, False)


def test_prove_shows_what_breaks_a_guarantee_and_adopts_the_shipped_ones_only_with_the_rest(run, tmp_path):
    write(tmp_path, {"new/guarantees/a.cedar": over(8)})
    done = run("prove", "--policies", "new", "--adopt")
    assert (done.exit_code, "broken: mine" in done.stdout, '"runs": 9' in done.stdout) == (1, True, True)
    assert len(list(tmp_path.glob("new/guarantees/*"))) == 1
    assert run("prove", "--adopt").stdout.endswith("3 of 3 guarantees proved\n")
    assert len(list(tmp_path.glob("root/policies/guarantees/*"))) == 3
    assert run("fmt", "--check").stdout.count("would format") == 1
