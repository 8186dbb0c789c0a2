"""What the gate and a transport tell each other of the request at hand."""

from contextvars import ContextVar

from broker.domain.errors import Refusal


class Transport:
    """This base stands for no transport: it is told nothing, and always has room."""

    parsing_s = 0.0

    def admitted(self) -> None:
        """A grant pays for this request."""

    def take_room(self, size: int) -> bool:
        """For a result of `size` bytes, until the reply has left. False if there is none now."""
        return True

    async def wait_for_room(self, size: int) -> None:
        pass

    def refused(self, refusal: Refusal) -> None:
        """The request is answered with this, and the record is to count it."""


TRANSPORT: ContextVar[Transport] = ContextVar("transport", default=Transport())  # noqa: B039
