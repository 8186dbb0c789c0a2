"""The record as it is sent to a follower or a mirror."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from broker.domain.requests import Request, Short, WaitSeconds

Seq = Annotated[int, Meta(ge=0, le=2**62)]


class RecordRequest(Request, kw_only=True):
    after: Annotated[int, Meta(ge=-1, le=2**62, description="A receipt's `seq`; -1 is the start")] = -1
    signed: Annotated[bool, Meta(description="Only receipts under a checkpoint, and that checkpoint")] = False
    wait_seconds: WaitSeconds = 0


class RecordPage(Struct, frozen=True, kw_only=True):
    receipts: list[Raw]
    """Those that follow `after`, with no gap: each one's body, byte for byte, or its remnant."""
    size: int
    """How many receipts the host has."""
    key: str
    format_version: int
    checkpoint: str | None = None
    """With `signed`, on the last page: the host's latest."""


class AttachmentsRequest(Request, kw_only=True):
    """For the archived attachments of one kind, from piece `piece` of receipt `seq` on."""

    kind: Short
    seq: Seq
    piece: Seq = 0
    before: Seq


class Part(Struct, frozen=True):
    """Some of the text that is attached to receipt `seq`. A long one comes in several parts."""

    seq: int
    text: str
    next_piece: int


class AttachmentsPage(Struct, frozen=True):
    parts: list[Part]
    """None are left once this is empty."""
