"""Step 10 of verification: the receipts' charges, added up again, against what Cedar was told."""

from msgspec.structs import replace

from broker.audit.findings import Findings, Step
from broker.domain.errors import quoted
from broker.domain.facts import Facts, GrantFacts, grant_facts
from broker.domain.grants import NOTHING, Client, Grant, Limits, Usage
from broker.domain.receipts import Detail, Receipt


class Budgets:
    """Give it every receipt, in order."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._clients: dict[str, Client] = {}
        self._grants: dict[str, Grant] = {}
        self._used: dict[str, Usage] = {}

    def add(self, receipt: Receipt) -> None:
        if receipt.facts:
            self._check_facts(receipt, receipt.facts)
        self._check_charges(receipt)
        if receipt.detail:
            self._follow_terms(receipt, receipt.detail)
        for grant_id, charge in (receipt.charges or {}).items():
            self._charge(receipt, grant_id, charge)

    def _fault(self, receipt: Receipt, message: str) -> None:
        self._findings.add(Step.BUDGETS, f"receipt {receipt.seq} {message}", receipt.seq)

    def _chain(self, grant_id: str | None) -> list[str]:
        chain: list[str] = []
        while grant_id in self._grants and grant_id not in chain:
            chain.append(grant_id)
            grant_id = self._grants[grant_id].parent_id
        return chain

    def _check_facts(self, receipt: Receipt, facts: Facts) -> None:
        """Cedar was asked about this call, under its grant and every ancestor, as they then stood."""
        if facts.tool != receipt.tool:
            self._fault(receipt, f"is of {quoted(receipt.tool)}, but {quoted(facts.tool)} was decided")
        chain = self._chain(receipt.grant_id)
        if not chain or chain != [link.grant.grant_id for link in facts.chain]:
            self._fault(
                receipt, f"was not decided under the recorded chain of grant {quoted(receipt.grant_id)}"
            )
            return
        if self._grants[chain[0]].client_id != receipt.client_id:
            self._fault(receipt, f"uses grant {quoted(chain[0])}, which is another client's")
        for grant_id, link in zip(chain, facts.chain, strict=True):
            if link.grant != (terms := self._terms(grant_id)):
                names = [
                    n for n in GrantFacts.__struct_fields__ if getattr(terms, n) != getattr(link.grant, n)
                ]
                self._fault(
                    receipt,
                    f"was decided on other terms than grant {quoted(grant_id)} has: {', '.join(names)}",
                )
            if link.used != (used := self._used.get(grant_id, NOTHING)):
                self._fault(
                    receipt,
                    f"was decided as if grant {quoted(grant_id)} had used {_figures(link.used)}, "
                    f"but its charges add up to {_figures(used)}",
                )
                # Going on from the host's figure reports each lapse once, and not at every later call.
                self._used[grant_id] = link.used

    def _terms(self, grant_id: str) -> GrantFacts:
        grant = self._grants[grant_id]
        client = self._clients.get(grant.client_id) or Client(client_id=grant.client_id, name="")
        return grant_facts(grant, client)

    def _check_charges(self, receipt: Receipt) -> None:
        """An admitted call pays its cost, and a released result its bytes, to every grant of the chain."""
        admitted = receipt.facts.cost if receipt.facts and receipt.decision == "allow" else None
        if admitted is None and not receipt.transmitted_bytes:
            return
        for grant_id in self._chain(receipt.grant_id):
            charge = (receipt.charges or {}).get(grant_id, NOTHING)
            if admitted is not None and charge != admitted:
                cost = f"costs {_figures(admitted)}"
                self._fault(receipt, f"{cost}, but charges grant {quoted(grant_id)} {_figures(charge)}")
            if admitted is None and charge.transmission_bytes != receipt.transmitted_bytes:
                sent = f"releases {receipt.transmitted_bytes} bytes"
                self._fault(receipt, f"{sent}, but charges grant {quoted(grant_id)} {_figures(charge)}")

    def _follow_terms(self, receipt: Receipt, detail: Detail) -> None:
        if detail.client:
            self._clients[detail.client.client_id] = detail.client
        if grant := detail.grant:
            if grant.grant_id in self._grants:
                self._fault(receipt, f"creates grant {quoted(grant.grant_id)} a second time")
            if grant.client_id not in self._clients:
                self._fault(receipt, f"gives a grant to {quoted(grant.client_id)}, which was never enrolled")
            self._grants[grant.grant_id] = grant
        for grant_id in detail.revoked_grants:
            if grant_id in self._grants:
                self._grants[grant_id] = replace(self._grants[grant_id], revoked=True)

    def _charge(self, receipt: Receipt, grant_id: str, charge: Usage) -> None:
        if grant_id not in self._grants:
            self._fault(receipt, f"charges grant {quoted(grant_id)}, which no receipt created")
            return
        used = self._used[grant_id] = self._used.get(grant_id, NOTHING) + charge
        limits = self._grants[grant_id].limits
        for name in Limits.__struct_fields__:
            change, total, limit = getattr(charge, name), getattr(used, name), getattr(limits, name)
            if (change > 0 and total > limit) or (change < 0 and total < 0):
                self._fault(
                    receipt, f"takes {name} of grant {quoted(grant_id)} to {total}, outside 0 to {limit}"
                )


def _figures(usage: Usage) -> str:
    parts = [f"{amount} {name}" for name in Usage.__struct_fields__ if (amount := getattr(usage, name))]
    return " and ".join(parts) or "nothing"
