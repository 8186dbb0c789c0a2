// A call is decided for each of its URLs and addresses, and all must pass.
@id("listed-domains")
@message("`{url.host}` over {url.scheme} is not a listed site")
forbid (
  principal,
  action == Action::"acme.fetch",
  resource
)
unless
{ context has url && context.url.scheme == "https" && ["docs.example.com", "example.org"].contains(context.url.host) };

@id("company-mail")
@message("`{email.address}` is not one of the company's addresses")
forbid (
  principal,
  action == Action::"acme.send_mail",
  resource
)
unless { context has email && context.email.domain == "example.com" };
