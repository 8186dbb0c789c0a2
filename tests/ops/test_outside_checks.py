import pytest

from broker.config.upstreams import Upstream
from broker.ops.outside_checks import check_upstream
from broker.upstream.pins import Pins, pins_file
from broker.workspace import Workspace


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"url": "https://127.0.0.1/mcp", "ca": "upstreams/s.json"}, "no PEM certificate"),
        ({"url": "https://127.0.0.1/mcp", "ca": "~no-such-user/ca.pem"}, "does not exist"),
        ({"url": {"file": "~no-such-user/url"}}, "No such file"),
        ({"url": {"file": "upstreams/s.json"}}, "http:// or https://"),
    ],
)
def test_the_doctor_names_what_would_keep_a_host_from_connecting(tmp_path, table, said):
    workspace = Workspace(tmp_path)
    workspace.upstreams.mkdir()
    pins_file(workspace, "s").write_bytes(Pins().encode())
    found = check_upstream(workspace, "s", Upstream.model_validate(table), None)
    assert (found.status, said in found.message, bool(found.fix)) == ("failed", True, True), found
