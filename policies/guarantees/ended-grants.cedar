// Nothing is done, and no result is handed out, under a grant that has expired or is revoked.
@id("nothing-under-an-ended-grant")
forbid (
  principal,
  action in [Action::"call", Action::"release"],
  resource
)
when { context.grant.revoked || context.now >= context.grant.expires_at };
