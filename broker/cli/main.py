"""The `broker` command. Each subcommand's module loads only when it is used, so clients start quickly."""

import io
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from broker.cli.common import ROOT_KEY, note
from broker.domain.errors import BrokerError, Forbidden, OutcomeUnknown, nearest, quoted

SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Run the host": {
        "serve": ("host:serve", "Run the host, making the workspace on first use."),
        "demo": ("demo:demo", "Show a governed simulation from grant to audit, in a scratch workspace."),
        "open": ("workbench:open_workbench", "Open the Workbench in the browser."),
        "doctor": ("doctor:doctor", "Check the workspace, and name each fix."),
        "certificate": ("host:certificate", "Show or renew the host's TLS certificate."),
        "clock": ("clock:clock", "Return the host to true time."),
        "backup": ("host:backup", "Copy the workspace, also while the host runs."),
        "restore": ("host:restore", "Make a workspace from a backup, with every grant revoked."),
        "standby": ("state:standby", "Write the workspace of a further host."),
        "state": ("state:state", "Move the state to PostgreSQL or back, and list or drop hosts."),
    },
    "Own it": {
        "connect": ("connect:connect", "Give an MCP client a grant, and print its configuration."),
        "upstream": ("upstream:upstream", "Put MCP servers behind the gate."),
        "tools": ("tools:tools", "Manage the tools that run in the agent."),
        "status": ("owner:status", "Show the host's health and what is under way."),
        "clients": ("owner:clients", "List the clients."),
        "grants": ("owner:grants", "List the grants, and what is left of them."),
        "renew": ("owner:renew", "Replace a grant with a fresh one."),
        "revoke": ("owner:revoke", "End a grant, or a client."),
        "stop": ("owner:stop", "Stop an operation."),
        "tail": ("owner:tail", "Follow decisions as they are made."),
        "people": ("people:people", "Manage the people who approve and answer."),
        "roles": ("roles:roles", "Check and reload the rules for administration."),
        "owner": ("requests:owner", "Send any owner's request from a JSON file."),
    },
    "Decide as a person": {
        "login": (
            "login:login",
            "Sign in to a team's host, and write a credential for your agent or yourself.",
        ),
        "logout": ("login:logout", "Revoke a credential from `broker login`, and remove its file."),
        "inbox": ("inbox:inbox", "List or watch what waits for you."),
        "approve": ("inbox:approve", "Approve a waiting call."),
        "deny": ("inbox:deny", "Deny a waiting call."),
        "answer": ("inbox:answer", "Answer a question, or handle a task."),
        "conversation": ("conversation:conversation", "Read and write in an agent's conversation."),
    },
    "Act as an agent": {
        "mcp": ("mcp:mcp", "Serve a grant's tools to an MCP client over stdio."),
        "hook": ("hook:hook", "Decide and record a coding agent's built-in tools."),
        "docs-mcp": ("workbench:docs_mcp", "Serve the manual to an MCP client. Needs no credential."),
        "discover": ("requests:discover", "List the tools that a grant permits."),
        "call": ("requests:call", "Call a tool, keeping presence."),
        "execute": ("requests:execute", "Send a tool call from a JSON file."),
        "inspect": ("requests:inspect", "Read an operation, or wait for it."),
        "cancel": ("requests:cancel", "Stop an operation."),
        "presence": ("requests:presence", "Send a heartbeat, or end presence."),
        "fetch": ("requests:fetch", "Fetch, verify and save a whole artifact."),
    },
    "Review and audit": {
        "policy": ("policy:policy", "Check, test, explain, replay and reload the rules."),
        "audit": ("audit:audit", "Query, export and verify the record."),
        "simulation": ("simulation:simulation", "Replay, plot and export simulations."),
    },
}
COMMANDS = {name: target for section in SECTIONS.values() for name, (target, _) in section.items()}
_FIRST = ("demo", "serve", "upstream", "connect", "open")


class Broker(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"broker.cli.{module}"), attribute)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {quoted(args[0])}; {nearest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {name: text for section in SECTIONS.values() for name, (_, text) in section.items()}
        later = {
            title: [name for name in section if name not in _FIRST] for title, section in SECTIONS.items()
        }
        for title, names in {"Start here": _FIRST, **later}.items():
            with formatter.section(title):
                formatter.write_dl([(name, summaries[name]) for name in names])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """From the table, since a group would load every command to ask for its summary."""
        commands = [
            CompletionItem(name, help=summary)
            for section in SECTIONS.values()
            for name, (_, summary) in section.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokerError as error:
            note(f"error: {error.message}" + (f"\nhint: {error.hint}" if error.hint else ""))
            ctx.exit(4 if isinstance(error, OutcomeUnknown) else 3 if isinstance(error, Forbidden) else 1)
        except BrokenPipeError:
            raise
        except OSError as error:
            note(f"error: {error}")
            ctx.exit(1)


@click.group(cls=Broker, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="broker")
@click.option("--root", type=click.Path(file_okay=False, path_type=Path), help="The workspace.")
@click.pass_context
def main(context: click.Context, root: Path | None) -> None:
    """A capability broker for AI agents: finite grants, Cedar decisions, a verifiable record."""
    context.meta[ROOT_KEY] = root
    # Any other encoding may lack a character of someone's text.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
