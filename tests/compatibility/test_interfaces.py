"""What was written against a release keeps working."""

import json

import click
import pytest

from tests.compatibility import interfaces
from tests.compatibility.promises import broken
from tests.compatibility.stored import STORY, WORKSPACE, releases

SNAPSHOTS = [path for r in releases() for path in sorted(r.iterdir()) if path.name not in (STORY, WORKSPACE)]


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return interfaces.snapshots(tmp_path_factory.mktemp("interfaces"))


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_nothing_was_removed_or_newly_required(current, snapshot):
    assert broken(snapshot.name, snapshot.read_text("utf-8"), current[snapshot.name]) == []


def test_each_release_has_every_snapshot(current):
    for release in releases():
        later = {"roles.cedarschema", "rule-tests.json"} if release.name == "0.1.0" else set()
        assert {path.name for path in release.iterdir()} == {*current, STORY, WORKSPACE} - later


def test_the_methods_that_only_the_host_calls_are_not_promised(current):
    names = json.loads(current["python.json"]).keys()
    assert {"Client.report", "Person.record", "Denied.rules", "Operation.finished", "Rule.quorum"} <= names
    assert not {"Refusal.detached", "Denied.detached", "Problem.of", "Item.decidable_by"} & names


GONE = object()
EXECUTE = "components/schemas/ExecuteRequest"
START = "simulation.start/input_schema"


def edited(text, place, value):
    document = holder = json.loads(text)
    *steps, last = [step.replace("~", "/") for step in place.split("/")]
    for step in steps:
        holder = holder[step]
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value(holder[last]) if callable(value) else value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("openapi.json", "paths/~v1~cancel"),
        ("openapi.json", "paths/~v1~execute/post/responses/403"),
        ("openapi.json", f"{EXECUTE}/properties/expected_revision"),
        ("openapi.json", "components/schemas/Operation/properties/receipt"),
        ("tools.json", "experiments.save"),
        ("tools.json", f"{START}/properties/sweep"),
        ("tools.json", "simulation.start/output_schema/properties/evidence"),
        ("actions.json", "renew"),
        ("actions.json", "delegate/input_schema/$defs/Terms/properties/transmission"),
        ("config.json", "$defs/TelemetrySettings/properties/endpoint"),
        ("cli.json", "broker audit verify"),
        ("cli.json", "broker serve/--http-mcp"),
        ("python.json", "Client.call/wait"),
        ("python.json", "Refusal.code"),
        ("python.json", "broker.plugin.tool/band"),
        ("python.json", "Problem.rules"),
        ("python.json", "broker.guard.guard/ignore"),
        ("openapi.json", "paths/~v1~report"),
        ("tools.json", "coding_agent.shell"),
        ("rule-tests.json", "a policy test/input_schema/properties/history"),
        ("rule-tests.json", "a file of roles' tests/input_schema/$defs/_Test/properties/groups"),
    ],
)
def test_a_removal_fails_and_the_same_addition_passes(current, name, place):
    without = edited(current[name], place, GONE)
    faults = broken(name, current[name], without)
    assert faults
    assert all(fault.endswith("was removed") for fault in faults)
    assert broken(name, without, current[name]) == []


@pytest.mark.parametrize(
    ("name", "place", "value", "words"),
    [
        ("openapi.json", f"{EXECUTE}/required", lambda names: [*names, "user_context"], "newly required"),
        ("openapi.json", "components/schemas/Operation/required", [], "may now be missing"),
        ("openapi.json", "components/schemas/Operation/properties/status/enum", ["denied"], "lost"),
        ("openapi.json", "components/schemas/ReceiptRef/properties/seq/type", "string", "may now be string"),
        ("tools.json", f"{START}/properties/runs/maximum", 10, "tighter maximum"),
        ("tools.json", f"{START}/properties/seed/minimum", 5, "tighter minimum"),
        ("tools.json", f"{START}/properties/runs/type", "string", "can no longer be integer"),
        ("tools.json", "simulation.start/mcp_name", "start", "changed its mcp_name"),
        ("actions.json", "enroll/input_schema/properties/read_only/default", True, "changed its default"),
        ("actions.json", "resolve/for_people", False, "changed its for_people"),
        ("cli.json", "broker serve/--port/required", True, "newly required"),
        ("cli.json", "broker audit sql/--format/choices", ["table"], "lost csv"),
        ("python.json", "Client.call/user", {"required": True}, "newly required"),
        ("python.json", "Client.call/arguments/position", GONE, "changed its position"),
        ("names.json", "rules", lambda rules: [rule for rule in rules if rule != "expired"], "lost expired"),
        ("names.json", "columns", lambda names: [n for n in names if n != "receipts.seq"], "receipts.seq"),
        ("names.json", "tally_keys", lambda names: [n for n in names if n != "per"], "lost per"),
    ],
)
def test_a_narrowing_fails(current, name, place, value, words):
    assert words in "\n".join(broken(name, current[name], edited(current[name], place, value)))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("  read_only: Bool\n", "", "entity Client > read_only was removed"),
        ("revoked: Bool", "revoked?: Bool", "context > grant > revoked may now be missing"),
        ('"runs": Long', '"runs": decimal', "input > runs changed its type"),
        ("tasks: Set<String>", "tasks: Set<Long>", "changed its type"),
        (', "writes"', "", "action experiments.save lost writes"),
        ("entity Workspace;", "", "entity Workspace was removed"),
    ],
)
def test_a_change_that_would_break_a_rule_fails(current, old, new, words):
    schema = current["schema.cedarschema"]
    assert words in "\n".join(broken("schema.cedarschema", schema, schema.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (', "operator"]', "]", "entity Role lost operator"),
        ('"renew", ', "", "action renew was removed"),
        ("  tool_calls: Long,\n", "", "entity Grant > tool_calls was removed"),
    ],
)
def test_a_change_that_would_break_a_roles_rule_fails(current, old, new, words):
    schema = current["roles.cedarschema"]
    assert broken("roles.cedarschema", schema, schema.replace(old, new)) == [words]


def test_what_rules_can_read_may_grow(current):
    schema = current["schema.cedarschema"]
    grown = schema.replace("revoked: Bool,", "revoked: Bool, depth: Long,") + "entity Team;"
    assert grown.count("depth: Long") == 1
    assert broken("schema.cedarschema", schema, grown) == []


def test_a_new_optional_object_may_have_required_members(current):
    added = {"type": "object", "properties": {"host": {"type": "string"}}, "required": ["host"]}
    grown = edited(current["tools.json"], f"{START}/properties/cluster", added)
    assert broken("tools.json", current["tools.json"], grown) == []


def test_the_snapshots_follow_the_code():
    def snapshots(required):
        command = click.Command("go", params=[click.Option(["--far"], required=required)])
        function = (lambda far: None) if required else (lambda far=None: None)
        return {
            "cli.json": json.dumps(dict(interfaces.commands(command, "go"))),
            "python.json": json.dumps(interfaces.signatures({"go": function})),
        }

    then, now = snapshots(False), snapshots(True)
    assert broken("cli.json", then["cli.json"], now["cli.json"]) == ["go > --far is newly required"]
    assert broken("python.json", then["python.json"], now["python.json"]) == ["go > far is newly required"]
