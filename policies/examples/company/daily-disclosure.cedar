// A result's size is known only at its release. The tally is the user's, whatever the client or the grant.
@id("daily-disclosure")
@message("that would make {tally.disclosed} bytes disclosed to this user in 24 hours, and 10 MB is the most")
@hint("ask for less")
forbid (
  principal,
  action == Action::"release",
  resource
)
when { context.tally.disclosed > 10000000 };
