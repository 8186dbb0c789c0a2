@id("look-before-refund")
@message("the order `{input.order_id}` was not looked up in the last ten minutes")
@hint("call `acme.get_order` first")
forbid (
  principal,
  action == Action::"acme.refund",
  resource
)
unless { context.tally.lookups > 0 };

@id("refund-once")
@message("the order `{input.order_id}` was already refunded")
forbid (
  principal,
  action == Action::"acme.refund",
  resource
)
when { context.tally.refunds > 1 };
