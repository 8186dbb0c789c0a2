@id("calls-per-minute")
@message("a client may make 20 calls a minute")
forbid (
  principal,
  action in Action::"domain:acme",
  resource
)
when { context.tally.calls > 20 };

// This deployment is one of those counted, so a second means that another was in the last half hour.
@id("deploy-cool-down")
@message("there was a deployment less than 30 minutes ago")
forbid (
  principal,
  action == Action::"acme.deploy",
  resource
)
when { context.tally.deployments > 1 };
