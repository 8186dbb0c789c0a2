// The tally includes the refund that is being decided.
@id("daily-refunds")
@message("that would make {tally.refunded} of refunds in 24 hours, and 500 is the most")
forbid (
  principal,
  action == Action::"acme.refund",
  resource
)
when { context.tally.refunded.greaterThan(decimal("500.0")) };
