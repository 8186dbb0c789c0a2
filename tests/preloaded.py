"""What the parent of every `Forked` process has imported. It must leave no other state behind."""

import gc
from importlib import import_module

from broker.cli.main import COMMANDS

for name in (
    *(f"broker.cli.{target.partition(':')[0]}" for target in COMMANDS.values()),
    "broker.cli.server",
    "broker.mcp.http",
    "broker.mcp.stdio",
    # Litestar would import these at each start of a host.
    "litestar.plugins.attrs",
    "litestar.plugins.pydantic",
    "tests.forking",
    "pytest",  # The module of a test's `prepare` imports it.
):
    import_module(name)

# Or each child's first collection would walk, and so copy, all of it.
gc.freeze()
