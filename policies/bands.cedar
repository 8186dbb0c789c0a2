// Tools in the bands `read_only` and `standard` run under the grant alone. The others wait for
// the person acted for, or else the owner.
// A person may extend this approval to the tool for the rest of the grant.
@id("band-elevated")
@approval("user")
@message("`{tool}` is an elevated tool, and needs a person's approval")
@hint("wait for the decision with `inspect`; do not send the call again")
forbid (
  principal,
  action in Action::"band:elevated",
  resource
)
unless { context.approvals.contains("band-elevated") };

// This approval is never extended.
@id("band-critical")
@approval("user")
@message("`{tool}` is a critical tool, and needs a person's approval every time")
@hint("wait for the decision with `inspect`; do not send the call again")
forbid (
  principal,
  action in Action::"band:critical",
  resource
)
unless { context.approvals.contains("band-critical") };
