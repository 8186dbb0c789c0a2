// This permits nothing. It labels the call, and so whatever its client does afterwards.
@id("hr-is-private")
@adds_label("private")
permit (
  principal,
  action in Action::"call",
  resource
)
when { context has path && context.path like "/srv/hr/*" };

@id("nothing-out-after-private")
@message("`{tool}` sends data out, and this client has read from /srv/hr")
forbid (
  principal,
  action in Action::"label:outbound",
  resource
)
when { context.seen.contains("private") };
