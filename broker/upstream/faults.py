"""What can go wrong between the broker and an upstream, typed by what is then known of a call."""


class UpstreamFault(Exception):
    """The message is for the owner, and may need scrubbing."""


class NotSent(UpstreamFault):
    """The server certainly did not get the request, or has no session for it."""


class TurnedAway(UpstreamFault):
    """The server refused the request at the door. The message is the broker's own."""


class LoginNeeded(TurnedAway):
    """Only a person at a browser can mend this."""


class Unanswered(UpstreamFault):
    """The request went out, and no usable answer came. The message is the broker's own."""


class Oversized(UpstreamFault):
    """An answer came, and was dropped as it arrived."""
