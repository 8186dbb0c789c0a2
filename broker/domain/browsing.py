"""What a page asks of the record, and the lines that answer it."""

import msgspec
from msgspec import Struct

from broker.domain.receipts import Detail, Receipt
from broker.domain.requests import ReceiptLine


class Filter(Struct, frozen=True, kw_only=True):
    """What is left empty matches everything. The start of an id stands for the id."""

    kind: str = ""
    client_id: str = ""
    grant_id: str = ""
    operation_id: str = ""
    tool: str = ""
    decision: str = ""
    status: str = ""
    rule: str = ""
    since: str = ""
    until: str = ""
    """Instants, as in a receipt. `since` is the first that matches, and `until` the first that does not."""
    refused: str = ""
    """If set: denials by a rule, a person or a role, withheld results, and requests that were turned away."""

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}


class Line(ReceiptLine, frozen=True, array_like=True, kw_only=True):
    event: str | None
    actor: str | None
    grant_id: str | None
    shadow: tuple[str, ...]
    erased: str | None

    @property
    def sender(self) -> tuple[str | None, str | None]:
        return self.client_id, self.actor if self.kind == "owner" else None

    @property
    def result(self) -> str:
        return _result(self, self.event, self.error_code)


def result_of(receipt: Receipt) -> str:
    return _result(receipt, (receipt.detail or Detail()).event, receipt.error.code if receipt.error else None)


def _result(receipt: Receipt | Line, event: str | None, error_code: str | None) -> str:
    """In one word. A call whose result is withheld has the status `succeeded`, which alone would mislead."""
    if error_code == "withheld":
        return "withheld"
    return receipt.decision or event or receipt.status or receipt.kind
