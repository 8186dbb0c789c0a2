// These rules judge every tool's paths, so they also hold for a file server behind the gate.

// Of a shell line's files, this knows those of redirections and of the programs that it lists.
@id("writes-in-project")
@message("`{path}` is outside the project")
@hint("write in /srv/project or /tmp; to copy a file in, use `cat FROM > TO`")
forbid (principal, action in Action::"writes", resource)
when {
  context has path &&
  (!(context has command) || context.path_written ||
   (context has command &&
    (["rm", "rmdir", "mv", "cp", "mkdir", "touch", "tee", "truncate", "chmod", "chown"].contains(context.command.program) ||
     (context.command.program == "sed" && context.command.line like "* -i*"))))
}
unless {
  context has path &&
  (context.path == "/srv/project" || context.path like "/srv/project/*" ||
   ["/tmp", "/private/tmp"].contains(context.path) || context.path like "/tmp/*" || context.path like "/private/tmp/*" ||
   context.path like "*/.claude/plans/*" || context.path like "*/.claude/projects/*/memory/*")
};

@id("no-credentials")
@message("`{path}` holds credentials")
@hint("ask your user for what you need of it")
forbid (principal, action in Action::"call", resource)
when {
  context has path &&
  (context.path like "*/.env" || context.path like "*/.env.*" ||
   context.path like "*/.ssh" || context.path like "*/.ssh/*" ||
   context.path like "*/.aws" || context.path like "*/.aws/*" ||
   context.path like "*/.azure/*" || context.path like "*/.config/gcloud/*" || context.path like "*/.gnupg/*" ||
   context.path like "*/.kube/config" || context.path like "*/.docker/config.json" ||
   context.path like "*/.config/gh/*" || context.path like "*/.git-credentials" ||
   context.path like "*/.netrc" || context.path like "*/.pypirc" || context.path like "*/.pgpass" ||
   (context.path like "*/.npmrc" && !(context.path like "/srv/project/*")) ||
   context.path like "*/.claude/.credentials.json" || context.path like "*/.codex/auth.json" ||
   context.path like "/proc/*/environ")
}
unless { context has path && (context.path like "*.example" || context.path like "*.sample" || context.path like "*.template") }
// These only use the name, as in `echo .env >> .gitignore`.
unless {
  context has command && context.command.literal && !context.path_written &&
  ["ls", "test", "[", "echo"].contains(context.command.program)
};

// Whoever can change these can turn the hook off, or put another MCP server in the broker's place.
@id("hook-settings")
@message("`{path}` holds the client's own settings")
@hint("ask your user to change it")
forbid (principal, action in Action::"writes", resource)
when {
  context has path &&
  (context.path like "*/.claude" || context.path like "*/.claude/settings*" || context.path like "*/.claude.json" ||
   context.path like "*/.codex" || context.path like "*/.codex/*.json" || context.path like "*/.codex/*.toml" ||
   context.path like "*/.mcp.json")
}
unless {
  context has command && !context.path_written &&
  ["cat", "head", "tail", "ls", "grep", "rg", "jq", "wc", "diff", "mkdir", "test", "["].contains(context.command.program)
};

// On the owner's account, `broker approve` would let the agent approve its own calls.
@id("no-broker-commands")
@message("the broker's commands are for people")
@hint("ask your user to run it")
forbid (principal, action == Action::"coding_agent.shell", resource)
when {
  context has command &&
  (context.command.program == "broker" || context.command.line like "* -m broker *" ||
   context.command.line like "* run broker *" || context.command.line like "uvx broker *")
};
