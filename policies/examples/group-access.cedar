// Written with `unless`, so that a call made for no one is denied too.
@id("artifacts-for-robotics")
@message("only the robotics group may read artifacts")
@hint("ask someone in that group")
forbid (
  principal,
  action in Action::"domain:artifacts",
  resource
)
unless { context has user && context.user.groups.contains("robotics") };
