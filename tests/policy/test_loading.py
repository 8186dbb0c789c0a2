"""Mistakes in tallies.toml, patterns.toml and the rules that use them: each with its file, line and fix."""

import pytest

from broker.policy.engine import load_policy
from broker.policy.rules import InvalidPolicy
from tests.policy.helpers import CATALOG, forbid, write

REFUNDS = '# Ours.\n[t]\ntools = ["shop.refund"]\n'
RELEASE = '== Action::"release"'
LABEL = '@id("l") @adds_label("big") permit (principal, action in Action::"call", resource)'


def error(folder, files):
    with pytest.raises(InvalidPolicy) as caught:
        load_policy(write(folder, files), CATALOG)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('windows = "1h"', "did you mean `window`"),
        ('window = "1 hour"', '"24h"'),
        ("window = 60", '"30s"'),
        ('window = "0s"', "cannot be `0s`"),
        ('window = ["day"]', "`window` cannot be"),
        ('timezone = "UTC"', "has no effect"),
        ('timezone = "Europe/Berln"\nwindow = "day"', "did you mean `Europe/Berlin`"),
        ('counts = "success"', "did you mean `succeeded`"),
        ('sum = "amount"', '"input.NAME"'),
        ('sum = "cost.bytes"', "did you mean `cost."),
        ('sum = "input.amont"', "did you mean `input.amount`"),
        ('sum = "input.note"', "no such number"),
        ('per = "user"', 'per = ["user"]'),
        ('per = ["person"]', "client, grant, user, tenant"),
        ('per = ["input.tags"]', "no such string, number or boolean"),
        ('per = [{ shop.refund = "input.note" }]', "with its quotes"),
        ('per = [{ "files.read" = "input.path" }]', "leaves out `shop.refund`"),
        ('reset_by = "files.write"', "not a list"),
        ('reset_by = ["file.*"]', "did you mean `files.*`"),
        ('reset_by = ["label:privat"]', "did you mean `label:private`"),
        ("window = 24h", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_tally(tmp_path, line, words):
    message = error(tmp_path, {"tallies.toml": REFUNDS + line})
    assert words in message
    assert message.startswith("tallies.toml:4: ")


@pytest.mark.parametrize(
    ("text", "words"),
    [("[t]\n", "names no `tools`"), ('tools = ["shop.refund"]', "not a table"), ("[__entity]", "its name")],
)
def test_a_tally_of_the_wrong_shape(tmp_path, text, words):
    assert words in error(tmp_path, {"tallies.toml": text})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("b = '('", "is not valid"),
        ("b = 'x*'", "empty text"),
        ("secret = 'x'", "built-in"),
        ('b = "\\d"', "single"),
    ],
)
def test_a_mistake_in_a_pattern(tmp_path, line, words):
    message = error(tmp_path, {"patterns.toml": "a = 'x'\n" + line})
    assert (message.startswith("patterns.toml:2: "), words in message) == (True, True)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (forbid("context.tally.tt > 1"), "did you mean `t`"),
        (forbid("context.tally has u"), "there is no tally `u`"),
        (forbid("context.tally == {t: 1}"), "as a whole"),
        (forbid('context.tally.t.lessThan(decimal("1.0"))'), "compare an integer"),
        (forbid("context.tally.t > 1", RELEASE), "a release has no `input`"),
        (forbid("true", notes='@message("{tally.t}")'), "does not read the tally"),
        (forbid("true", notes='@quorum("2")'), "members of a group"),
        (forbid("true", notes='@quorum("two")'), "whole number"),
        (forbid("true", notes='@adds_label("a")'), "only for `permit`"),
        (LABEL + " when { context.tally.t > 1 };", "cannot read `context.tally`"),
        (LABEL + ' when { context.labels.contains("a") };', "cannot read `context.labels`"),
        (LABEL.replace('"big"', '"a, b"') + ";", "one label"),
        (
            forbid('context.found.contains("secret")', RELEASE, notes='@masks("secrets")'),
            "did you mean `secret`",
        ),
        (forbid('context.found.contains("secret")', notes='@masks("secret")'), "only a result"),
        (forbid("true", RELEASE, notes='@masks("secret")'), "masking cannot lift it"),
    ],
)
def test_a_mistake_in_a_rule(tmp_path, rule, words):
    assert words in error(tmp_path, {"tallies.toml": REFUNDS + 'per = ["input.note"]', "a.cedar": rule})


def test_a_file_as_windows_saves_it_defines_the_same_tally(tmp_path):
    clean = load_policy(write(tmp_path / "a", {"tallies.toml": REFUNDS}), CATALOG)
    saved = b"\xef\xbb\xbf" + REFUNDS.replace("\n", "\r\n").encode()
    assert load_policy(write(tmp_path / "b", {"Tallies.TOML": saved}), CATALOG).digest == clean.digest
    assert clean.digest != load_policy(None, CATALOG).digest


def test_the_rule_on_what_is_unreadable_is_no_part_of_a_set_that_cannot_need_it(tmp_path):
    own = load_policy(write(tmp_path, {"a.cedar": forbid("true", name="unreadable-argument")}), CATALOG)
    assert "shipped/unreadable.cedar" not in own.document
    scanning = load_policy(write(tmp_path, {"a.cedar": forbid("!context.found.isEmpty()")}), CATALOG)
    assert scanning.rule("unreadable-argument").shipped
