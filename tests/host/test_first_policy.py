import pytest

from broker.domain.errors import SetupError
from tests.harness import local_host


@pytest.mark.anyio
async def test_a_rule_on_an_upstream_that_is_not_accepted_names_the_command_to_run(tmp_path):
    rule = '@id("no-writes") forbid (principal, action == Action::"files.write_file", resource);'
    with pytest.raises(SetupError) as raised:
        async with local_host(tmp_path, config='[upstreams.files]\ncommand = ["true"]', rules=rule):
            pass
    assert "broker upstream accept files" in raised.value.hint
