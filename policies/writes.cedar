// Only an agent that is still there may change anything. Presence grants nothing by itself.
@id("presence")
@message("`{tool}` writes, and the client has sent no recent heartbeat")
@hint("send `presence` with `active` true, then call again with a new request id")
forbid (
  principal,
  action in Action::"writes",
  resource
)
unless { context.present };

@id("read-only")
@message("`{tool}` writes, and the client is enrolled as read-only")
@hint("use a tool that only reads, or ask the owner to enroll a client that may write")
forbid (
  principal,
  action in Action::"writes",
  resource
)
when { principal.read_only };
