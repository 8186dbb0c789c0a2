import json
import sys

import pytest

from tests.harness import HostProcess
from tests.mcp import upstream
from tests.mcp.support import FRONT_END_SECRET

CONFIG = """
[external.shop.deploy]

[front_ends.portal]
algorithm = "HS256"
key = { env = "PORTAL_SECRET" }
""" + "".join(
    f"""
[upstreams.{name}]
command = {json.dumps([sys.executable, upstream.__file__, name])}
band = "standard"
resources = {str(name != "odd").lower()}
prompts = {str(name == "test").lower()}
"""
    for name in upstream.TOOLS
)
RULES = """
@id("ask-first") @approval("owner") @message("this key needs approval")
forbid (principal, action == Action::"test.count", resource)
when { context.input has key && context.input.key like "ask*" }
unless { context.approvals.contains("ask-first") };

@id("no-secrets") @message("that path is secret") @hint("use another path")
forbid (principal, action == Action::"test.echo", resource)
when { context.input has path && context.input.path == "/secret" };

@id("no-env") @message("that file holds secrets")
forbid (principal, action == Action::"test.resources.read", resource)
when { context has path && context.path like "*.env" };

@id("ask-to-read") @approval("owner") @message("this resource needs approval")
forbid (principal, action == Action::"test.resources.read", resource)
when { context.input.uri like "*/ask*" }
unless { context.approvals.contains("ask-to-read") };
"""


@pytest.fixture(scope="package")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("mcp"), {"PORTAL_SECRET": FRONT_END_SECRET}
    with HostProcess(folder, "--http-mcp", config=CONFIG, env=env) as host:
        for name in upstream.TOOLS:
            host.act("accept_upstream", name=name, digest=host.act("review_upstream", name=name)["digest"])
        (host.workspace.policies / "local.cedar").write_text(RULES)
        host.act("reload_policy")
        yield host
    assert "Traceback" not in host.log.read_text()
