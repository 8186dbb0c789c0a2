// A grant that has ended allows no call, and gives out no result, not even an earlier one.
@id("expired")
@message("the grant expired at {expires_at}")
@hint("ask the owner to renew it")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when { context.now >= context.grant.expires_at };

@id("revoked")
@message("the grant is revoked")
@hint("stop, and ask the owner for a new grant if the work should go on")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when { context.grant.revoked };
