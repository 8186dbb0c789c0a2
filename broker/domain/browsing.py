"""What a page asks of the record, and the lines that answer it."""

import msgspec
from msgspec import Struct

from broker.domain.requests import ReceiptLine


class Filter(Struct, frozen=True, kw_only=True):
    """What is left empty matches everything."""

    kind: str = ""
    client_id: str = ""
    grant_id: str = ""
    operation_id: str = ""
    tool: str = ""
    decision: str = ""
    status: str = ""
    rule: str = ""
    day: str = ""
    """YYYY-MM-DD, in UTC."""

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}


class Line(ReceiptLine, frozen=True, array_like=True):
    event: str | None
    actor: str | None

    @property
    def sender(self) -> tuple[str | None, str | None]:
        return self.client_id, self.actor if self.kind == "owner" else None
