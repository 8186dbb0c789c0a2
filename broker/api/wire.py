"""Reads requests and writes replies at the ASGI level, where the governed call's time is saved."""

from typing import Any

from msgspec import json

from broker.domain.errors import Refusal, invalid
from broker.domain.operations import ErrorReply, Problem

_JSON = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
_EXTRA_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


def bearer_token(scope: Any) -> str:
    for name, value in scope["headers"]:
        if name == b"authorization":
            scheme, _, token = value.decode("latin-1").partition(" ")
            return str(token.strip()) if scheme.lower() == "bearer" else ""
    return ""


async def read_body(receive: Any, limit_bytes: int) -> bytes:
    """Stops reading as soon as the limit is passed."""
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise invalid("the connection closed before the request was whole")
        body += message.get("body", b"")
        if len(body) > limit_bytes:
            raise Refusal("too_large", f"the request is larger than {limit_bytes} bytes", "send less")
        if not message.get("more_body"):
            return bytes(body)


async def send_json(send: Any, status: int, value: object, *headers: tuple[bytes, bytes]) -> None:
    body = json.encode(value)
    all_headers = [*_JSON, (b"content-length", b"%d" % len(body)), *_EXTRA_HEADERS.get(status, ()), *headers]
    await send({"type": "http.response.start", "status": status, "headers": all_headers})
    await send({"type": "http.response.body", "body": body})


def error_reply(refusal: Refusal) -> ErrorReply:
    return ErrorReply(Problem(code=refusal.code, message=refusal.message, hint=refusal.hint))
