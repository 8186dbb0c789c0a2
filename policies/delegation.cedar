// The owner's consent is for a recipient, so an agent cannot pass it on to whomever it likes.
@id("delegate-recipient")
@message("the grant's `delegates` do not include the client `{input.client_id}`")
@hint("ask the owner for a grant with that client in `delegates`")
forbid (
  principal,
  action in Action::"domain:grants",
  resource
)
when { context.tool == "grants.delegate" }
unless { context.input has client_id && context.grant.delegates.contains(context.input.client_id) };
