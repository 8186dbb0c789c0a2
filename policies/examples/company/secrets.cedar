@id("mask-secrets")
@masks("secret")
forbid (
  principal,
  action == Action::"release",
  resource
)
when { context.found.contains("secret") };

@id("no-secret-arguments")
@message("the arguments hold a key or a token")
@hint("leave it out")
forbid (
  principal,
  action in Action::"call",
  resource
)
when { context.found.contains("secret") };
