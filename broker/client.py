"""The Python client: `Client` for agents, `Owner` and `Person` for people.

A denial or a failure is an `Operation` like any other. A request that made no operation raises `Refusal`,
and a lost reply raises `OutcomeUnknown`: send it again with the same `request_id`.
Where `url` is a list, requests go to the active host, also across a takeover.
"""

import threading
import time
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self
from uuid import UUID, uuid4

from msgspec import to_builtins

from broker.connection import Connection, Endpoint
from broker.credential_files import HOLDERS, with_own_token
from broker.domain.bounds import HEARTBEAT_S
from broker.domain.decoding import check_finite
from broker.domain.errors import (
    BrokerError,
    Failure,
    Forbidden,
    OutcomeUnknown,
    Refusal,
    SetupError,
    invalid,
    quoted,
)
from broker.domain.operations import Operation, Problem
from broker.domain.requests import (
    InboxPage,
    Ledger,
    Presence,
    Readiness,
    ReceiptPage,
    ToolDescription,
    ToolPage,
)
from broker.feed import AttachmentsPage, RecordPage
from broker.workspace import Workspace, expand_home

__all__ = [
    "BrokerError",
    "Client",
    "Denied",
    "Forbidden",
    "Operation",
    "OperationError",
    "OutcomeUnknown",
    "Owner",
    "Person",
    "Refusal",
    "SetupError",
    "result_of",
]

_POLL_S = 30
_RESTART_PATIENCE_S = 15


class OperationError(BrokerError):
    """An operation has no result to give."""

    def __init__(self, operation: Operation) -> None:
        error = operation.error or Problem(code=operation.status, message=f"it is `{operation.status}`")
        super().__init__(error.code, error.message, error.hint)
        self.operation = operation

    def __reduce__(self) -> tuple[type[Self], tuple[Operation]]:
        """A process pool pickles what its workers raise, and breaks on what it cannot rebuild."""
        return type(self), (self.operation,)


class Denied(OperationError):
    """The call was not allowed, so nothing ran."""

    @property
    def rules(self) -> tuple[str, ...]:
        return self.operation.error.rules if self.operation.error else ()


def error_of(operation: Operation) -> OperationError:
    return (Denied if operation.status == "denied" else OperationError)(operation)


def result_of(operation: Operation) -> Any:
    """The result of an operation that succeeded. Raises `OperationError` for any other."""
    if operation.status != "succeeded" or operation.error:
        raise error_of(operation)
    return operation.result


def _plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    if hasattr(value, "model_dump"):  # pydantic's models.
        return value.model_dump(mode="json")
    raise TypeError(f"JSON has nothing for a `{type(value).__name__}`")


def _checked(arguments: Mapping[str, Any] | None) -> Any:
    if isinstance(arguments, str | bytes):
        raise invalid("the arguments are text, not a mapping", "decode them first, with `json.loads`")
    try:
        mapping = dict(arguments or {})
    except (TypeError, ValueError) as error:
        raise invalid(f"the arguments cannot be sent: {error}") from None
    return as_json(mapping, "the arguments")


def as_json(value: Any, name: str) -> Any:
    try:
        plain = to_builtins(value, str_keys=True, enc_hook=_plain)
        check_finite(plain, f"$.{name.split()[-1]}")
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"{name} cannot be sent: {error}") from None
    return plain


def patiently(operation_id: str, request: Callable[[], Operation]) -> Operation:
    """Sends a request that is safe to repeat, also across a short restart of the host."""
    lost_at = None
    while True:
        try:
            return request()
        except (Refusal, OutcomeUnknown) as error:
            if error.code not in ("unavailable", "lost_reply"):
                raise
            lost_at = lost_at or time.monotonic()
            if time.monotonic() - lost_at > _RESTART_PATIENCE_S:
                hint = f"inspect the operation {operation_id} when the host is back"
                raise OutcomeUnknown("lost_reply", error.message, hint) from None
            time.sleep(0.25)


class _Party:
    def __init__(
        self,
        credential: str | Path,
        *,
        root: str | Path | None = None,
        url: str | Sequence[str] | None = None,
        ca: str | Path | None = None,
        port: int | None = None,
    ) -> None:
        urls = url if url is None or isinstance(url, str) else ",".join(url)
        self.connection = Connection(Endpoint(Workspace.locate(root), urls, ca, port), credential)

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(_Party):
    """An agent's client. It keeps presence from its first call until it is closed.

    Without `grant_id` it uses the client's one live grant, as found at first use.
    """

    def __init__(
        self,
        credential: str | Path,
        grant_id: str | UUID | None = None,
        *,
        root: str | Path | None = None,
        url: str | Sequence[str] | None = None,
        ca: str | Path | None = None,
        port: int | None = None,
        connection_name: str | None = None,
    ) -> None:
        """A named connection's presence is left to lapse on closing, since others may share the name."""
        super().__init__(credential, root=root, url=url, ca=ca, port=port)
        self._grant_id = None if grant_id is None else str(grant_id)
        self._named_grant = grant_id is not None
        self._name = connection_name or uuid4().hex
        self._ends_presence = connection_name is None
        self._closed = threading.Event()
        self._heart: threading.Thread | None = None
        self._lock = threading.Lock()
        self._beat_at = 0.0

    @property
    def grant_id(self) -> str:
        if self._grant_id is None:
            grants = self.connection.post("/v1/readiness", {}, Readiness).grants
            if len(grants) != 1:
                hint = "name the one to use" if grants else "ask the owner for one"
                raise Refusal("unknown_grant", f"this client has {len(grants) or 'no'} live grants", hint)
            self._grant_id = grants[0].grant_id
        return self._grant_id

    def discover(self, domain: str | None = None) -> list[ToolDescription]:
        """Every tool that the grant permits."""
        tools, body = [], {"grant_id": self.grant_id, "domain": domain}
        while True:
            page = self.connection.post("/v1/discover", body, ToolPage)
            tools += page.tools
            if page.next_cursor is None:
                return tools
            body["cursor"] = page.next_cursor

    def readiness(self, cursor: str | None = None) -> Readiness:
        return self.connection.post(
            "/v1/readiness", {"grant_id": self._grant_id, "cursor": cursor}, Readiness
        )

    def ledger(
        self,
        limit: int = 50,
        *,
        waiting: bool = False,
        operation_id: str | UUID | None = None,
        user_context: str | None = None,
    ) -> Ledger:
        """With `user_context`, this finds only that user's operations, as do `inspect` and `cancel`."""
        filters = {"waiting": waiting, "operation_id": operation_id, "user_context": user_context}
        return self.connection.post("/v1/ledger", {"limit": limit, **filters}, Ledger)

    def presence(self, active: bool = True) -> Presence:
        reply = self.connection.post("/v1/presence", {"active": active, "connection": self._name}, Presence)
        self._beat_at = time.time() if active else 0.0
        return reply

    def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        request_id: str | UUID | None = None,
        expected_revision: str | None = None,
        user_context: str | None = None,
        wait: bool = False,
    ) -> Operation:
        """Calls a tool. With `wait`, returns only when the operation has ended."""
        body = {
            "request_id": (asked_as := request_id or uuid4()),
            "tool": tool,
            "arguments": _checked(arguments),
            "expected_revision": expected_revision,
            "user_context": user_context,
        }
        try:
            operation = self._execute(self.grant_id, body)
        except Refusal as refusal:
            maybe_repeated = refusal.code in ("unknown_grant", "request_conflict")
            if not (request_id and maybe_repeated and (first := self._first_grant(request_id))):
                raise
            operation = self._execute(first, body)
        return self.wait(operation, request_id=asked_as) if wait else operation

    def inspect(
        self, operation_id: str | UUID, wait_seconds: float = 0, *, user_context: str | None = None
    ) -> Operation:
        body = {"grant_id": self._any_grant(), "operation_id": operation_id, "user_context": user_context}
        return self.connection.post("/v1/inspect", {**body, "wait_seconds": wait_seconds}, Operation)

    def cancel(self, operation_id: str | UUID, *, user_context: str | None = None) -> Operation:
        body = {"grant_id": self._any_grant(), "operation_id": operation_id, "user_context": user_context}
        return self.connection.post("/v1/cancel", body, Operation)

    def report(
        self, operation_id: str | UUID, outcome: Literal["succeeded", "failed", "unknown"], result: Any = None
    ) -> Operation:
        """Ends a call of an external tool. The reply has the result as it may be shown."""
        body = {"grant_id": self._any_grant(), "operation_id": operation_id, "outcome": outcome}
        return self.connection.post(
            "/v1/report", {**body, "result": as_json(result, "the result")}, Operation
        )

    def wait(
        self,
        operation: Operation,
        on_change: Callable[[Operation], None] | None = None,
        *,
        request_id: str | UUID | None = None,
    ) -> Operation:
        """Waits for the end, also across a short restart of the host. `on_change` hears of progress.

        For an external tool it waits for the go-ahead, which only one `request_id` is given.
        """
        asked_as = str(request_id or operation.operation_id)
        while not (operation.finished or operation.go_ahead):
            if on_change:
                on_change(operation)
            poll_s = 0.2 if on_change and not operation.waiting else _POLL_S
            operation = patiently(operation.operation_id, partial(self.inspect, asked_as, poll_s))
        return operation

    def pages(self, artifact: str) -> Iterator[bytes]:
        """An artifact's pages, each checked against its digest, and at the end the whole."""
        whole, number, count = sha256(), 0, 1
        while number < count:
            page = result_of(self.call("artifacts.read", {"artifact": artifact, "page": number}, wait=True))
            data, count = b64decode(page["data"]), page["pages"]
            whole.update(data)
            number += 1
            if sha256(data).hexdigest() != page["sha256"] or (
                number == count and whole.hexdigest() != page["artifact_sha256"]
            ):
                raise Failure("digest_mismatch", "the artifact does not match its digest", "tell the owner")
            yield data

    def fetch(self, artifact: str, target: str | Path) -> Path:
        """Saves a whole artifact. `target` appears only once every byte is verified."""
        target = expand_home(target)
        if target.is_dir() or not target.parent.is_dir():
            raise invalid(f"cannot save as {quoted(target, 400)}", "name a file in a folder that exists")
        with TemporaryDirectory(dir=target.parent, prefix=".fetching-") as scratch:
            draft = Path(scratch, "artifact")
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.writelines(self.pages(artifact))
            return draft.replace(target)

    def close(self) -> None:
        self._closed.set()
        if self._heart:
            self._heart.join()
            with suppress(BrokerError):
                if self._ends_presence:
                    self.presence(False)
        super().close()

    def _execute(self, grant_id: str, body: dict[str, Any]) -> Operation:
        self._keep_presence()
        return self.connection.post("/v1/execute", {**body, "grant_id": grant_id}, Operation)

    def _first_grant(self, request_id: str | UUID) -> str | None:
        """The grant is part of a request's identity, and may have ended since the request was first sent."""
        found = [] if self._named_grant else self.ledger(operation_id=request_id).operations
        return found[0].grant_id if found and found[0].grant_id != self._grant_id else None

    def _any_grant(self) -> str:
        """Any grant of the client, live or not, serves to name its operations."""
        latest = [] if self._grant_id else self.ledger(1).operations
        return (latest and latest[0].grant_id) or self.grant_id

    def _keep_presence(self) -> None:
        with self._lock:
            # By the wall clock, which also runs while a laptop sleeps and the heartbeat does not.
            if not 0 <= time.time() - self._beat_at < 2 * HEARTBEAT_S:
                try:
                    self.presence()
                except OutcomeUnknown as lost:
                    raise Refusal("unavailable", lost.message, "the call itself was not sent") from None
            if self._heart is None:
                self._heart = threading.Thread(target=self._beat, name="broker-presence", daemon=True)
                self._heart.start()

    def _beat(self) -> None:
        while not self._closed.wait(HEARTBEAT_S):
            with suppress(BrokerError):
                self.presence()


class Person(_Party):
    """Someone who approves, answers or has a role. What no role of theirs reaches raises `Forbidden`."""

    _route = "/v1/person"

    def act(
        self, action: str, arguments: Mapping[str, Any] | None = None, *, request_id: str | UUID | None = None
    ) -> Operation:
        """A `credential_file` is written on this machine. For the owner of one host, the host writes it."""
        request_id, plain = str(request_id or uuid4()), _checked(arguments)

        def send(arguments: dict[str, Any]) -> Operation:
            body = {"request_id": request_id, "action": action, "arguments": arguments}
            return self.connection.post(self._route, body, Operation)

        if (
            action in HOLDERS
            and isinstance(plain.get("credential_file"), str)
            and (not isinstance(self, Owner) or self.connection.endpoint.failover)
        ):
            return with_own_token(send, action, plain, request_id)
        return send(plain)

    def inbox(self, after: int | None = None, wait_seconds: float = 0) -> InboxPage:
        """What waits. Given an earlier page's `position`, first waits for a change."""
        body = {"after": after, "wait_seconds": wait_seconds}
        return self.connection.post(f"{self._route}/inbox", body, InboxPage)

    def receipts(self, after: int | None = None, wait_seconds: float = 0) -> ReceiptPage:
        body = {"after": after, "wait_seconds": wait_seconds}
        return self.connection.post(f"{self._route}/receipts", body, ReceiptPage)

    def record(self, after: int = -1, wait_seconds: float = 0, *, signed: bool = False) -> RecordPage:
        """The next page of whole receipts. With `signed`, the last page has a checkpoint of them all."""
        body = {"after": after, "wait_seconds": wait_seconds, "signed": signed}
        return self.connection.post(f"{self._route}/record", body, RecordPage)

    def attachments(self, kind: str, seq: int, piece: int = 0, *, before: int) -> AttachmentsPage:
        """The next page of what is archived beside the receipts from `seq` up to `before`."""
        body = {"kind": kind, "seq": seq, "piece": piece, "before": before}
        return self.connection.post(f"{self._route}/record/attachments", body, AttachmentsPage)


class Owner(Person):
    """The workspace's owner. The credential defaults to the workspace's own."""

    _route = "/v1/owner"

    def __init__(
        self,
        credential: str | Path | None = None,
        *,
        root: str | Path | None = None,
        url: str | Sequence[str] | None = None,
        ca: str | Path | None = None,
        port: int | None = None,
    ) -> None:
        credential = credential or Workspace.locate(root).owner_credential
        super().__init__(credential, root=root, url=url, ca=ca, port=port)
