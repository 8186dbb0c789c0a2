@id("listed-domains")
@message("`{url.host}` is not a listed site")
@hint("ask your user to list it")
forbid (principal, action == Action::"coding_agent.fetch", resource)
unless {
  context has url &&
  ["localhost", "127.0.0.1", "github.com", "docs.github.com", "raw.githubusercontent.com", "stackoverflow.com",
   "developer.mozilla.org", "docs.python.org", "nodejs.org", "doc.rust-lang.org", "go.dev"].contains(context.url.host)
};

// A shell line's URLs are not parsed, so this only keeps `curl` from being the easy way around the list.
@id("downloads")
@approval("user")
@message("`{command.line}` may reach another machine")
forbid (principal, action == Action::"coding_agent.shell", resource)
when { context has command && ["curl", "wget"].contains(context.command.program) }
unless {
  context has command &&
  (context.command.line like "* localhost:*" || context.command.line like "* http://localhost:*" ||
   context.command.line like "* 127.0.0.1:*" || context.command.line like "* http://127.0.0.1:*")
}
unless { context.approvals.contains("downloads") };

@id("mask-secrets")
@masks("secret")
forbid (principal, action == Action::"release", resource)
when { context.found.contains("secret") };

// Unlike a file's content, these arguments go into the record, and may leave the machine.
@id("no-secret-arguments")
@message("the arguments hold a key or a token")
@hint("refer to it by the name of a variable")
forbid (principal, action in Action::"call", resource)
when { action != Action::"coding_agent.write" && context.found.contains("secret") };
