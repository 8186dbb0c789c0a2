import pytest
from mcp.shared.exceptions import MCPError

from broker.config.models import validate
from broker.config.upstreams import Upstream
from broker.domain.errors import BrokerError
from broker.upstream.address import Scrubber, read_address
from broker.upstream.transports import explain
from broker.workspace import Workspace
from tests.upstream.support import Scripted, governed


def test_a_key_in_a_secret_url_is_masked_on_its_own():
    scrubber = Scrubber(["https://mcp.example.com/servers/k3Jd9sLq0Zx8Vb2Nm4Tw/mcp?sig=a1b2c3d4e5"])
    said = "servers at mcp.example.com know no k3Jd9sLq0Zx8Vb2Nm4Tw or a1b2c3d4e5"
    assert scrubber.text(said) == "servers at mcp.example.com know no [secret] or [secret]"


def test_a_secret_with_quotes_is_masked_in_a_refusal_to_connect():
    secret = """it's-"mine"-4711"""
    reason = explain(MCPError(-32000, f"wrong password {secret}"))
    assert Scrubber([secret]).text(reason) == "it answered: wrong password [secret]"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"url": {"env": "SECRET"}}, "http:// or https://"),
        ({"url": "https://me:hunter2@127.0.0.1/mcp"}, "belongs in a secret"),
    ],
)
def test_a_url_that_cannot_be_used_is_named_and_not_shown(tmp_path, monkeypatch, table, message):
    monkeypatch.setenv("SECRET", "127.0.0.1/mcp?key=hunter2")
    with pytest.raises(BrokerError, match=message) as caught:
        read_address("s", validate(Upstream, table), Workspace(tmp_path))
    assert "hunter2" not in str(caught.value)


def test_a_setting_in_a_secret_url_is_not_masked():
    scrubber = Scrubber(["https://mcp.example.com/mcp?features=database&k=hunter2-a&limit=10000000"])
    assert scrubber.value(["database", "hunter2-a", 10000000]) == ["database", "[secret]", 10000000]


def test_a_missing_variable_is_said_to_be_the_hosts(tmp_path):
    with pytest.raises(BrokerError, match="not set in the host's environment"):
        read_address("s", validate(Upstream, {"url": {"env": "NO_SUCH_VARIABLE"}}), Workspace(tmp_path))


@pytest.mark.anyio
async def test_a_program_gets_the_hosts_proxy_and_authority_but_no_other_variable(tmp_path, monkeypatch):
    passed = {"https_proxy": "http://me:hunter2@proxy.example", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    for name, value in (passed | {"NO_PROXY": "host", "PROXY_TOKEN": "hunter3"}).items():
        monkeypatch.setenv(name, value)
    server = Scripted(tmp_path / "s")
    server.command = [
        "sh",
        "-c",
        'env > "$0"; TOKEN=$https_proxy exec "$@"',
        str(tmp_path / "env"),
        *server.command,
    ]
    async with governed(tmp_path, server.table(more='band = "standard"\nenv.NO_PROXY = "own"')) as (_, agent):
        told = await agent.result("s.act", {"do": "rows", "rows": 0})
    assert told["structuredContent"]["rows"] == ["http://me:[secret]@proxy.example"]
    seen = dict(line.split("=", 1) for line in (tmp_path / "env").read_text().splitlines())
    assert (passed | {"NO_PROXY": "own"}).items() <= seen.items()
    assert "PROXY_TOKEN" not in seen
