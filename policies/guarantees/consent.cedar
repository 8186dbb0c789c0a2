// Without the owner's consent, no tool that discloses is called, and no new byte of a result goes out.
@id("no-disclosure-without-consent")
forbid (
  principal,
  action in [Action::"discloses", Action::"release"],
  resource
)
when { action in Action::"discloses" || context.cost.transmission_bytes > 0 }
unless { context.grant.transmission };
