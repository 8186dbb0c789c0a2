from mcp.shared.exceptions import MCPError

from broker.tools.upstream.address import Scrubber
from broker.tools.upstream.session import explain


def test_a_key_in_a_secret_url_is_masked_on_its_own():
    scrubber = Scrubber(["https://mcp.example.com/servers/k3Jd9sLq0Zx8Vb2Nm4Tw/mcp?sig=a1b2c3d4e5"])
    said = "servers at mcp.example.com know no k3Jd9sLq0Zx8Vb2Nm4Tw or a1b2c3d4e5"
    assert scrubber.text(said) == "servers at mcp.example.com know no [secret] or [secret]"


def test_a_secret_with_quotes_is_masked_in_a_refusal_to_connect():
    secret = """it's-"mine"-4711"""
    reason = explain(MCPError(-32000, f"wrong password {secret}"))
    assert Scrubber([secret]).text(reason) == "it answered: wrong password [secret]"
