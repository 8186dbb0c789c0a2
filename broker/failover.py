"""Gets a request to the active one of several hosts. The hook uses it too, so it needs no library.

A request is sent again byte for byte. One that acts has a UUID, or names its operation, and so acts once.
"""

import re
import ssl
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed, wait
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPException, HTTPSConnection
from time import monotonic, sleep
from typing import Any, TypeVar
from urllib.parse import urlsplit

from broker.domain.errors import BrokerError, OutcomeUnknown, Refusal

T = TypeVar("T")

CONNECT_S = 2
"""A frozen host's kernel still accepts connections, so only this ends the handshake."""
_PATIENCE_S = 15
"""Longer than a takeover, with the default `takeover_s`."""
_SILENCE_S = 2
_RETRY_S = 0.25
_ASK_ANOTHER = ("unavailable", "lost_reply", "untrusted_host")


def split_urls(text: str) -> list[str]:
    """A comma within a URL's path stays."""
    parts = re.split(r"\s*,\s*(?=\w+://|,|$)", text.strip())
    return list(dict.fromkeys(re.sub(r"(?<![:/])/+$", "", part) for part in parts if part)) or [text]


def in_thread(blocking: Callable[[], T]) -> Future[T]:
    """A daemon thread, since a pool's would keep the process alive for as long as a peer stays silent."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(blocking())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Failover:
    def __init__(self, urls: list[str], tls: ssl.SSLContext) -> None:
        self._urls, self._tls = urls, tls
        self.active: str | None = None
        """The host that answered last."""
        self._failing_since = self._failed_at = float("-inf")

    def ask(self, start: Callable[[str], Future[T]], *, acts: bool) -> T:
        """`start` sends the request to one URL. If it `acts`, a refusal cannot make up for a lost reply."""
        faults: dict[str, BrokerError] = {}
        is_lost, known, give_up_at = False, self.active, float("inf")
        try:
            while True:
                for url in [first] if (first := known or self._ready_among(self._urls)) else self._urls:
                    try:
                        return self._answer(url, start(url))
                    except BrokerError as error:
                        if error.code not in _ASK_ANOTHER:
                            raise
                        self.active, faults[url] = None, error
                        is_lost |= isinstance(error, OutcomeUnknown)
                if [fault.code for fault in faults.values()] == ["untrusted_host"] * len(self._urls):
                    raise faults[url]
                give_up_at = min(give_up_at, self._outage_start() + _PATIENCE_S)
                if known:
                    known = None
                elif monotonic() < give_up_at:
                    sleep(_RETRY_S)
                else:
                    told = "; ".join(f"{url}: {fault.message}" for url, fault in faults.items())
                    raise Refusal("unavailable", f"no host took the request: {told}", faults[url].hint)
        except Refusal as refusal:
            if not (is_lost and acts):
                raise
            hint = "send the same request, with the same UUID, to learn what became of it"
            raise OutcomeUnknown("lost_reply", f"the reply was lost, and {refusal.message}", hint) from None

    def _answer(self, url: str, reply: Future[T]) -> T:
        """A call may take long, so silence shows nothing until another host has taken over."""
        others = [other for other in self._urls if other != url]
        while not wait([reply], _SILENCE_S).done:
            # Two URLs may lead to one host, so this one is asked too.
            if self._ready_among(others, reply) and not self._ready_among([url], reply) and not reply.done():
                reply.cancel()
                raise OutcomeUnknown("lost_reply", "it fell silent, and another host took over")
        answer = reply.result()
        self.active, self._failed_at = url, float("-inf")
        return answer

    def _outage_start(self) -> float:
        """Requests share the wait, so that in a long outage each fails after one round."""
        if (now := monotonic()) - self._failed_at > _PATIENCE_S:
            self._failing_since = now
        self._failed_at = now
        return self._failing_since

    def _ready_among(self, urls: Iterable[str], *unless: Future[Any]) -> str | None:
        """All are asked at once, so that a frozen one delays nothing."""
        probes = {in_thread(partial(self._is_ready, url)): url for url in urls}
        with suppress(TimeoutError):
            for done in as_completed([*probes, *unless], 2 * CONNECT_S):
                url = probes.pop(done, None)
                if url and done.result():
                    return url
                if not (url and probes):
                    break
        return None

    def _is_ready(self, url: str) -> bool:
        try:
            parts = urlsplit(url)
            with closing(HTTPSConnection(parts.netloc, timeout=CONNECT_S, context=self._tls)) as connection:
                connection.request("GET", f"{parts.path}/v1/ready")
                with connection.getresponse() as response:
                    return response.status == 200
        except (OSError, HTTPException, ValueError):
            return False
