"""Schemas and results that would trip a client, were they passed on as they came."""

import json

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from mcp_types import SERVER_INFO_META_KEY, methods

from broker.domain.operations import Operation, Problem, ReceiptRef
from broker.domain.requests import ToolDescription
from broker.mcp.listing import listed
from broker.mcp.results import OPERATION_KEY, outcome

OLD, NEW = "2025-11-25", "2026-07-28"
TREE = {
    "type": "object",
    "properties": {
        "size": {"$ref": "#/definitions/size"},
        "spare": {"$ref": "#/properties/size"},
        "child": {"$ref": "#"},
    },
    "required": ["size"],
    "definitions": {"size": {"type": "integer"}},
}


def upstream_tool(input_schema, own_output):
    output = {"type": "object", "properties": {"content": {"type": "array"}, "structuredContent": own_output}}
    traits = {"band": "standard", "domain": "up", "writes": True, "discloses": True}
    return ToolDescription(
        id="up.t", description="", input_schema=input_schema, output_schema=output, **traits
    )


def ended(result, error=None):
    fields = {"operation_id": "id", "tool": "up.t", "remaining": None, "receipt": ReceiptRef(1, "00")}
    return Operation(status="succeeded", result=result, error=error, **fields)


@pytest.mark.parametrize("validator", [Draft7Validator, Draft202012Validator])
@pytest.mark.parametrize("own", [TREE, {"$id": "https://up.example/tree", **TREE}])
def test_an_output_schema_admits_its_own_results_and_an_unfinished_operation_only(validator, own):
    admits = validator(listed(upstream_tool({}, own))["outputSchema"]).is_valid
    pending = {"operation_id": "id", "status": "pending_approval"}
    assert admits({"size": 1, "spare": 2, "child": {"size": 3}})
    assert admits(pending)
    for wrong in [{}, {"size": 1, "spare": "2"}, {"size": 1, "child": pending}, pending | {"status": "done"}]:
        assert not admits(wrong)


@pytest.mark.parametrize("version", [OLD, NEW])
def test_an_unusual_schema_does_not_spoil_the_list(version):
    entry = listed(upstream_tool({"properties": {"any": True, "never": False}}, {"type": "array"}))
    page = {"tools": [entry], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    methods.validate_server_result("tools/list", version, page)
    admits = Draft202012Validator(entry["inputSchema"]).is_valid
    assert admits({"any": 1})
    assert not admits({"never": 1})


def test_a_result_that_an_older_revision_cannot_carry_arrives_as_text():
    sent = {"content": [], "structuredContent": [1, 2]}
    assert outcome(ended(sent), NEW)["structuredContent"] == [1, 2]
    older = outcome(ended(sent), OLD)
    methods.validate_server_result("tools/call", OLD, older)
    assert json.loads(older["content"][0]["text"]) == sent


def test_an_upstream_cannot_speak_for_the_broker():
    meta = {OPERATION_KEY: "forged", SERVER_INFO_META_KEY: {"name": "up", "version": "1"}, "up/own": 1}
    passed = outcome(ended({"content": [], "_meta": meta}), NEW)["_meta"]
    assert (set(passed), passed[OPERATION_KEY]["operation_id"]) == ({OPERATION_KEY, "up/own"}, "id")


def test_a_withheld_result_is_an_error_that_says_the_call_was_carried_out():
    result = outcome(ended(None, Problem(code="withheld", message="no bytes are left")), NEW)
    told = json.loads(result["content"][0]["text"])
    assert (result["isError"], told["status"]) == (True, "succeeded")
    assert "do not send it again" in told["error"]["hint"]
