// Neither the owner nor the person acted for counts, even if they are in finance.
@id("two-people")
@approval("finance")
@quorum("2")
@message("a payment over 10,000 needs two people in finance")
forbid (
  principal,
  action == Action::"acme.pay",
  resource
)
when { context.input.amount.greaterThan(decimal("10000.0")) }
unless { context.approvals.contains("two-people") };
