"""`broker conversation`: a person's side of an agent's sessions."""

import sys

import click
import msgspec

from broker.cli.as_person import as_person, typed
from broker.cli.common import json_option, note, print_json, print_table, printable
from broker.client import Person, result_of
from broker.domain.conversation import Event, Holder, Report, Summary, Transcript


@click.group()
def conversation() -> None:
    """Read and write in an agent's conversation."""


def _holder(holder: Holder | None) -> str:
    if holder is None:
        return "nobody"
    return f"{holder.client_name}, as {holder.actor_id} ({holder.provider_display_name}, {holder.model_id})"


def _line(event: Event) -> str:
    data = f" {msgspec.json.encode(event.data).decode()}" if event.data else ""
    match event.kind:
        case "message" if event.role == "user":
            return f"{event.by}: {event.text}"
        case "message":
            return f"agent {event.actor_id} ({event.role}): {event.text}{data}"
        case "claimed":
            return f"claimed by {_holder(event.holder)}"
        case "task_created":
            return f"task {event.operation_id} created: {event.text}"
        case "task_ended":
            how = "".join(
                [f" by {event.by}" if event.by else "", f": {event.action}" if event.action else ""]
            )
            return f"task {event.operation_id} {event.ending}{how}{data}"
        case "delivery":
            return f"message {event.message_seq}: {event.state}"
        case _:
            return f"the claim of {event.actor_id} {'was released' if event.kind == 'released' else 'lapsed'}"


@conversation.command("list")
@json_option
@as_person
def list_sessions(person: Person, as_json: bool) -> None:
    """List your sessions, the latest first. The owner sees everyone's."""
    found = result_of(person.act("list_sessions", {"limit": 10_000}))["sessions"]
    sessions = msgspec.convert(found, list[Summary])
    if as_json:
        print_json(sessions)
    elif sessions:
        print_table(
            ["session", "with", "held by", "events", "updated"],
            [
                (s.session_id, s.user.id if s.user else "owner", _holder(s.holder), s.position, s.updated_at)
                for s in sessions
            ],
        )
    else:
        click.echo("You have no conversations.")


def _read(person: Person, session_id: str, after: int) -> Transcript:
    pages: list[Transcript] = []
    while not pages or pages[-1].more:
        arguments = {"session_id": session_id, "after": pages[-1].events[-1].seq if pages else after}
        pages.append(
            msgspec.convert(result_of(person.act("read_session", arguments)), Transcript, str_keys=True)
        )
    return Transcript(
        session=pages[-1].session,
        events=[event for page in pages for event in page.events],
        deliveries={seq: known for page in pages for seq, known in page.deliveries.items()},
        more=False,
    )


@conversation.command()
@click.argument("session", type=typed)
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="SEQ", help="Only the events past this one."
)
@click.option("--acknowledge", is_flag=True, help="Tell the agent that you have read the messages shown.")
@json_option
@as_person
def show(person: Person, session: str, after: int, acknowledge: bool, as_json: bool) -> None:
    """Show a session. Messages that reach a terminal are reported to the agent as displayed."""
    transcript = _read(person, session, after)
    if as_json:
        print_json(transcript)
    else:
        click.echo(printable(f"Held by {_holder(transcript.session.holder)}"))
        for event in transcript.events:
            click.echo(f"{event.seq:>4}  {event.at}  {printable(_line(event))}")
    states: list[Report] = ["displayed"] if sys.stdout.isatty() and transcript.session.yours else []
    states += ["acknowledged"] if acknowledge else []
    for seq, known in transcript.deliveries.items():
        for state in states:
            if state not in known:
                result_of(person.act("report_delivery", {"session_id": session, "seq": seq, "state": state}))


@conversation.command()
@click.argument("session", type=typed)
@click.argument("text", type=typed)
@as_person
def say(person: Person, session: str, text: str) -> None:
    """Write into a session."""
    said = result_of(person.act("say", {"session_id": session, "text": text}))
    click.echo(f"Stored as event {said['seq']}.")
    if not said["held"]:
        note("note: no agent holds this session now")
