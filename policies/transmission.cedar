// Data leaves only with the owner's consent. A release that costs no bytes is of a result
// that discloses nothing, or of one that was already paid for.
@id("transmission-consent")
@message("`{tool}` discloses data, and the grant does not allow transmission")
@hint("ask the owner for a grant with `transmission` true")
forbid (
  principal,
  action in [Action::"discloses", Action::"release"],
  resource
)
when { action in Action::"discloses" || context.cost.transmission_bytes > 0 }
unless { context.grant.transmission };
