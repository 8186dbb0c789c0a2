@id("large-refund")
@approval("finance")
@message("a refund of {input.amount} is over 100, and needs the finance group's approval")
@hint("wait for the decision with `inspect`; do not send the call again")
forbid (
  principal,
  action == Action::"shop.refund",
  resource
)
when { context.input.amount.greaterThan(decimal("100.0")) }
unless { context.approvals.contains("large-refund") };
