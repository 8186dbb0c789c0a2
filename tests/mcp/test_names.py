import re
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.mcp.names import mcp_name, names_of, plain_id, request_uuid

domains = st.sampled_from(["a", "a-b", "a_b", "agent", "agent_conversation"])
tools = st.text("ab._-é/ \n", min_size=1, max_size=4) | st.sampled_from(
    ["conversation_a", "a" * 70, "a" * 71]
)


@pytest.mark.parametrize(
    ("tool_id", "name"),
    [
        ("experiments.save", "experiments_save"),
        ("files.write_file", "files_write_file"),
        ("my-git.getLog", "my-git_getLog"),
        ("agent_conversation.session_get", "agent_conversation_session_get"),
        ("x.a_b", "x_a_b"),
        ("x.a.b", "x_a_b-288d2744a9"),
        ("agent.conversation_claim", "agent_conversation_claim-893b9dd3a2"),
    ],
)
def test_names_stay_as_allowlists_have_them(tool_id, name):
    assert mcp_name(tool_id) == name


@given(st.sets(st.builds("{}.{}".format, domains, tools), max_size=30))
def test_names_are_valid_and_distinct_even_beside_an_imitation(ids):
    ids |= {mcp_name(tool_id).replace("_", ".", 1) for tool_id in ids}
    assert len({mcp_name(tool_id) for tool_id in ids}) == len(ids)
    for tool_id in ids:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", f"mcp__broker__{mcp_name(tool_id)}")
        assert plain_id(mcp_name(tool_id)) in (tool_id, None)


def test_a_name_that_had_to_be_shortened_is_still_taken_as_it_was():
    assert mcp_name(f"x.{'a' * 49}") == f"x_{'a' * 49}"
    assert names_of(f"x.{'a' * 50}") - {mcp_name(f"x.{'a' * 50}")} == {f"x_{'a' * 50}"}


def test_a_request_id_means_the_same_in_every_release():
    given_id = uuid4()
    assert request_uuid(str(given_id).upper()) == given_id
    assert str(request_uuid("refund 7")) == "cf3cd4ff-b698-5610-ac0c-6f70901f1eb0"
