"""`[upstreams.NAME]` in broker.toml."""

from broker.domain.written import Written


class Upstream(Written):
    command: list[str] | None = None
    url: str | None = None
