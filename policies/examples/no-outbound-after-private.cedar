// The owner gives tools these labels in broker.toml. `seen` outlives the grant.
@id("no-outbound-after-private")
@message("`{tool}` sends data out, and this client has read private data")
@hint("finish without sending, or ask the owner to clear what the client has seen")
forbid (
  principal,
  action in Action::"label:outbound",
  resource
)
when { context.seen.contains("private") };
