"""Tells the owner's addresses when something waits for a person, and when it no longer does.

A message is queued in the transaction that makes it true, and leaves the queue only when a receiver has
taken it. It holds nothing that an agent or a person typed: that stays behind the inbox's sign-in.
"""

import asyncio
import logging
import random
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

import httpx2
import standardwebhooks
from msgspec import json
from pydantic import StrictBool

from broker.admin.actions import Act
from broker.config import Config, Webhook
from broker.config.models import StrictModel
from broker.config.secrets import read_secret
from broker.domain.actors import Actor
from broker.domain.errors import Refusal, SetupError
from broker.domain.inbox import Ending, Item
from broker.domain.times import from_text
from broker.gate.clock import Clock
from broker.state.database import StateError
from broker.state.store import Store
from broker.state.webhooks import Message, Queue, keep_only
from broker.workspace import Workspace

log = logging.getLogger(__name__)

QUEUED = "webhooks"
QUEUE_LIMIT = 10_000
RETRY_AFTER_S = (1, 5, 30, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 24 * 3600)
TIMEOUT_S = 15
_SHORTEST_SECRET_BYTES = 24
_LONGEST_SLEEP_S = 60
"""Timers stand still while a laptop sleeps, and due times do not."""
_UNTIL_WOKEN_S = 86400
_GONE = "HTTP 410"
"""While this is a receiver's last error, it is sent nothing."""


class RetryWebhooks(StrictModel):
    discard: StrictBool = False
    """Forget the messages that have failed, and send nothing."""


class _Failure(NamedTuple):
    error: str
    retry_after_s: float = 0


class _Receiver:
    def __init__(
        self, number: int, settings: Webhook, workspace: Workspace, store: Store, clock: Clock
    ) -> None:
        self._store = store
        self._clock = clock
        self._url = str(settings.url)
        # The rest of the URL is often a secret.
        self.name = f"webhook {number} ({settings.url.host}:{settings.url.port})"
        self._signers = [_signer(read_secret(s, workspace, self.name), self.name) for s in settings.secrets]
        self._quiet_until_ms = 0
        """From `Retry-After`, which speaks for the receiver and so holds back every message."""
        self.queue = Queue(store.database, store.keyed_digest(self._url))

    async def run(self) -> None:
        store = self._store
        # One transport alone: it follows no redirect, and takes no proxy or cookie.
        async with httpx2.AsyncHTTPTransport() as transport:
            while not store.signals.closed:
                pause_s = 1.0
                try:
                    with suppress(Refusal, StateError):
                        pause_s = await self._send_what_is_due(transport)
                except Exception:
                    log.exception("%s failed", self.name)
                await store.signals.wait(QUEUED, pause_s)

    async def _send_what_is_due(self, transport: httpx2.AsyncHTTPTransport) -> float:
        """Returns how long to sleep, with no await after the last look at the queue."""
        store = self._store
        while self.queue.last_error() != _GONE and (message := self.queue.first()):
            if (wait_ms := max(from_text(message.due_at), self._quiet_until_ms) - self._clock.now_ms()) > 0:
                return min(wait_ms / 1000, _LONGEST_SLEEP_S)
            await store.database.durable()
            failure = await self._post(transport, message)
            with store.database:
                if failure is None:
                    self.queue.delivered(message)
                else:
                    self._quiet_until_ms = self._clock.now_ms() + int(failure.retry_after_s * 1000)
                    self.queue.failed(message, failure.error, self._next_attempt(message, failure))
            await store.database.durable()
        return _UNTIL_WOKEN_S

    def start_over(self, due_at: str | None) -> int:
        self._quiet_until_ms = 0
        return self.queue.start_over(due_at)

    def _next_attempt(self, message: Message, failure: _Failure) -> str | None:
        if message.attempts >= len(RETRY_AFTER_S):
            log.warning("%s: gave up on %s: %s", self.name, message.message_id, failure.error)
            return None
        pause_s = RETRY_AFTER_S[message.attempts] * random.uniform(0.8, 1)
        return self._clock.after(max(pause_s, failure.retry_after_s))

    async def _post(self, transport: httpx2.AsyncHTTPTransport, message: Message) -> _Failure | None:
        """Why the message was not taken, if it was not. The reply's body is never read."""
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "user-agent": "broker",
            "webhook-id": message.message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(
                signer.sign(message.message_id, now, message.body.decode()) for signer in self._signers
            ),
        }
        try:
            async with asyncio.timeout(TIMEOUT_S):
                request = httpx2.Request("POST", self._url, headers=headers, content=message.body)
                response = await transport.handle_async_request(request)
                await response.aclose()
        except TimeoutError:
            return _Failure(f"no reply within {TIMEOUT_S} seconds")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            return _Failure(f"{type(error).__name__}: {error}"[:200])
        if response.is_success:
            return None
        return _Failure(
            f"HTTP {response.status_code}", _seconds(response.headers.get("retry-after", ""), now)
        )

    def health(self) -> dict[str, Any]:
        backlog = self.queue.backlog()
        counts = {
            "being retried": backlog.retrying,
            "given up on": backlog.given_up,
            "dropped from a full queue": backlog.dropped,
        }
        problem = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        if backlog.last_error == _GONE:
            problem = f"{self.name}: it answered {_GONE}, so it is sent nothing until `retry_webhooks`"
        elif problem:
            problem = f"{self.name}: {problem}; last error: {backlog.last_error or 'none'}"
        return {"name": self.name, **backlog._asdict(), "problem": problem or None}


def _seconds(retry_after: str, now: datetime) -> float:
    """`Retry-After` is a number of seconds or a date. It counts up to our own longest pause."""
    seconds = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - now.timestamp() if date else int(retry_after)
    return min(max(seconds, 0), RETRY_AFTER_S[-1])


def _signer(secret: str, name: str) -> standardwebhooks.Webhook:
    """The library would skip what is not base64, and sign with whatever is left."""
    encoded, key = secret.removeprefix("whsec_").rstrip("="), b""
    with suppress(ValueError):
        key = b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    if len(key) < _SHORTEST_SECRET_BYTES:
        message = (
            f"{name}: the secret is not `whsec_` and the base64 of {_SHORTEST_SECRET_BYTES} bytes or more"
        )
        raise SetupError("invalid_config", message, 'make one with: echo "whsec_$(openssl rand -base64 32)"')
    return standardwebhooks.Webhook(key)


class Webhooks:
    def __init__(self, workspace: Workspace, config: Config, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._public_url = config.workbench.public_url
        if len({hook.url for hook in config.webhooks}) < len(config.webhooks):
            raise SetupError("invalid_config", f"{workspace.config}: two `webhooks` have the same `url`")
        if any(hook.url.username or hook.url.password for hook in config.webhooks):
            message = f"{workspace.config}: the `url` of a webhook holds a user name or password"
            raise SetupError("invalid_config", message, "the receiver should check the signature instead")
        self.receivers = [
            _Receiver(n, hook, workspace, store, clock) for n, hook in enumerate(config.webhooks, 1)
        ]

    def listen(self) -> None:
        store = self._store
        with store.database:
            keep_only(store.database, [receiver.queue.endpoint for receiver in self.receivers])
        if self.receivers:
            store.inbox.on_opened.append(self._announce)
            store.inbox.on_closed.append(self._announce)

    def health(self) -> dict[str, Any]:
        endpoints = [receiver.health() for receiver in self.receivers]
        problems = [problem for endpoint in endpoints if (problem := endpoint.pop("problem"))]
        return {"endpoints": endpoints, "problem": "; ".join(problems) or None}

    def retry(self, act: Act, arguments: RetryWebhooks) -> object:
        """Send again now, or discard, the webhook messages that have failed."""
        due_at = None if arguments.discard else act.now
        self._wake()
        return {"messages": sum(receiver.start_over(due_at) for receiver in self.receivers)}

    def _announce(self, item: Item, ending: Ending | None = None, by: Actor | None = None) -> None:
        now = self._clock.now()
        data = {
            "kind": item.kind,
            "client_id": item.client_id,
            "client_name": item.client_name,
            "operation_id": item.operation_id,
            "tool": item.tool,
            "user": item.user and {"id": item.user.id, "tenant": item.user.tenant},
            "rules": [{"id": rule.id, "approver": rule.approver} for rule in item.rules],
            "for_people": [
                person.name for person in self._store.people.all() if item.is_visible_to(Actor.of(person))
            ],
            "priority": item.arguments["priority"] if item.kind == "task" else None,
            "expires_at": item.expires_at,
            "url": self._link(item),
            "by": str(by) if by and ending != "lapsed" else None,
        }
        body = json.encode({"type": f"{item.kind}.{ending or 'waiting'}", "timestamp": now, "data": data})
        for receiver in self.receivers:
            receiver.queue.add(body, now, QUEUE_LIMIT)
        self._wake()

    def _link(self, item: Item) -> str | None:
        if self._public_url is None:
            return None
        return f"{str(self._public_url).rstrip('/')}/inbox/{item.client_id}/{item.operation_id}"

    def _wake(self) -> None:
        self._store.database.notify(QUEUED)
