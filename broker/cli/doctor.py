"""`broker doctor`."""

import sys

import click

from broker.cli.common import json_option, print_json, printable, root_option
from broker.workspace import Workspace

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
@root_option
def doctor(workspace: Workspace, strict: bool, as_json: bool) -> None:
    """Check the workspace, with the host running or stopped, and name each fix.

    It mends nothing itself. Exits with 1 if a check fails.
    """
    from broker.ops.doctor import examine

    checks = []
    for name, diagnosis in examine(workspace):
        checks.append({"check": name, **diagnosis._asdict()})
        if not as_json:
            status = click.style(f"{diagnosis.status:<9}", fg=_COLOURS[diagnosis.status])
            click.echo(f"{status}{name:<15}{printable(diagnosis.message)}")
            if diagnosis.fix:
                click.echo(f"{'':<9}{'fix:':<15}{printable(diagnosis.fix)}")
    failures, warnings = (sum(c["status"] == status for c in checks) for status in ("failed", "warning"))
    healthy = not (failures or (strict and warnings))
    if as_json:
        print_json({"workspace": str(workspace.root), "healthy": healthy, "checks": checks})
    else:
        click.echo(f"\n{printable(workspace.root)}: failures: {failures}, warnings: {warnings}")
    sys.exit(0 if healthy else 1)
