"""What passes between agents and people: how large it may be, and the results of questions and tasks."""

from typing import Annotated, Any

from msgspec import Meta, Struct, json

TEXT_CHARACTERS = 16_000
DATA_BYTES = 32 * 1024


def require_small(name: str, value: object, limit: int = DATA_BYTES) -> None:
    if (size := len(json.encode(value))) > limit:
        raise ValueError(f"`{name}` is {size} bytes of JSON, and may be {limit} at most")


class Answered(Struct, omit_defaults=True):
    option_id: str | None = None
    text: str | None = None
    answered_by: Annotated[str | None, Meta(description="`owner`, if not your own user")] = None


class Handled(Struct):
    action: str
    data: dict[str, Any]
    handled_by: str
