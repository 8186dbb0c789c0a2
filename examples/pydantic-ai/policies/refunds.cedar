@id("daily-refunds")
@message("that would make {tally.refunded} of refunds in 24 hours")
@hint("tell the customer that a person will follow up")
forbid (
  principal,
  action == Action::"billing.refund",
  resource
)
when { context.tally.refunded > 500 };
